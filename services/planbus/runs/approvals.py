"""Which approvals a step holds."""

from planbus.runs.state import Approval, Run, Task
from planbus_schemas.outcomes import Question


def grant(run: Run, question: Question, until: float | None) -> None:
    for call in question.calls:
        owner = run.tasks[call.step.partition("[")[0] if question.step is None else call.step].root
        owner.reviewed |= question.step is None
        if call.digest:
            owner.approvals[call.digest] = Approval(
                call.step, call.effect, call.idempotent, until, call.defaults
            )


def void(task: Task) -> None:
    """They were given in a world that is no more, so neither an item nor a redefinition may use them."""
    task.root.approvals, task.root.reviewed = {}, False
