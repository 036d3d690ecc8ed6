"""The side effects of a run's calls: those that can be undone, may have happened, or that no undo covers."""

from dataclasses import dataclass, field

import msgspec

from planbus.runs.tasks import Task
from planbus.runs.uncertainty import UncertainAttempt
from planbus_schemas import events as e
from planbus_schemas.codes import Code, StepStatus
from planbus_schemas.messages import CallResult, Failed, Returned
from planbus_schemas.outcomes import Failure

_CUT_OFF = (Code.CRASHED, Code.TIMEOUT, Code.LOST, Code.CANCELLED)
_MAX_NAMED = 5


@dataclass(slots=True, eq=False)
class Effects:
    #: What a failure would undo, oldest first.
    undoable: list[Task] = field(default_factory=list)
    undos: list[Task] = field(default_factory=list)
    #: The tasks with attempts that may have taken effect.
    uncertain: dict[Task, None] = field(default_factory=dict)
    #: By id, the calls that were given up on and why. Their true result may yet come.
    late: dict[str, tuple[Task, e.Dispatched, Failure]] = field(default_factory=dict)
    #: By task and pool, what is known of a call that counts as failed but took effect, or may have.
    uncompensated: dict[tuple[Task, str], str] = field(default_factory=dict)
    #: By task and pool, calls with side effects that broke off, such as to ask, and may have done a part.
    partial: dict[tuple[Task, str], None] = field(default_factory=dict)

    def on_took_effect(self, task: Task, value: object) -> None:
        task.value, task.took_effect = value, True
        # A late result may come after the task has fallen back, and before the fallback has started.
        task.fallback_index = task.last_index
        if (self.uncompensated or self.partial) and (call := task.last_call):
            self.partial.pop((task, call.pool), None)
            # A second child run does not make up for what the first one left.
            if not call.child:
                self.uncompensated.pop((task, call.pool), None)
        if task.uncertain.attempts:
            # The effect is there, so it no longer matters which attempt made it.
            for attempt in task.uncertain.attempts.keys() - task.uncertain.overruns.keys():
                self.late.pop(attempt, None)
            self._clear_attempts(task)
        if task.step.undo:
            self.undoable.append(task)

    def on_call_failed(self, task: Task, failure: Failure) -> None:
        """An idempotent write that was cut off may have taken effect, until a retry or a decision."""
        call = task.in_flight.call if task.in_flight and failure.code in _CUT_OFF else None
        if call and call.idempotent and call.effect != "read" and not call.settle:
            self.uncompensated.setdefault((task, call.pool), "may have taken effect")

    def on_broke_off(self, task: Task, call: e.Dispatched | None) -> None:
        if call and call.effect != "read" and not call.child:
            self.partial[task, call.pool] = None

    def on_retrying(self, task: Task, event: e.Retrying, at: float) -> None:
        if event.took_effect != "no" and (call := task.last_call):
            task.uncertain.attempts[call.call] = UncertainAttempt(running=event.took_effect == "running")
            self.late[call.call], self.uncertain[task] = (task, call, event.failure), None
            if event.took_effect == "running":
                task.uncertain.add_overrun(call, at)

    def on_unknown(self, task: Task, event: e.OutcomeUnknown, at: float) -> None:
        uncertain, call = task.uncertain, task.last_call
        assert call
        uncertain.still_running, uncertain.settle_tried = event.still_running, False
        uncertain.fallback_index = task.fallback_index
        if not event.earlier:
            self.late[call.call] = task, call, event.failure
            if event.still_running and call.idempotent:
                uncertain.add_overrun(call, at)

    def on_resolved(self, task: Task, pool: str) -> None:
        """A person, the policy or the tool's `settle` has decided. A late result is still recorded."""
        task.uncertain.cleared = task.attempts
        if task.uncertain.attempts and not task.uncertain.late_success:
            self.uncompensated.pop((task, pool), None)
        self._clear_attempts(task)

    def on_late_result(self, result: CallResult) -> None:
        task, call, _ = self.late.pop(result.call)
        if not (call.idempotent and task.took_effect and task.last_call and task.last_call.pool == call.pool):
            self._note_late_effect(task, call, result)
        task.uncertain.on_late_result(result)
        if task in self.uncertain and not task.uncertain.attempts:
            del self.uncertain[task]
            self.uncompensated.pop((task, call.pool), None)

    def _note_late_effect(self, task: Task, call: e.Dispatched, result: CallResult) -> None:
        if not isinstance(result, Returned):
            if not isinstance(result, Failed) or result.took_effect != "no":
                self.on_broke_off(task, call)
            return
        self.uncompensated[task, call.pool] = "took effect after all"
        if task.status is StepStatus.FAILED and task.failure:
            message = f"{task.failure.message.rstrip('.')}. A late result shows that it took effect after all"
            task.failure = msgspec.structs.replace(task.failure, message=message)

    def _clear_attempts(self, task: Task) -> None:
        task.uncertain.attempts.clear()
        self.uncertain.pop(task, None)

    def awaiting_retry(self) -> list[Task]:
        """The tasks with an attempt that may have taken effect, whose retry has not been dispatched."""
        return [task for task in self.uncertain if not (task.in_flight or task.status is StepStatus.UNKNOWN)]

    def warning(self) -> str:
        """Sentences about the uncompensated calls, to follow a run's error."""
        sentences = [
            f' "{task.key}" {fate}{", and was not undone" if task.step.undo else ""}.'
            for (task, _), fate in self.uncompensated.items()
        ]
        more = f" So may {len(sentences) - _MAX_NAMED} more." if len(sentences) > _MAX_NAMED else ""
        return "".join(sentences[:_MAX_NAMED]) + more
