"""`wait`: a step that succeeds with a fact's value, as soon as that fits.

The key is watched first and read after, so no write falls between the two. From then on each read brings
every version since the last, so a value that was overwritten while no router ran still ends the wait.
"""

from collections.abc import Mapping

from planbus.common.json_values import as_text, compact
from planbus.common.text import preview, printable
from planbus.plans.references import BadReference, references_in, resolve_part
from planbus.router.core import step_outcomes
from planbus.router.core.assumptions import FactChecks
from planbus.router.core.turn import Turn, failure_of
from planbus.runs.fact_waits import FactWait
from planbus.runs.tasks import Task
from planbus.runs.world_keys import may_use, refusal_of
from planbus_schemas import events as e
from planbus_schemas.codes import Code, Layer
from planbus_schemas.facts import MAX_KEY_LENGTH, Fact, KeyHistory
from planbus_schemas.outcomes import Failure

# Versions that did not fit are read again each time, until there are this many. A record for each write
# would let a busy key fill the log.
_MAX_REREAD = 16


def begin(turn: Turn, task: Task) -> None:
    wait = task.step.wait
    assert wait
    try:
        key = as_text(turn.resolve(wait.fact, task))
        for part in references_in(wait.fact):
            if resolve_part(part, turn.run.scope(task)) is None:
                raise BadReference(f"wait: {part} is null, so there is no key to wait for")
        if not 0 < len(key) <= MAX_KEY_LENGTH:
            raise BadReference(
                f"wait: {preview(key, 60)} is no key. A key has 1 to {MAX_KEY_LENGTH} characters"
            )
    except BadReference as error:
        step_outcomes.fall_back(turn, task, failure_of(error))
    else:
        deadline = None if wait.timeout is None else turn.now + wait.timeout
        turn.emit(e.WaitBegan(step=task.key, key=key, deadline=deadline))


def on_read(turn: Turn, histories: Mapping[str, KeyHistory]) -> None:
    by_key, checks = turn.run.fact_waits.by_key, FactChecks()
    for key, history in histories.items():
        for wait in list(by_key.get(key, ())):
            # An earlier one's outcome may have stopped the run.
            if wait.active:
                _check(turn, wait, history, checks)
        is_new = any(wait.since is None or not wait.external for wait in by_key.get(key, ()))
        own = history.current if history.current and history.current.scope else None
        # The server's clock decides when a fact expires, and may be behind ours.
        again_at = max(own.expires_at, turn.now + 1) if own and own.expires_at else None
        if key in by_key and (is_new or again_at or history.more or history.versions >= _MAX_REREAD):
            turn.emit(e.WaitChecked(key=key, revision=history.revision, more=history.more, again_at=again_at))


def _check(turn: Turn, wait: FactWait, history: KeyHistory, checks: FactChecks) -> None:
    task, until = wait.task, wait.report().until
    facts = [fact for seen, fact in history.values if wait.since is not None and seen > wait.since]
    facts += [history.current] if history.current and not history.more else []
    if found := next((fact for fact in facts if until is None or not checks.violations(until, fact)), None):
        step_outcomes.succeed(turn, task, found.value)
    elif wait.due and not history.more:
        message = _timeout_message(wait, history.current, checks)
        if not may_use(turn.run.submission.world, wait.event.key):
            # The wait was not refused as it began, since the run's own key might still have been written.
            message += f". Only its own key counted, as {refusal_of(wait.event.key)}"
        step_outcomes.fall_back(turn, task, Failure(Code.TIMEOUT, message, Layer.ROUTER), "wait.timeout")


def _timeout_message(wait: FactWait, current: Fact | None, checks: FactChecks) -> str:
    spec = wait.task.step.wait
    assert spec and spec.timeout is not None
    fact = f"the fact {preview(wait.event.key)}"
    if current is None or spec.until is None:
        return f"{fact} was still absent after {spec.timeout:.10g} s"
    why = "; ".join(checks.violations(spec.until, current))
    return f"{fact} did not fit {printable(compact(spec.until), 200)} within {spec.timeout:.10g} s: {why}"


def expire(turn: Turn) -> None:
    while wait := turn.run.waits.due(FactWait, turn.now):
        turn.emit(e.WaitDue(step=wait.name))


def unwatch_idle(turn: Turn) -> None:
    """The end of a run removes all its watches at once."""
    if (idle := turn.run.fact_waits.idle) and not turn.run.end:
        turn.emit(e.Unwatched(keys=list(idle)))
