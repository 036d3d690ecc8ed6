"""The handlers of the events that move a task: its delays, waits, fact reads, calls and outcomes."""

import msgspec

from planbus.runs import schedule
from planbus.runs.assumptions import FactRead
from planbus.runs.fact_waits import FactWait
from planbus.runs.state import Run
from planbus.runs.tasks import Task, Timer
from planbus.runs.transitions import IllegalMove, Move, Phase
from planbus_schemas import events as e
from planbus_schemas.codes import Code, RunStatus, StepStatus
from planbus_schemas.plans import Step


def on_skipped(run: Run, event: e.StepSkipped) -> None:
    schedule.move(run, task := run.tasks[event.step], Move.SKIP)
    task.skipped, run.has_skipped = event.reason, True
    schedule.release(run, task)


def on_wait_began(run: Run, event: e.WaitBegan) -> None:
    task = run.tasks[event.step]
    schedule.begin_wait(run, wait := FactWait(task.key, event, task, deadline=event.deadline))
    run.fact_waits.add(wait)


def on_wait_due(run: Run, event: e.WaitDue, at: float) -> None:
    wait = run.waits.of(FactWait)[event.step]
    wait.due = wait.event.deadline is not None and at >= wait.event.deadline
    run.waits.set_deadline(wait, None if wait.due else wait.event.deadline)
    run.waits.set_external(wait, False)


def on_delayed(run: Run, event: e.StepDelayed) -> None:
    schedule.move(run, task := run.tasks[event.step], Move.DELAY)
    task.waited += ("delay",)
    schedule.begin_wait(run, Timer(task.key, event, task, deadline=event.until))


def on_woke(run: Run, event: e.StepWoke) -> None:
    schedule.move(run, task := run.tasks[event.step], Move.WAKE)
    schedule.make_ready(run, task)


def on_held(run: Run, event: e.StepHeld) -> None:
    task = run.tasks[event.step]
    if event.until == "outcome_settled":
        # One event holds the whole queue, or each unknown outcome would cost one for every step in it.
        run.blocked_pools.add(run.pool(task))
    else:
        schedule.dequeue(run, task)
        run.blocked[task] = None


def on_fact_read(run: Run, event: e.Looking) -> None:
    task = None if event.step is None else run.tasks[event.step]
    run.assumptions.watch(event.keys, task)
    if task:
        schedule.begin_wait(run, FactRead(task.key, event, task, queue=run.queue(task)))


def on_facts_seen(run: Run, event: e.FactsSeen) -> None:
    run.assumptions.facts |= event.facts
    for key in reversed(event.steps):
        schedule.dequeue(run, task := run.tasks[key])
        task.assumed.on_read(run.assumptions.facts)
        schedule.make_ready(run, task, first=True)


def on_dispatched(run: Run, event: e.Dispatched, at: float) -> None:
    task, usage = run.tasks[event.step], run.usage
    usage.add_request(event.call, event, at)
    if event.settle:
        task.uncertain.settle_tried = True
    elif run.phase is not (Phase.STOPPING if task.undoes else Phase.RUNNING):
        raise IllegalMove(f'step "{task.key}" cannot start while its run is {run.phase}')
    else:
        schedule.move(run, task, Move.START)
        run.repeats.record(run, task, event)
        usage.steps += not task.attempts
        usage.calls += 1
        task.attempts, task.last_call, task.last_index = task.attempts + 1, event, task.fallback_index
    run.calls.add_in_flight(task, event, at)
    if event.child:
        run.children.start(run.waits, task, event, at)


def on_withdrawn(run: Run, event: e.Withdrawn) -> None:
    sent = run.calls.in_flight[event.call]
    schedule.move(run, task := sent.task, Move.WITHDRAW)
    if sent.withdrawing == "assumption":
        task.root.review.void()
    task.attempts -= 1
    run.usage.calls -= 1
    run.usage.steps -= not task.attempts
    schedule.make_ready(run, task, first=True)


def on_child_report(run: Run, event: e.ChildHeard) -> None:
    child, report = run.children[event.child], event.standing
    run.children.on_report(run.waits, run.usage, event, stopping=run.stop is not None)
    if report.status in (RunStatus.FAILED, RunStatus.CANCELLED) and report.effects == "some":
        note = f"left side effects in its child run {child.id}"
        run.effects.uncompensated[child.task, child.call.pool] = note
    # The calls of a child run that has ended count as its step's.
    run.repeats.index(run.repeats.made[child.task, 0], report.fingerprints)


def on_succeeded(run: Run, event: e.StepSucceeded) -> None:
    schedule.move(run, task := run.tasks[event.step], Move.SUCCEED)
    task.failure = None
    run.effects.on_took_effect(task, event.value)
    if task.last_call:
        run.calls.succeeded_pools.add(task.last_call.pool)
    if done := task.undoes:
        done.move(Move.UNDO)
        if (parent := done.parent) and (fan := parent.fan_out):
            fan.undone += 1
            if parent.status is StepStatus.SUCCEEDED and fan.undone == len(parent.value):
                parent.move(Move.UNDO)
    elif event.held:
        run.planning.held.append(task)
    else:
        schedule.release(run, task)


def _fail_call(run: Run, event: e.Retrying | e.FellBack | e.StepFailed, move: Move) -> Task:
    # Before the move, which ends the call in flight.
    run.effects.on_call_failed(task := run.tasks[event.step], event.failure)
    schedule.move(run, task, move)
    task.failure, run.errors[event.failure.message] = event.failure, None
    return task


def on_retrying(run: Run, event: e.Retrying, at: float) -> None:
    run.assumptions.on_retrying(run.tasks[event.step])
    task = _fail_call(run, event, Move.RETRY)
    task.retries += 1
    run.effects.on_retrying(task, event, at)
    schedule.begin_wait(run, Timer(task.key, event, task, deadline=event.at))


def on_fell_back(run: Run, event: e.FellBack) -> None:
    task = _fail_call(run, event, Move.FALL_BACK)
    task.fallback_index, task.retries, task.answers = task.fallback_index + 1, 0, []
    schedule.make_ready(run, task, first=True)


def on_failed(run: Run, event: e.StepFailed) -> None:
    task, failure = _fail_call(run, event, Move.FAIL), event.failure
    task.tolerated = event.tolerated
    if event.took_effect:
        run.effects.on_took_effect(task, event.value)
    elif failure.code is Code.CONTRADICTION:
        task.root.review.void()
    if event.fingerprint:
        run.calls.failed.setdefault(event.fingerprint, set()).add(task.version)
    if event.tolerated:
        schedule.release(run, task)
    elif (parent := task.parent) and parent.fan_out:
        parent.fan_out.halted = True
        if parent.status is StepStatus.RUNNING:
            parent.move(Move.FAIL)
            parent.failure = msgspec.structs.replace(failure, message=f"{task.key}: {failure.message}")
        schedule.finish_item(run, parent)


def on_unknown(run: Run, event: e.OutcomeUnknown, at: float) -> None:
    schedule.move(run, task := run.tasks[event.step], Move.MARK_UNKNOWN)
    task.failure, run.errors[event.failure.message] = event.failure, None
    run.calls.unknown[task] = None
    run.effects.on_unknown(task, event, at)


def on_settle_failed(run: Run, event: e.SettleFailed) -> None:
    if sent := (task := run.tasks[event.step]).in_flight:
        run.calls.remove_in_flight(sent)
    if event.again:
        task.uncertain.settle_tried = False


def on_dropped(run: Run, event: e.StepDropped) -> None:
    task = run.tasks[event.step]
    task.dropped = task.root.dropped = True
    if child := run.awaited.get(task.child_id or ""):
        # Its cancel is on its way.
        run.waits.set_external(child, child.external and child.reported.stopping)


def on_cancelled(run: Run, event: e.StepCancelled) -> None:
    task = run.tasks[event.step]
    run.effects.on_broke_off(task, task.in_flight.call if task.in_flight else None)
    schedule.cancel(run, task)


def on_undo_began(run: Run, event: e.UndoBegan) -> None:
    done = run.effects.undoable.pop()
    assert done.step.undo
    if done.uncertain.overruns:
        note = "may have taken effect again in an attempt that ran on"
        run.effects.uncompensated[done, run.pool(done)] = note
    step = Step(event.step, done.step.undo.tool, done.step.undo.args, why=f"undo {done.key}")
    inputs = {**done.inputs, done.step.id: done}
    task = Task(event.step, step, done.version, f"undo:{done.seed}", inputs, undoes=done)
    task.item, task.position = done.item, done.position
    run.tasks[task.key] = task
    run.effects.undos.append(task)
    schedule.make_ready(run, task)
