"""What a planner did with a case, in the form that expectations are checked against."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from planbus.evals.cases import IntentName
from planbus.plans.graph import in_order
from planbus.plans.references import INPUT, ITEM, BadReference, dependencies, resolve
from planbus.runs.state import Run
from planbus.runs.tasks import step_id_of
from planbus.runs.views import state_of
from planbus_schemas import events as e
from planbus_schemas.codes import Code, QuestionKind, RunStatus
from planbus_schemas.plans import Action, Step
from planbus_schemas.tools import pool_of, tool_of


@dataclass(frozen=True)
class ToolUse:
    """A call, made or planned."""

    step: str
    pool: str
    args: dict[str, Any]
    #: The pools of the calls that are guaranteed to come first, whatever the timing.
    after: frozenset[str]
    #: The arguments that depend on a result or a fill. `args` has their unresolved templates.
    unknown: frozenset[str] = frozenset()


@dataclass
class Observed:
    #: None if the run failed for a reason other than the planner giving up.
    intent: IntentName | None
    #: The answer, the question, or the reason.
    output: Any = None
    repairs: int = 0
    steps: int = 0
    #: The calls that were made or, in a trial of the planner alone, that its plan would make.
    uses: list[ToolUse] = field(default_factory=list)
    #: Calls that were only possible: fallbacks, undos, and steps that were denied or dropped.
    others: list[ToolUse] = field(default_factory=list)
    #: How the trial departed from its case, such as a reply that no question asked for.
    faults: list[str] = field(default_factory=list)


def final_intent(run: Run) -> tuple[IntentName | None, Any]:
    """The intent that ended the run or made it wait, with its answer, question or reason."""
    if run.status is RunStatus.SUCCEEDED and run.end:
        return "answer", run.end.answer
    if run.stop and run.stop.error.code is Code.GAVE_UP:
        return "give_up", run.stop.error.message.removeprefix("The planner gave up: ")
    if run.stop:
        return None, f"{run.stop.error.code}: {run.stop.error.message}"
    if run.planning.conclusion:
        return "answer", run.planning.conclusion[0]
    for question in run.questions.values():
        if question.kind is QuestionKind.CLARIFICATION:
            return "ask", question.text
    return None, " ".join(["it waits.", *(question.text for question in run.questions.values())])


def count_repairs(events: Iterable[e.Event]) -> int:
    return sum(isinstance(event, e.PlanRejected) for event in events)


class StepOrder:
    """Every step that a run's plans defined, with the pools whose calls must come before its own.

    Those are the pools of its dependencies, and of the steps that had succeeded when a plan last included it.
    """

    def __init__(self, run: Run, events: Iterable[e.Event]) -> None:
        self._app = run.app
        self._values = {**state_of(run, {}).results, INPUT: run.submission.input}
        #: By plan version and id.
        self.steps: dict[tuple[int, str], Step] = {}
        self.called: set[tuple[int, str]] = set()
        #: By (step or item, pool): the pools that preceded every such call.
        self.before: dict[tuple[str, str], frozenset[str]] = {}
        self._after: dict[tuple[int, str], frozenset[str]] = {}
        self._latest: dict[str, tuple[int, str]] = {}
        pools: dict[str, str] = {}
        done: set[str] = set()
        for event in events:
            if isinstance(event, e.PlanAccepted):
                self._add_plan(event, frozenset(done))
            elif isinstance(event, e.Dispatched):
                pools[event.step] = event.pool
                self.called.add(self.key_of(event.step))
                call, before = (event.step, event.pool), self._before(event.step)
                self.before[call] = before & self.before.get(call, before)
            elif isinstance(event, e.StepSucceeded) and event.step in pools:
                done.add(pools[event.step])

    def _add_plan(self, event: e.PlanAccepted, done: frozenset[str]) -> None:
        for step in event.steps:
            self._latest[step.id] = key = event.version, step.id
            self.steps[key] = step
        needs = {name: dependencies(self.steps[key]) for name, key in self._latest.items()}
        for name in in_order(needs):
            if (key := self._latest[name]) not in self.called:
                sources = [self._latest[source] for source in needs[name]]
                self._after[key] = done.union(
                    *(self._after[source] | {self._pool(self.steps[source])} for source in sources)
                )

    def _pool(self, action: Step | Action) -> str:
        return pool_of(self._app, tool_of(action))

    def key_of(self, task: str) -> tuple[int, str]:
        return self._latest[step_id_of(task.removeprefix("undo:")).partition("@")[0]]

    def _before(self, task: str) -> frozenset[str]:
        key = self.key_of(task)
        return self._after[key] | ({self._pool(self.steps[key])} if task.startswith("undo:") else set())

    def planned(self, key: tuple[int, str]) -> Iterator[ToolUse]:
        """The step's own call, or one for each item where those are known."""
        step = self.steps[key]
        try:
            items = resolve(step.for_each, self._values.__getitem__)
        except BadReference:
            items = None
        for scope in [{ITEM: item} for item in items] if isinstance(items, list) else [{}]:
            yield self._use(step, step, self._after[key], scope)

    def contingent(self, key: tuple[int, str]) -> Iterator[ToolUse]:
        step = self.steps[key]
        yield from (self._use(step, fallback, self._after[key], {}) for fallback in step.fallbacks)
        if step.undo:
            yield self._use(step, step.undo, self._after[key] | {self._pool(step)}, {})

    def _use(
        self, step: Step, action: Step | Action, after: frozenset[str], item: Mapping[str, Any]
    ) -> ToolUse:
        args, unknown = dict(action.args), set(getattr(action, "fill", ()))
        for name, template in action.args.items():
            try:
                args[name] = resolve(template, lambda root: (item if root in item else self._values)[root])
            except BadReference:
                unknown.add(name)
        return ToolUse(step.id, self._pool(action), args, after, frozenset(unknown))
