"""One timer per run enforces every deadline, so that no run hangs."""

import math

from planbus.router.core import budget, children, fact_waits, fills, planning, questions
from planbus.router.core.interrupts import stop
from planbus.router.core.turn import Turn
from planbus.runs.fills import Fill
from planbus.runs.tasks import Timer
from planbus_schemas import events as e
from planbus_schemas.codes import Code, Layer

# Time for an executor's own report of a timeout to arrive first.
_SLACK_SECONDS = 10.0
# A direct call has no lease, so its executor is probed: first after this long, and then ever less often.
_FIRST_PROBE_SECONDS, _MIN_PROBE_SECONDS, _PROBE_SHARE = 3.0, 1.0, 0.1


def run_due(turn: Turn) -> None:
    """Act on all that has come due."""
    run = turn.run
    if not (run.stop or run.end) and (age := turn.now - run.started_at) >= turn.limits.seconds - 1e-6:
        budget.exceed(turn, "seconds", f"The run has lasted {age:.1f} s")
    if run.waits.count:
        questions.expire(turn)
        wake(turn)
    if due := [call for call in run.calls.direct if turn.now >= _probe_at(turn, call)]:
        turn.emit(e.Probing(calls=due))
    # Only when the timer is due, so that the work per message does not grow with the calls in flight.
    if run.timer_at is not None and turn.now >= run.timer_at:
        _check_calls(turn)
        _check_consult(turn)
        _check_fills(turn)
        children.poll_overdue(turn)


def wake(turn: Turn) -> None:
    while timer := turn.run.waits.due(Timer, turn.now):
        turn.emit(e.StepWoke(step=timer.name))
    fact_waits.expire(turn)


def _probe_at(turn: Turn, call: str) -> float:
    sent_at, probed_at = turn.run.calls.in_flight[call].at, turn.run.calls.direct[call]
    pause = max(_MIN_PROBE_SECONDS, (probed_at - sent_at) * _PROBE_SHARE)
    return max(sent_at + _FIRST_PROBE_SECONDS, probed_at + pause)


def _arm_for_direct_calls(turn: Turn) -> None:
    """Most direct calls are answered in the turn that follows theirs, and so never need the timer."""
    calls = turn.run.calls
    new = {event.call for event in turn.events if isinstance(event, e.Dispatched)}
    for call in calls.direct:
        if call not in new:
            turn.check_at(_probe_at(turn, call))
    is_followed = any(not calls.in_flight[call].withdrawing for call in new & calls.direct.keys())
    if turn.awaits_slots and not is_followed:
        turn.check_at(turn.now)


def _unserved_at(turn: Turn, pool: str, since: float) -> float:
    wait: float = turn.setting("unavailable_after", pool)[0]
    return max(since, turn.env.served_at(pool), turn.env.paused_at(pool)) + wait


def _overdue_at(turn: Turn, pool: str, since: float) -> float:
    """For a request to a planner's process, which does not expire in its queue."""
    wait: float = turn.setting("queue_seconds")[0]
    return max(since, turn.env.paused_at(pool)) + wait


def _check_calls(turn: Turn) -> None:
    unserved, overdue = [], []
    for call, sent in turn.run.calls.in_flight.items():
        if sent.call.child:
            continue
        give_up = _unserved_at(turn, sent.call.pool, sent.at)
        deadline = sent.call.not_after + sent.call.timeout + _SLACK_SECONDS
        if sent.withdrawing:
            turn.check_at(turn.now + _SLACK_SECONDS)
        elif turn.now >= give_up:
            unserved.append(call)
        elif turn.now >= deadline:
            overdue.append(call)
        else:
            turn.check_at(min(give_up, deadline))
    if unserved or overdue:
        # A stop may take the withdrawal over, and leave a call that had started in flight.
        turn.check_at(turn.now + _SLACK_SECONDS)
    turn.withdraw(unserved, "unserved")
    turn.withdraw(overdue, "overdue")


def _check_consult(turn: Turn) -> None:
    run = turn.run
    if not run.planning.consult:
        return
    pool = run.planning.consult.pool
    give_up = _unserved_at(turn, pool, run.planning.consulted_at)
    deadline = _overdue_at(turn, pool, run.planning.consulted_at)
    if run.submission.dispute:
        # A dispute is not submitted again, so it waits in the queue for its app to come back.
        give_up = math.inf
    if turn.now >= give_up:
        message = (
            f'Nobody serves the {"checks" if run.planning.proposal else "planner"} of app "{run.app}". Start '
            "`planbus planner --app FILE`"
        )
        if pool in turn.env.pools:
            message += f", or if it is gone for good: planbus tools --forget {pool}"
        stop(turn, Code.UNAVAILABLE, message, turn.setting("unavailable_after")[1], layer=Layer.PLANNER)
    elif turn.now >= deadline:
        planning.fail_consult(turn, f"no reply came in {turn.now - run.planning.consulted_at:.0f} s")
    else:
        turn.check_at(min(give_up, deadline))


def _check_fills(turn: Turn) -> None:
    run = turn.run
    for fill in list(run.waits.of(Fill).values()):
        if not fill.active:
            # An earlier fill's failure has stopped the run.
            continue
        give_up = _unserved_at(turn, fill.event.pool, fill.at)
        deadline = _overdue_at(turn, fill.event.pool, fill.at)
        if turn.now >= give_up:
            why = f'no process serves the model of app "{run.app}". Start `planbus planner --app FILE`'
            fills.fail(turn, fill, why, final=True, silent=True)
        elif turn.now >= deadline:
            fills.fail(turn, fill, f"no reply came in {turn.now - fill.at:.0f} s", silent=True)
        else:
            turn.check_at(min(give_up, deadline))


def arm(turn: Turn) -> None:
    run = turn.run
    if run.end and not run.calls.in_flight:
        return
    if run.waits.count and (deadline := run.waits.next_deadline()) is not None:
        turn.check_at(deadline)
    if run.calls.direct or turn.awaits_slots:
        _arm_for_direct_calls(turn)
    if not run.stop:
        turn.check_at(run.started_at + turn.limits.seconds)
    has_fired = run.timer_at is not None and turn.now >= run.timer_at
    if has_fired or (turn.wake_by is not None and (run.timer_at is None or turn.wake_by < run.timer_at)):
        turn.emit(e.TimerSet(at=turn.wake_by))
