"""The steps of a run that have started, as the validator sees them."""

from collections.abc import Iterator, Mapping

from planbus.plans.context import PastStep
from planbus.runs.state import Run
from planbus_schemas.codes import StepStatus


class PastSteps(Mapping[str, PastStep]):
    def __init__(self, run: Run) -> None:
        self._run = run

    def __getitem__(self, step_id: str) -> PastStep:
        task = self._run.tasks[step_id]
        if task.parent or task.retired:
            raise KeyError(step_id)
        if task.status is StepStatus.SUCCEEDED:
            return PastStep(task.step, "succeeded", task.value)
        if task.status is StepStatus.SKIPPED:
            return PastStep(task.step, "skipped")
        if task.status is StepStatus.UNKNOWN:
            return PastStep(task.step, "unknown")
        if task.status in (StepStatus.FAILED, StepStatus.CANCELLED):
            return PastStep(task.step, "tolerated" if task.tolerated and not task.dropped else "failed")
        if task.started:
            return PastStep(task.step, "running")
        raise KeyError(step_id)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._run.tasks if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return bool(self._run.tasks)
