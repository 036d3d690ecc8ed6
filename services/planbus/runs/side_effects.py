"""Lists a run's side effects, which a child run reports to its parent and a fork must not repeat."""

from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from planbus.common.json_values import digest
from planbus.common.text import preview
from planbus.plans.references import BadReference
from planbus.runs.state import Run
from planbus.runs.tasks import Task
from planbus_schemas.codes import StepStatus
from planbus_schemas.events import Dispatched
from planbus_schemas.outcomes import SideEffect

_MAX_NAMED = 10
_SHOWN = 200

Fate = Literal["took_effect", "unknown", "undone"]
FATES: dict[Fate, str] = {
    "took_effect": "took effect",
    "unknown": "may have taken effect",
    "undone": "took effect and was undone",
}


class _Call(NamedTuple):
    task: Task
    pool: str
    fate: Fate


def _changes(run: Run, call: Dispatched) -> bool:
    if call.child:
        return run.children[call.child].reported.effects != "none"
    return call.effect != "read" and not call.settle


def _under_way(run: Run) -> Iterator[_Call]:
    calls = [(sent.task, sent.call) for sent in run.calls.in_flight.values()]
    calls += [(task, task.last_call) for task in run.calls.unknown if task.last_call]
    return (_Call(task, call.pool, "unknown") for task, call in calls if _changes(run, call))


def _calls(run: Run) -> Iterator[_Call]:
    """A call may come more than once, and then its most certain fate comes first."""
    for task in run.tasks.values():
        if task.took_effect and task.last_call and _changes(run, task.last_call):
            undone = task.status is StepStatus.UNDONE
            yield _Call(task, task.last_call.pool, "undone" if undone else "took_effect")
    for (task, pool), fate in run.effects.uncompensated.items():
        yield _Call(task, pool, "unknown" if fate.startswith("may") else "took_effect")
    yield from _under_way(run)
    # These count as failed, by a person's answer or by policy, and no result has confirmed that.
    late = run.effects.late.values()
    yield from (_Call(task, call.pool, "unknown") for task, call, _ in late if _changes(run, call))
    yield from (_Call(task, pool, "unknown") for task, pool in run.effects.partial)


def left_behind(run: Run) -> Literal["none", "some", "unknown"]:
    if any(_under_way(run)):
        return "unknown"
    return "some" if any(t.fate != "undone" and not t.task.undoes for t in _calls(run)) else "none"


def call_digest(pool: str, args: object) -> str:
    return digest([pool, args])


def name_of(pool: str, args: object) -> str:
    """A call as a child run's report names it, in `within`."""
    return f"{pool} {preview(args, _SHOWN)}"


def side_effect(run: Run, task: Task, pool: str, fate: Fate) -> SideEffect:
    pools, index = run.pools(task.step), task.fallback_index
    try:
        args = run.args(task, index if pools[index] == pool else pools.index(pool))
    except BadReference:
        args = {}
    child = run.children[task.child_id] if task.child_id and pool == pools[0] else None
    return SideEffect(
        run_id=run.id,
        step=task.key.partition("@")[0],
        pool=pool,
        args=preview(args, _SHOWN),
        digest=call_digest(pool, args),
        fate=fate,
        within=child.reported.named if child else (),
        fingerprints=run.repeats.left_by(run, task, pool),
    )


def describe_left_behind(run: Run) -> tuple[str, ...]:
    """The side effects that were not undone, as text. A child run is listed by its own side effects."""
    left = {(t.task, t.pool): None for t in _calls(run) if t.fate != "undone" and not t.task.undoes}
    first = [side_effect(run, task, pool, "unknown") for task, pool in islice(left, _MAX_NAMED)]
    names = [name for each in first for name in each.within or [f"{each.pool} {each.args}"]]
    more = len(left) > _MAX_NAMED or len(names) > _MAX_NAMED
    return (*names[:_MAX_NAMED], *["and more"] * more)


def own_effects(run: Run) -> list[SideEffect]:
    """One for each task and pool. Undos are left out."""
    found: dict[tuple[Task, str], SideEffect] = {}
    for task, pool, fate in _calls(run):
        if not (task.undoes or (task, pool) in found):
            found[task, pool] = side_effect(run, task, pool, fate)
    return list(found.values())


def side_effects(run: Run) -> list[SideEffect]:
    """The run's own, and then those of the runs that it was forked from."""
    return [*own_effects(run), *(run.fork.event.effects if run.fork.event else ())]
