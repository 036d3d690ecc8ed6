"""The state behind `fill` and `prompt`: the tasks that wait for the small model's reply."""

from dataclasses import dataclass

from planbus.runs import schedule
from planbus.runs.base import BaseRun
from planbus.runs.filled_args import FilledArgs
from planbus.runs.tasks import StepWait, Timer
from planbus.runs.transitions import Move
from planbus_schemas.events import Event, Filled, FillFailed, Filling, StepCancelled


@dataclass(slots=True, eq=False)
class Fill(StepWait):
    """Its timeout follows the present policy, so it has no fixed deadline and the watchdog works one out."""

    event: Filling
    at: float

    def cancel(self, *, ending: bool) -> Event | None:
        # A prompt is a running step with no call to withdraw.
        return StepCancelled(step=self.task.key) if self.event.prompt else None


@dataclass(slots=True, eq=False)
class Fills(dict[str, Fill]):
    """By request, until the reply has come. One that is no longer `active` stays, so that its cost counts."""

    asked: int = 0

    def on_filling(self, run: BaseRun, event: Filling, at: float) -> None:
        task = run.tasks[event.step]
        self[event.request] = fill = Fill(task.key, event, task, at, queue=run.queue(task))
        self.asked += 1
        run.usage.count_request(event, at)
        if event.prompt:
            schedule.move(run, task, Move.START)
            run.usage.steps += not task.attempts
            task.attempts += 1
        schedule.begin_wait(run, fill)

    def on_filled(self, run: BaseRun, event: Filled) -> None:
        schedule.dequeue(run, task := self.pop(event.request).task)
        task.filled = FilledArgs(event.args)
        schedule.make_ready(run, task)

    def on_failed(self, run: BaseRun, event: FillFailed) -> None:
        task = (self[event.request] if event.silent else self.pop(event.request)).task
        if event.retry_at is not None:
            task.filled.faults.append(event.message)
            schedule.move(run, task, Move.DELAY)
            schedule.begin_wait(run, Timer(task.key, event, task, deadline=event.retry_at))
