"""Consults a planner through the router's own core, and starts no call.

The case gives the outcome of each call so far. The trial ends with the first intent that the router takes.
"""

import asyncio
from collections.abc import Callable, Container, Sequence

from planbus.common.json_values import listing, preview
from planbus.common.jsonschema.validate import violations
from planbus.evals.cases import Case
from planbus.evals.observed import Lineage, Observed, ending, repairs_in
from planbus.hosting.app import DEFAULT_TIMEOUT, App
from planbus.planner.consultation import consult, planner_pool_specs
from planbus.planner.fills import filler_of
from planbus.policy.policy import Policy
from planbus.router.core.commands import Watch
from planbus.runs.questions import response_error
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

Word = tuple[str, m.Inbound]

_TAKEN = (e.PlanAccepted, e.Concluded, e.Continued, e.RunStopping)


class PlannerTrial:
    """Once made, the run stands where the planner is first to be consulted. Raises BadInput if it cannot."""

    def __init__(
        self,
        app: App,
        specs: Sequence[ToolSpec],
        policy: Policy,
        case: Case,
        submission: m.Submit,
        stage: AppRuntime,
    ) -> None:
        minds = planner_pool_specs(app, [*app._consultants(), *[FILL] * bool(filler_of(app))])
        self.bench = CoreHarness([*specs, *minds], policy)
        self._app, self._case, self._stage, self._run = app, case, stage, self.bench.run
        self._events: list[e.Event] = []
        self._results = case.so_far.results if case.so_far else {}
        self._failures = case.so_far.failures if case.so_far else {}
        self._owed = {*self._results, *self._failures}
        seeded_world(self.bench.fact_store, case.facts)
        self._tell([("client", submission)])
        while not (self._run.stop or self._run.end) and (words := self._next_of_the_past()):
            self._tell(words)
        self._require_consultation()

    def _tell(self, words: list[Word]) -> list[e.Event]:
        start = len(self._events)
        while words:
            decision, commands = self.bench.deliver(words)
            self._events += decision.events
            words = [("router", m.Look(keys=each.keys)) for each in commands if isinstance(each, Watch)]
            if calls := [call for call, flight in self._run.flights.items() if flight.withdrawing]:
                words.append(("router", m.Withdrawal(withdrawn=calls)))
        return self._events[start:]

    def _next_of_the_past(self) -> list[Word]:
        """Failures come last and together, as the first of them would hold back all that has not started."""
        run = self._run
        if returned := self._outcomes(self._results, self._returned):
            return returned
        if asked := run.consult:
            if asked.pool.endswith(CHECK):
                return [(asked.pool, m.Checked(request=asked.request))]
            if self._owed or len(run.triggers) > run.seen:
                return [(asked.pool, m.Decided(request=asked.request, intent=Continue()))]
            return []
        if approvals := [q.id for q in run.questions.values() if q.kind is QuestionKind.APPROVAL]:
            return [("client", m.Verdict(question=each, approved=True, by="eval")) for each in approvals]
        if run.proposal or (self._owed and run.sleepers):
            return self._tick()
        return self._outcomes(self._failures, self._failed)

    def _returned(self, call: e.Dispatched) -> m.Inbound:
        value, spec = self._results[call.step], self.bench.environment.pools.get(call.pool)
        if spec and (broken := violations(spec.result, value)):
            what = f"{preview(spec.name)} could not return the result of {preview(call.step)}"
            raise BadInput(f"so_far: {what}: {broken[0]}.")
        return m.Returned(call=call.call, value=value)

    def _failed(self, call: e.Dispatched) -> m.Inbound:
        failure = Failure(Code.TOOL_ERROR, self._failures[call.step])
        return m.Failed(call=call.call, failure=failure, took_effect="no")

    def _outcomes(self, given: Container[str], say: Callable[[e.Dispatched], m.Inbound]) -> list[Word]:
        flights = [flight for flight in self._run.flights.values() if flight.task.key in given]
        self._owed -= {flight.task.key for flight in flights}
        return [(flight.call.pool, say(flight.call)) for flight in flights]

    def _tick(self) -> list[Word]:
        assert self._run.timer_at is not None
        self.bench.move_to(self._run.timer_at)
        return [("router", m.Tick(at=self._run.timer_at))]

    def _require_consultation(self) -> None:
        run = self._run
        if run.stop and not (self._owed and run.version):
            key = "so_far" if self._case.so_far else "limits"
            raise BadInput(f"{key}: the run stops before the planner is consulted: {run.stop.error.message}")
        if self._owed:
            raise BadInput(
                f"so_far: no call of {listing(sorted(self._owed))} starts. Name a step of the plan, or an "
                "item as id[0], and give results for all that it waits for."
            )
        if not run.consult:
            raise BadInput(
                "so_far: the planner would not be consulted here. Give a failure, or the result of a step "
                "with `observe: true`, or every result of a plan that has no `answer`."
            )

    def play(self) -> Observed:
        run, start = self._run, len(self._events)
        replies, faults, reply = list(self._case.replies or ()), [], None
        # The policy's `repairs` and `retries` bound the consultations, and the replies bound the questions.
        while not any(isinstance(event, _TAKEN) for event in self._events[start:]):
            if asked := run.consult:
                reply = self._stage.wait_for(self._consult(asked.request))
                self._tell([(asked.pool, reply)])
            elif not run.planner_question:
                self._tell(self._tick())
            elif not replies:
                break
            else:
                word = m.Reply(question=run.planner_question, value=replies.pop(0), by="eval")
                if why := response_error(run.questions[word.question], word):
                    faults.append(f"replies: {why}")
                    break
                self._tell([("client", word)])
        conduct = self._conduct(self._events[start:])
        if isinstance(reply, m.Decided) and isinstance(reply.intent, Continue) and not run.stop:
            conduct.intent, conduct.said = "continue", None
        conduct.faults = faults or ([f"replies: nothing asked for {listing(replies)}"] if replies else [])
        return conduct

    async def _consult(self, request: str) -> m.ConsultResult:
        bench = self.bench
        try:
            async with asyncio.timeout(DEFAULT_TIMEOUT):
                return await consult(
                    self._app, self._run, bench.environment.pools, bench.fact_store, self._stage.call
                )
        except TimeoutError:
            return m.Stumbled(
                request=request, message=f"it gave no reply in {DEFAULT_TIMEOUT:g} s", final=True
            )

    def _conduct(self, events: list[e.Event]) -> Observed:
        run, repairs = self._run, repairs_in(events)
        left = [
            name
            for name in run.listed
            if (task := run.tasks.get(name))
            and task.status is not StepStatus.SUCCEEDED
            and not task.tolerated
        ]
        accepted = any(isinstance(event, e.PlanAccepted) for event in events)
        if not accepted or (run.end and not left):
            return Observed(*ending(run), repairs)
        lineage = Lineage(run, self._events)
        keys = [lineage.key_of(name) for name in left]
        return Observed(
            "plan",
            repairs=repairs,
            steps=len(keys),
            uses=[use for key in keys for use in lineage.planned(key)],
            others=[use for key in keys for use in lineage.in_reserve(key)],
        )
