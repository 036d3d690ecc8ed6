"""Why a fact is what it is: the steps that wrote it, and what those steps depended on."""

from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

from planbus.common.json_values import compact, same
from planbus.common.text import preview
from planbus.plans.references import BadReference, literal
from planbus.runs.apply import apply
from planbus.runs.state import Run
from planbus.runs.tasks import Task
from planbus.world.reader import FactReader
from planbus.world.store import FactStore
from planbus_bus.stores.runlog import RunLog, UnreadableLog
from planbus_schemas import events as e
from planbus_schemas.facts import Belief, Fact, Relied

_MAX_NODES = 2000
_MAX_ITEMS = 20
_MAX_ARGUMENT_LENGTH = 4096

#: Why the walk went no further here.
Stop = Literal["seen", "depth", "size", "absent", "gone", "unreadable", "unknown_step"]


class Approval(Struct):
    by: str | None
    at: float
    reason: str


class StepTrail(Struct, kw_only=True):
    """`result`, and each argument that `previewed` names, is the start of its JSON."""

    run_id: str
    step: str
    stop: Stop | None = None
    goal: str | None = None
    tool: str | None = None
    why: str = ""
    status: str | None = None
    args: dict[str, Any] | None = None
    previewed: list[str] = []
    result: str | None = None
    rule: str | None = None
    approval: Approval | None = None
    relied_on: list["FactTrail"] = []
    inputs: list["StepTrail"] = []
    items: list["StepTrail"] = []
    more_items: int = 0


class Side(Struct):
    belief: Belief
    holds: bool
    step: StepTrail | None


class FactTrail(Struct, kw_only=True):
    """`step` is the one that gave the value. A step that proposed another value is only among the `sides`."""

    key: str
    version: int
    scope: str | None
    stop: Stop | None = None
    fact: Fact | None = None
    sides: list[Side] = []
    step: StepTrail | None = None


@dataclass
class _Call:
    """A dispatch, with a copy of the task's fields that later events overwrite."""

    at: float
    event: e.Dispatched
    task: Task
    tool: str
    template: dict[str, Any]
    approval: Approval | None
    plan_goal: str | None


@dataclass
class _ReplayedRun:
    run: Run
    # By the key that the step had then: a later plan may give it to another.
    calls: dict[str, list[_Call]] = field(default_factory=dict)
    last: dict[Task, _Call] = field(default_factory=dict)


async def _replay(log: RunLog, run_id: str) -> _ReplayedRun:
    replayed = _ReplayedRun(run := Run(run_id))
    approvals: dict[str, Approval] = {}
    async for _, record in log.read(run_id):
        if record is None:
            continue
        run.trace_id = record.trace_id
        for event in record.events:
            if isinstance(event, e.QuestionClosed) and event.how == "approved":
                asked = run.questions[event.question]
                given = Approval(event.by, record.at, event.reason)
                # A child's question names the child's steps, whose ids this run may use too.
                approvals |= {call.step: given for call in asked.calls if call.digest and not asked.child}
            elif isinstance(event, e.Dispatched) and not event.settle:
                task = run.tasks[event.step]
                approval = approvals.get(event.step) if event.rule == "approval" else None
                filled = literal(task.filled.args) if task.filled.args and not task.fallback_index else {}
                template = task.template(task.fallback_index) | filled | literal(task.correction)
                call = _Call(record.at, event, task, task.tool, template, approval, run.plan_goal)
                replayed.last[task] = call
                replayed.calls.setdefault(event.step, []).append(call)
            apply(run, event, record.at)
    return replayed


async def why(
    store: FactStore, log: RunLog, scope: str | None, key: str, version: int | None = None, *, depth: int = 12
) -> FactTrail | None:
    """The trail of a version, by default the last, even if it is a deletion. None if there is none."""
    reader = FactReader(store, scope)
    if version is None:
        fact = await reader.last_version(key)
    else:
        fact = await anext((each async for each in reader.versions(key) if each.version == version), None)
    return await _Walk(store, log).fact(fact, depth) if fact else None


def source_of(fact: Fact) -> Fact | Belief | None:
    """A proposal writes a version even if the key keeps its value, so its author may have said another.

    None if no belief has the value any more.
    """
    last = fact.beliefs[-1] if fact.beliefs else None
    if last is None or (last.at, last.run_id, last.step) != (fact.at, fact.run_id, fact.step):
        return fact
    return next((belief for belief in reversed(fact.beliefs) if same(belief.value, fact.value)), None)


class _Walk:
    def __init__(self, store: FactStore, log: RunLog) -> None:
        self._store = store
        self._log = log
        self._runs: dict[str, _ReplayedRun | Stop] = {}
        self._seen: set[object] = set()

    def _stop(self, node: object, depth: int) -> Stop | None:
        if node in self._seen:
            return "seen"
        if depth < 0 or len(self._seen) >= _MAX_NODES:
            return "depth" if depth < 0 else "size"
        self._seen.add(node)
        return None

    async def fact(self, fact: Fact, depth: int) -> FactTrail:
        trail = FactTrail(key=fact.key, version=fact.version, scope=fact.scope)
        trail.stop = self._stop((fact.scope, fact.key, fact.version), depth)
        if trail.stop:
            return trail
        trail.fact = fact
        trail.sides = [
            Side(belief, same(belief.value, fact.value), await self._writer(belief, depth - 1))
            for belief in fact.beliefs
        ]
        if source := source_of(fact):
            trail.step = await self._writer(source, depth - 1)
        return trail

    async def _writer(self, written: Fact | Belief, depth: int) -> StepTrail | None:
        if written.run_id is None or written.step is None:
            return None
        if written.run_id not in self._runs:
            try:
                self._runs[written.run_id] = await _replay(self._log, written.run_id)
            except UnreadableLog:
                self._runs[written.run_id] = "unreadable"
        replayed = self._runs[written.run_id]
        if not isinstance(replayed, _ReplayedRun):
            return StepTrail(run_id=written.run_id, step=written.step, stop=replayed)
        # An imported fact may name a run whose id is another run's here.
        if not replayed.run.trace_id or written.trace_id not in (None, replayed.run.trace_id):
            return StepTrail(run_id=written.run_id, step=written.step, stop="gone")
        if not (calls := replayed.calls.get(written.step)):
            return StepTrail(run_id=written.run_id, step=written.step, stop="unknown_step")
        call = next((each for each in reversed(calls) if each.at <= written.at), calls[0])
        return await self._step(replayed, call.task, call, depth)

    async def _step(self, replayed: _ReplayedRun, task: Task, call: _Call | None, depth: int) -> StepTrail:
        run = replayed.run
        trail = StepTrail(
            run_id=run.id,
            step=task.key,
            stop=self._stop((task, call and call.event.call), depth),
            goal=run.submission.goal or (call.plan_goal if call else run.plan_goal),
            tool=call.tool if call else task.tool,
        )
        if trail.stop:
            return trail
        trail.why, trail.status = task.step.why, task.status
        if task.took_effect or task.released:
            trail.result = preview(task.value, 200)
        if call:
            trail.rule, trail.approval = call.event.rule, call.approval
            _arguments(trail, run, call)
            for relied in call.event.relied_on:
                trail.relied_on.append(await self._relied(relied, depth - 1))
        for source in task.inputs.values():
            trail.inputs.append(await self._step(replayed, source, replayed.last.get(source), depth - 1))
        if task.fan_out:
            for item in task.fan_out.items[:_MAX_ITEMS]:
                trail.items.append(await self._step(replayed, item, replayed.last.get(item), depth - 1))
            trail.more_items = len(task.fan_out.items) - len(trail.items)
        return trail

    async def _relied(self, relied: Relied, depth: int) -> FactTrail:
        key, version, scope = relied.key, relied.version, relied.scope
        for fact in await self._store.snapshot(scope, [key], relied.revision) if version else ():
            if fact.version == version:
                return await self.fact(fact, depth)
        return FactTrail(key=key, version=version, scope=scope, stop="gone" if version else "absent")


def _arguments(trail: StepTrail, run: Run, call: _Call) -> None:
    try:
        args = run.resolve(call.template, call.task)
    except BadReference:
        args = call.template
    trail.previewed = [name for name, value in args.items() if len(compact(value)) > _MAX_ARGUMENT_LENGTH]
    trail.args = args | {name: preview(args[name], 200) for name in trail.previewed}
