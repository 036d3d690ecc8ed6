"""A parent's side of its child runs: what they may use, what they report, and their questions."""

import msgspec

from planbus.router.core import allowances, results
from planbus.router.core.turn import Turn
from planbus.runs.children import Child
from planbus.runs.tasks import Task
from planbus_schemas import events as e
from planbus_schemas.codes import Code, Layer, RunStatus
from planbus_schemas.messages import CallResult, ChildReport, Failed, Returned
from planbus_schemas.names import child_id
from planbus_schemas.outcomes import Closing, Cost, Failure, Outcome, Question, Relayed
from planbus_schemas.tools import name_in, pool_of

_MAX_MESSAGE_LENGTH = 4000


def start(turn: Turn, task: Task, rule: str) -> None:
    run = turn.run
    call = run.next_call
    limits = _remaining(turn)
    turn.emit(
        e.Dispatched(
            step=task.key,
            call=call,
            pool=run.pool(task),
            effect="write",
            idempotent=False,
            timeout=limits["seconds"],
            not_after=turn.now,
            rule=rule,
            relied_on=task.assumed.versions(),
            child=child_id(run.id, call),
            limits=limits,
            allowance=allowances.initial(turn, len(run.ready[run.pool(task)])),
        )
    )


def _remaining(turn: Turn) -> dict[str, int | float]:
    """The limits that a child's plans are validated against. Its allowance limits what it spends."""
    run, limits = turn.run, turn.limits
    left = run.submission.limits | {
        "steps": max(limits.steps - run.usage.steps - 1, 0),
        "calls": max(limits.calls - run.usage.calls - 1, 0),
        "seconds": max(run.started_at + limits.seconds - turn.now, 1e-3),
    }
    for unit in ("usd", "tokens"):
        if (bound := getattr(limits, unit)) is not None:
            left[unit] = max(round(bound - getattr(run.usage.spent, unit), 9), 0)
    return left


def poll_overdue(turn: Turn) -> None:
    if overdue := [child.id for child in turn.run.awaited.values() if turn.now >= (child.deadline or 0)]:
        turn.emit(e.ChildrenSought(children=overdue))


def on_report(turn: Turn, report: ChildReport) -> None:
    run, now = turn.run, report.standing
    if (child := run.children.get(report.child)) is None:
        return
    if now is None:
        if child.active:
            _relay(turn, child, report)
            failure = Failure(Code.LOST, f"the log of its child run {child.id} is gone", Layer.ROUTER)
            results.on_result(turn, Failed(call=child.call.call, failure=failure), child.call.pool)
        return
    if now.number <= child.reported.number:
        return
    before = child.reported.cost
    turn.emit(e.ChildHeard(child=child.id, standing=now))
    if now.cost != before:
        more = Cost(round(now.cost.usd - before.usd, 9), now.cost.tokens - before.tokens)
        turn.emit(e.Spent(cost=more, step=child.call.step))
    _relay(turn, child, report)
    # Once a child has ended with unknown effects, only a report that knows more counts as a result.
    if report.outcome and (child.active or now.effects != "unknown"):
        results.on_result(turn, _result(turn, child, report.outcome), child.call.pool)


def _result(turn: Turn, child: Child, outcome: Outcome) -> CallResult:
    call, error, effects = child.call.call, outcome.error, child.reported.effects
    # A planner that dropped it is told of any side effects that it leaves.
    is_expected = effects != "unknown" if turn.run.stop else child.task.dropped and effects == "none"
    if error is None:
        if (size := len(msgspec.json.encode(outcome.answer))) <= (most := turn.limits.value_bytes):
            return Returned(call=call, value=outcome.answer)
        failure = Failure(Code.TOO_LARGE, f"its answer is {size} bytes, and limits.value_bytes is {most}")
    elif outcome.status is RunStatus.CANCELLED and is_expected:
        return Failed(call=call, failure=Failure(Code.CANCELLED, error.message), took_effect="no")
    else:
        left = " with side effects that stand" if effects == "some" else ""
        message = f"its child run {child.id} ended{left} ({error.code}): {error.message}"
        failure = Failure(Code.CHILD_FAILED, message[:_MAX_MESSAGE_LENGTH], error.layer)
    if effects == "unknown":
        return Failed(call=call, failure=failure, took_effect="maybe")
    return Failed(call=call, failure=failure, took_effect="yes" if effects == "some" else "no")


def _relay(turn: Turn, child: Child, report: ChildReport) -> None:
    """Have the parent's copies of the child's questions match the report."""
    run = turn.run
    still_open = {question.id for question in report.questions}
    closings = {closing.question: closing for closing in report.closed}
    for theirs, ours in list(child.questions.items()):
        if theirs not in still_open:
            end = closings.get(theirs) or Closing(question=theirs, how="void")
            copy = msgspec.structs.replace(end, question=ours)
            turn.emit(msgspec.convert(copy, e.QuestionClosed, from_attributes=True))
    # A cancel is on its way to a child that does not know of it, and no approval may overtake that.
    if run.end or not child.active or ((run.stop or child.task.dropped) and not child.reported.stopping):
        return
    for question in report.questions:
        if question.id not in child.questions:
            turn.emit(e.QuestionAsked(question=_copy(turn, child, question), rule="a child run asks"))


def _copy(turn: Turn, child: Child, question: Question) -> Question:
    run, app = turn.run, child.call.pool.partition(":")[0]

    def named(tool: str) -> str:
        return name_in(run.app, pool_of(app, tool))

    return msgspec.structs.replace(
        question,
        id=f"q{run.questions.asked + 1}",
        run_id=run.id,
        step=child.task.key,
        tool=question.tool and named(question.tool),
        calls=[msgspec.structs.replace(call, tool=named(call.tool)) for call in question.calls],
        child=Relayed(child.id, question.id, app),
    )
