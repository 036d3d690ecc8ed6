"""The bookkeeping behind child runs: how each stands, and which of its questions the parent repeats."""

from planbus.runs import repeats, usage
from planbus.runs.state import Child, InFlightCall, Run
from planbus_schemas import events as e
from planbus_schemas.codes import RunStatus
from planbus_schemas.outcomes import Question


def begin(run: Run, flight: InFlightCall) -> None:
    assert flight.call.child
    # There is no queue to withdraw it from. Only a cancel reaches it.
    flight.started = True
    child = Child(flight.call.child, flight.call, flight.task, started_at=flight.at, sought_at=flight.at)
    run.children[child.id] = run.awaited[child.id] = flight.task.child = child
    child.allowance = flight.call.allowance
    usage.update(run, child)


def hear(run: Run, event: e.ChildHeard, at: float) -> None:
    child, now = run.children[event.child], event.standing
    run.steps_used += now.steps - child.reported.steps
    run.calls_used += now.calls - child.reported.calls
    child.reported = now
    usage.learn(run, now.account.prices)
    usage.update(run, child)
    run.parked.pop(child.id, None)
    current = not child.allowance or now.account.heard >= child.allowance.number
    if (
        child.id in run.awaited
        and current
        and now.status is RunStatus.WAITING
        and (now.stopping or not run.stop)
    ):
        run.parked[child.id] = None
    if now.status in (RunStatus.FAILED, RunStatus.CANCELLED) and now.effects == "some":
        run.strays[child.task, child.call.pool] = f"left side effects in its child run {child.id}"
    repeats.record_child(run, child)


def seek(run: Run, event: e.ChildrenSought, at: float) -> None:
    for child in event.children:
        run.children[child].sought_at = at


def told_to_stop(run: Run) -> None:
    """A cancel is on its way to each, so only one that was stopping already may still need a person."""
    run.parked = {child: None for child in run.parked if run.children[child].reported.stopping}


def asked(run: Run, question: Question) -> None:
    assert question.child
    run.children[question.child.run_id].questions[question.child.question] = question.id


def closed(run: Run, question: Question) -> None:
    assert question.child
    del run.children[question.child.run_id].questions[question.child.question]
    run.passed.pop(question.id, None)


def pass_word(run: Run, event: e.WordPassed, at: float) -> None:
    run.passed[event.word.question] = None


def tell_parent(run: Run, event: e.ParentTold, at: float) -> None:
    run.told = event.standing
