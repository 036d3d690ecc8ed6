"""`assumes`: a step's facts are read just before it goes on, and checked at each change while it waits.

The core does no I/O, so it asks for a fact read, and the shell brings the facts with a `Look` message.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from planbus.common.json_values import as_text, compact
from planbus.common.jsonschema.costs import PLAN_BUDGET, SharedBudget
from planbus.common.jsonschema.tighten import tight_violations
from planbus.common.text import preview
from planbus.plans.references import BadReference, is_per_item
from planbus.router.core import step_outcomes
from planbus.router.core.turn import Turn
from planbus.runs.assumptions import FactRead
from planbus.runs.state import Run
from planbus.runs.tasks import UNSTARTED, Task
from planbus.runs.world_keys import may_use, refusal_of
from planbus_schemas import events as e
from planbus_schemas.codes import Code, Layer
from planbus_schemas.facts import Change, Fact
from planbus_schemas.outcomes import Failure

# The steps of schema checking that one fact read may take, beyond one check of each of its facts.
_STEPS_PER_READ = 5_000_000


class FactChecks:
    """Thousands of steps may assume something of one large fact, so equal checks are cached."""

    def __init__(self) -> None:
        self._budget = SharedBudget(PLAN_BUDGET, _STEPS_PER_READ)
        self._found: dict[tuple[str, int], list[str]] = {}
        self._texts: dict[int, str] = {}

    def violations(self, schema: Any, fact: Fact | None) -> list[str]:
        if id(schema) not in self._texts:
            self._texts[id(schema)] = compact(schema)
        if (key := (self._texts[id(schema)], id(fact))) not in self._found:
            self._found[key] = tight_violations(schema, fact and fact.value, self._budget)
        return self._found[key]


def needs_fact_read(turn: Turn, task: Task) -> bool:
    """The facts that a step has read count only for the turn in which it read them."""
    step = task.step
    if not step.assumes or task in turn.read_facts:
        return False
    if step.for_each is not None and not task.parent:
        # Each item reads its own facts. The step reads them only so that a change can end its delay.
        return bool(task.next_wait) and not is_per_item(list(step.assumes))
    return True


def _assumed(turn: Turn, task: Task) -> list[tuple[str, Any]]:
    pairs = [(turn.resolve(key, task), schema) for key, schema in task.step.assumes.items()]
    return [(as_text(key), schema) for key, schema in pairs]


def request_fact_read(turn: Turn, task: Task) -> None:
    try:
        keys = list(dict.fromkeys(key for key, _ in _assumed(turn, task)))
    except BadReference as error:
        step_outcomes.tolerate(turn, task, Failure(Code.BAD_REFERENCE, f"assumes: {error}"), "not retried")
    else:
        turn.emit(e.Looking(step=task.key, keys=keys))


def on_facts_read(turn: Turn, facts: Mapping[str, Fact | None]) -> None:
    """`facts` are each key's last version, even if that is a deletion or has expired."""
    run = turn.run
    if run.stop or run.end:
        return
    queued, passed, checks, known = [], [], FactChecks(), run.assumptions.facts
    seen = {key: _current(turn, last) for key, last in facts.items()}
    changes = {key: now for key, now in seen.items() if key not in known or not _same(known[key], now)}
    for task in dict.fromkeys(task for key in facts for task in _affected(run, key, key in changes)):
        reading = isinstance(task.wait, FactRead)
        if reading and not all(key in facts for key in task.assumed.facts):
            # The read of all its keys is still on the way.
            continue
        if run.stop or not (reading or _can_be_withdrawn(task)):
            continue
        # Before a delay the facts are only noted: they may well become true in the meantime.
        delayed = reading and bool(task.next_wait)
        if reading and not delayed and (hidden := _hidden(run, task, seen)) is not None:
            _refuse(turn, task, hidden)
        elif delayed or not (broken := _broken(turn, task, facts, checks, reading=reading)):
            passed += [task] * reading
        elif task.in_flight:
            # Once withdrawn, it reads its facts again.
            queued.append(task.in_flight.call.call)
        else:
            _contradict(turn, task, *broken)
    if run.stop:
        return
    turn.withdraw(queued, "assumption")
    if passed := [task for task in passed if isinstance(task.wait, FactRead)]:
        noted = {key: changes[key] for task in passed for key in task.assumed.facts if key in changes}
        turn.emit(e.FactsSeen(steps=[task.key for task in passed], facts=noted))
        turn.read_facts.update(passed)


def _hidden(run: Run, task: Task, seen: Mapping[str, Fact | None]) -> str | None:
    """A key for which only a shared fact that the run may not read could tell. Null would be a guess."""
    world = run.submission.world
    return next((key for key in task.assumed.facts if seen[key] is None and not may_use(world, key)), None)


def _affected(run: Run, key: str, changed: bool) -> Iterable[Task]:
    """Waiting steps have been checked against the run's facts, so only a change costs work for each."""
    watchers = run.assumptions.watchers.get(key, {})
    if changed:
        return watchers
    if len(watchers) < len(reads := run.waits.of(FactRead)):
        return [task for task in watchers if isinstance(task.wait, FactRead)]
    return [read.task for read in reads.values() if read.task in watchers]


def _can_be_withdrawn(task: Task) -> bool:
    if sent := task.in_flight:
        return sent.withdrawable
    return task.status in UNSTARTED and not task.clarifying


def _same(a: Fact | None, b: Fact | None) -> bool:
    return (a and a.revision) == (b and b.revision)


def _broken(
    turn: Turn, task: Task, facts: Mapping[str, Fact | None], checks: FactChecks, *, reading: bool
) -> tuple[Change, str] | None:
    for key, schema in _assumed(turn, task):
        if key not in facts:
            continue
        last = facts[key]
        before, now = task.assumed.facts[key], _current(turn, last)
        changed = task.assumed.has_read and not _same(before, now)
        if not (reading or changed) or _is_own_write(turn, task, last):
            continue
        # An assumption that was already false when a delay began is first checked when the delay ends.
        if (why := checks.violations(schema, now)) and (
            reading or task.attempts or not checks.violations(schema, before)
        ):
            state = f"changed from {_shown(before)} to {_shown(now)}" if changed else f"is {_shown(now)}"
            by = f" ({'deleted' if last.deleted else 'last written'} by {last.author})" if last else ""
            message = f"the fact {preview(key)} {state}{by}, which breaks `assumes`: {'; '.join(why)}"
            if task.attempts and task.last_call and task.last_call.effect != "read":
                message += ". An earlier attempt had begun, and whatever it did stands"
            return Change(key, before, now), message
    return None


def _is_own_write(turn: Turn, task: Task, last: Fact | None) -> bool:
    """A retry is not contradicted by its own write. A fallback is another call, and would write again."""
    repeat = task.attempts and (not task.fallback_index or task.in_flight or task.retries or task.answers)
    return bool(repeat and last and (last.run_id, last.step) == (turn.run.id, task.key))


def _current(turn: Turn, last: Fact | None) -> Fact | None:
    return last if last and last.holds(turn.now) else None


def _shown(fact: Fact | None) -> str:
    return preview(fact.value, 80) if fact else "absent"


def _void_approvals(turn: Turn, task: Task) -> None:
    turn.void(task.question)
    # That question showed this step as one that would run.
    turn.void(turn.run.questions.plan_review)


def _refuse(turn: Turn, task: Task, key: str) -> None:
    _void_approvals(turn, task)
    message = f"assumes: {refusal_of(key)}, and it has no such key of its own"
    step_outcomes.tolerate(turn, task, Failure(Code.NOT_GRANTED, message, Layer.PLANNER), "not retried")


def _contradict(turn: Turn, task: Task, change: Change, message: str) -> None:
    _void_approvals(turn, task)
    step_outcomes.escalate(turn, task, Failure(Code.CONTRADICTION, message), "assumes", change=change)
