"""Tests a whole run. No tool with a side effect runs, and nothing is approved, unless the case says so."""

from collections.abc import Sequence
from typing import Any

from planbus.app.context import ToolError
from planbus.app.definition import AppDefinition
from planbus.common.text import listing, preview
from planbus.evals.cases import Case, RunSetup
from planbus.evals.observed import Observed, StepOrder, ToolUse, count_repairs, final_intent
from planbus.policy.grant import Grant
from planbus.policy.policy import Policy
from planbus.runs.questions import response_error
from planbus.testing.simulation import Simulation
from planbus.testing.stubs import Stubs
from planbus.testing.workers import RecordedCall, SimulatedWorkers
from planbus_schemas import messages as m
from planbus_schemas.codes import QuestionKind
from planbus_schemas.outcomes import Question, Reviewed
from planbus_schemas.tools import among, pool_of


class RunTrial:
    """Construction raises BadInput if a stub does not suit its tool. Nothing runs until `execute`."""

    def __init__(
        self, app: AppDefinition, policy: Policy, grant: Grant | None, case: Case, submission: m.Submit
    ) -> None:
        assert case.run
        self._app, self._policy, self._grant = app, policy, grant
        self._case, self._submission = case, submission
        self._setup: RunSetup = case.run
        given = {**case.run.stubs, **{name: ToolError(text) for name, text in case.run.errors.items()}}
        self._stubbed = set(given)
        self._blocked = {
            name
            for name, tool in app.tools.items()
            if tool.spec.effect != "read" and name not in given and not self._matches(case.run.real, name)
        }
        blocked = dict.fromkeys(self._blocked, ToolError("this tool may not run in a test"))
        self._stubs = Stubs([app], {**given, **blocked})

    def _matches(self, patterns: Sequence[str] | None, tool: str) -> bool:
        return among(self._app.name, pool_of(self._app.name, tool), patterns or ())

    def execute(self) -> Observed:
        workers = SimulatedWorkers([self._app], self._policy, self._grant, self._stubs, None)
        self.harness = workers.harness
        replies, faults = list(self._case.replies or ()), list[str]()
        with Simulation(workers, self._submission, self._case.facts) as simulation:
            while not (faults or self.harness.run.end or self._blocked_calls(simulation.calls)):
                approval = next((q for q in simulation.questions if q.kind is QuestionKind.APPROVAL), None)
                asked = next((q for q in simulation.questions if q.kind is QuestionKind.CLARIFICATION), None)
                if approval:
                    faults = self._review(simulation, approval)
                elif asked and replies:
                    faults = self._reply(simulation, asked, replies.pop(0))
                else:
                    break
            observed = self._observed(simulation)
        observed.faults = faults or self._blocked_calls(simulation.calls)
        if replies and not observed.faults:
            observed.faults = [f"replies: nothing asked for {listing(replies)}"]
        return observed

    def _blocked_calls(self, calls: Sequence[RecordedCall | Reviewed]) -> list[str]:
        return [
            f"run: {preview(tool)} has side effects, so it was not run. Name it in `stubs`, or in `real`"
            for tool in dict.fromkeys(call.tool for call in calls)
            if tool in self._blocked
        ]

    def _review(self, simulation: Simulation, question: Question) -> list[str]:
        """Approves or denies as the case says. A stub has no effect, so it needs no entry in `approve`."""
        tools = [call.tool for call in question.calls]
        if any(self._matches(self._setup.deny, tool) for tool in tools):
            simulation.deny(question, by="eval")
            return []
        real = [tool for tool in tools if tool not in self._stubbed]
        if faults := self._blocked_calls(question.calls):
            return faults
        if unlisted := [tool for tool in real if not self._matches(self._setup.approve, tool)]:
            return [f"run: {preview(unlisted[0])} waits for approval. Name it in `approve`, or in `deny`"]
        simulation.approve(question, by="eval")
        return []

    def _reply(self, simulation: Simulation, question: Question, value: Any) -> list[str]:
        if why := response_error(question, m.Reply(question=question.id, value=value, by="eval")):
            return [f"replies: {why}"]
        simulation.reply(value, question, by="eval")
        return []

    def _observed(self, simulation: Simulation) -> Observed:
        run = self.harness.run
        events = [event for record in self.harness.records for event in record.events]
        order = StepOrder(run, events)
        # A retry is the same call again.
        made = {call.idempotency_key: call for call in simulation.calls}.values()
        pools = [pool_of(run.app, call.tool) for call in made]
        uses = [
            ToolUse(call.step, pool, call.args, order.before.get((call.step, pool), frozenset()))
            for call, pool in zip(made, pools, strict=True)
        ]
        others = [use for key in order.steps for use in order.contingent(key)]
        others += [use for key in order.steps if key not in order.called for use in order.planned(key)]
        return Observed(*final_intent(run), count_repairs(events), len(order.called), uses, others)
