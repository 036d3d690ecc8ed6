"""Tests a planner by itself: consults it through the router's core, and starts no call.

The case gives the outcome of each call so far. The trial ends at the first intent that the router accepts.
"""

import asyncio
from collections.abc import Callable, Container, Sequence

from planbus.app.definition import AppDefinition
from planbus.app.tool import DEFAULT_TIMEOUT
from planbus.common.jsonschema.validate import violations
from planbus.common.text import listing, preview
from planbus.evals.cases import Case
from planbus.evals.observed import Observed, StepOrder, count_repairs, final_intent
from planbus.planner.consultation import consult, planner_pool_specs
from planbus.planner.fills import filler_of
from planbus.policy.policy import Policy
from planbus.router.core.commands import Watch
from planbus.runs.questions import response_error
from planbus.runs.tasks import Timer
from planbus.testing.fact_store import seeded_world
from planbus.testing.harness import CoreHarness
from planbus.testing.runtime import AppRuntime
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.codes import Code, QuestionKind, StepStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Continue
from planbus_schemas.outcomes import Failure
from planbus_schemas.tools import CHECK, FILL, ToolSpec

_Message = tuple[str, m.Inbound]

_ACCEPTED = (e.PlanAccepted, e.Concluded, e.Continued, e.RunStopping)


class PlannerTrial:
    """Construction brings the run to the planner's first consultation, or raises BadInput."""

    def __init__(
        self,
        app: AppDefinition,
        specs: Sequence[ToolSpec],
        policy: Policy,
        case: Case,
        submission: m.Submit,
        runtime: AppRuntime,
    ) -> None:
        planner_specs = planner_pool_specs(app, [*app.planner_pools(), *[FILL] * bool(filler_of(app))])
        self.harness = CoreHarness([*specs, *planner_specs], policy)
        self._app, self._case, self._runtime, self._run = app, case, runtime, self.harness.run
        self._events: list[e.Event] = []
        self._results = case.so_far.results if case.so_far else {}
        self._failures = case.so_far.failures if case.so_far else {}
        self._unsent = {*self._results, *self._failures}
        seeded_world(self.harness.fact_store, case.facts)
        self._deliver([("client", submission)])
        while not (self._run.stop or self._run.end) and (messages := self._next_so_far()):
            self._deliver(messages)
        self._require_consultation()

    def _deliver(self, messages: list[_Message]) -> None:
        while messages:
            decision, commands = self.harness.deliver(messages)
            self._events += decision.events
            messages = [("router", m.Look(keys=each.keys)) for each in commands if isinstance(each, Watch)]
            if calls := [call for call, each in self._run.calls.in_flight.items() if each.withdrawing]:
                messages.append(("router", m.Withdrawal(withdrawn=calls)))

    def _next_so_far(self) -> list[_Message]:
        """The next messages that set up `so_far`. Failures go last and together, as one blocks the rest."""
        run = self._run
        if returned := self._outcomes(self._results, self._returned):
            return returned
        if asked := run.planning.consult:
            if asked.pool.endswith(CHECK):
                return [(asked.pool, m.Checked(request=asked.request))]
            if self._unsent or len(run.planning.triggers) > run.planning.seen:
                return [(asked.pool, m.Decided(request=asked.request, intent=Continue()))]
            return []
        if approvals := [q.id for q in run.questions.values() if q.kind is QuestionKind.APPROVAL]:
            return [("client", m.Verdict(question=each, approved=True, by="eval")) for each in approvals]
        if run.planning.proposal or (self._unsent and any(isinstance(wait, Timer) for wait in run.waits)):
            return self._tick()
        return self._outcomes(self._failures, self._failed)

    def _returned(self, call: e.Dispatched) -> m.Inbound:
        value, spec = self._results[call.step], self.harness.environment.pools.get(call.pool)
        if spec and (problems := violations(spec.result, value)):
            what = f"{preview(spec.name)} could not return the result of {preview(call.step)}"
            raise BadInput(f"so_far: {what}: {problems[0]}.")
        return m.Returned(call=call.call, value=value)

    def _failed(self, call: e.Dispatched) -> m.Inbound:
        failure = Failure(Code.TOOL_ERROR, self._failures[call.step])
        return m.Failed(call=call.call, failure=failure, took_effect="no")

    def _outcomes(self, given: Container[str], result: Callable[[e.Dispatched], m.Inbound]) -> list[_Message]:
        calls = [each for each in self._run.calls.in_flight.values() if each.task.key in given]
        self._unsent -= {each.task.key for each in calls}
        return [(each.call.pool, result(each.call)) for each in calls]

    def _tick(self) -> list[_Message]:
        assert self._run.timer_at is not None
        self.harness.move_to(self._run.timer_at)
        return [("router", m.Tick(at=self._run.timer_at))]

    def _require_consultation(self) -> None:
        run = self._run
        if run.stop and not (self._unsent and run.version):
            key = "so_far" if self._case.so_far else "limits"
            raise BadInput(f"{key}: the run stops before the planner is consulted: {run.stop.error.message}")
        if self._unsent:
            raise BadInput(
                f"so_far: no call of {listing(sorted(self._unsent))} starts. Name a step of the plan, or an "
                "item as id[0], and give results for all that it waits for."
            )
        if not run.planning.consult:
            raise BadInput(
                "so_far: the planner would not be consulted here. Give a failure, or the result of a step "
                "with `observe: true`, or every result of a plan that has no `answer`."
            )

    def execute(self) -> Observed:
        run, start = self._run, len(self._events)
        replies, faults, reply = list(self._case.replies or ()), [], None
        # The policy's `repairs` and `retries` bound the consultations, and the replies bound the questions.
        while not any(isinstance(event, _ACCEPTED) for event in self._events[start:]):
            if asked := run.planning.consult:
                reply = self._runtime.wait_for(self._consult(asked.request))
                self._deliver([(asked.pool, reply)])
            elif not run.planning.question:
                self._deliver(self._tick())
            elif not replies:
                break
            else:
                answer = m.Reply(question=run.planning.question, value=replies.pop(0), by="eval")
                if why := response_error(run.questions[answer.question], answer):
                    faults.append(f"replies: {why}")
                    break
                self._deliver([("client", answer)])
        observed = self._observed(self._events[start:])
        if isinstance(reply, m.Decided) and isinstance(reply.intent, Continue) and not run.stop:
            observed.intent, observed.output = "continue", None
        observed.faults = faults or ([f"replies: nothing asked for {listing(replies)}"] if replies else [])
        return observed

    async def _consult(self, request: str) -> m.ConsultResult:
        pools, facts = self.harness.environment.pools, self.harness.fact_store
        try:
            async with asyncio.timeout(DEFAULT_TIMEOUT):
                return await consult(self._app, self._run, pools, facts, self._runtime.call)
        except TimeoutError:
            message = f"it gave no reply in {DEFAULT_TIMEOUT:g} s"
            return m.Stumbled(request=request, message=message, final=True)

    def _observed(self, events: list[e.Event]) -> Observed:
        run, repairs = self._run, count_repairs(events)
        remaining = [
            name
            for name in run.listed
            if (task := run.tasks.get(name))
            and task.status is not StepStatus.SUCCEEDED
            and not task.tolerated
        ]
        accepted = any(isinstance(event, e.PlanAccepted) for event in events)
        if not accepted or (run.end and not remaining):
            return Observed(*final_intent(run), repairs)
        order = StepOrder(run, self._events)
        keys = [order.key_of(name) for name in remaining]
        return Observed(
            "plan",
            repairs=repairs,
            steps=len(keys),
            uses=[use for key in keys for use in order.planned(key)],
            others=[use for key in keys for use in order.contingent(key)],
        )
