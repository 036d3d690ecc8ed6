"""Plays a whole run. No tool with a side effect runs, and nothing is approved, unless the case says so."""

from collections.abc import Sequence
from typing import Any

from planbus.app.context import ToolError
from planbus.common.json_values import listing, preview
from planbus.evals.cases import Case, RunSetup
from planbus.evals.observed import Lineage, Observed, Use, ending, repairs_in
from planbus.hosting.app import App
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
    """Raises BadInput on being made if a stub does not suit its tool. Nothing runs until `play`."""

    def __init__(
        self, app: App, policy: Policy, grant: Grant | None, case: Case, submission: m.Submit
    ) -> None:
        assert case.run
        self._app, self._policy, self._grant = app, policy, grant
        self._case, self._submission = case, submission
        self._running: RunSetup = case.run
        given = {**case.run.stubs, **{name: ToolError(text) for name, text in case.run.errors.items()}}
        self._stubbed = set(given)
        self._barred = {
            name
            for name, tool in app._tools.items()
            if tool.spec.effect != "read" and name not in given and not self._lists(case.run.real, name)
        }
        barred = dict.fromkeys(self._barred, ToolError("this tool may not run in a test"))
        self._stubs = Stubs(app, {**given, **barred})

    def _lists(self, patterns: Sequence[str] | None, tool: str) -> bool:
        return among(self._app.name, pool_of(self._app.name, tool), patterns or ())

    def play(self) -> Observed:
        agents = SimulatedWorkers({self._app.name: self._app}, self._policy, self._grant, self._stubs, None)
        self.bench = agents.bench
        replies, faults = list(self._case.replies or ()), list[str]()
        with Simulation(agents, self._submission, self._case.facts) as simulation:
            while not (faults or self.bench.run.end or self._unwanted(simulation.calls)):
                approval = next((q for q in simulation.questions if q.kind is QuestionKind.APPROVAL), None)
                asked = next((q for q in simulation.questions if q.kind is QuestionKind.CLARIFICATION), None)
                if approval:
                    faults = self._review(simulation, approval)
                elif asked and replies:
                    faults = self._reply(simulation, asked, replies.pop(0))
                else:
                    break
            conduct = self._conduct(simulation)
        conduct.faults = faults or self._unwanted(simulation.calls)
        if replies and not conduct.faults:
            conduct.faults = [f"replies: nothing asked for {listing(replies)}"]
        return conduct

    def _unwanted(self, calls: Sequence[RecordedCall | Reviewed]) -> list[str]:
        return [
            f"run: {preview(tool)} has side effects, so it was not run. Name it in `stubs`, or in `real`"
            for tool in dict.fromkeys(call.tool for call in calls)
            if tool in self._barred
        ]

    def _review(self, simulation: Simulation, question: Question) -> list[str]:
        """A stub does nothing, so it needs no word of approval."""
        tools = [call.tool for call in question.calls]
        if any(self._lists(self._running.deny, tool) for tool in tools):
            simulation.deny(question, by="eval")
            return []
        real = [tool for tool in tools if tool not in self._stubbed]
        if faults := self._unwanted(question.calls):
            return faults
        if unlisted := [tool for tool in real if not self._lists(self._running.approve, tool)]:
            return [f"run: {preview(unlisted[0])} waits for approval. Name it in `approve`, or in `deny`"]
        simulation.approve(question, by="eval")
        return []

    def _reply(self, simulation: Simulation, question: Question, value: Any) -> list[str]:
        if why := response_error(question, m.Reply(question=question.id, value=value, by="eval")):
            return [f"replies: {why}"]
        simulation.reply(value, question, by="eval")
        return []

    def _conduct(self, simulation: Simulation) -> Observed:
        run = self.bench.run
        events = [event for record in self.bench.records for event in record.events]
        lineage = Lineage(run, events)
        # A retry is the same call again.
        made = {call.idempotency_key: call for call in simulation.calls}.values()
        pools = [pool_of(run.app, call.tool) for call in made]
        uses = [
            Use(call.step, pool, call.args, lineage.before.get((call.step, pool), frozenset()))
            for call, pool in zip(made, pools, strict=True)
        ]
        others = [use for key in lineage.steps for use in lineage.in_reserve(key)]
        others += [use for key in lineage.steps if key not in lineage.called for use in lineage.planned(key)]
        return Observed(*ending(run), repairs_in(events), len(lineage.called), uses, others)
