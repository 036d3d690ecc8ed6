"""What both protocols tell a caller of an app and of a run."""

from typing import NamedTuple

from planbus.runs.state import Run
from planbus.runs.views import reply_of
from planbus_bus.bus import Bus
from planbus_schemas.codes import Code, QuestionKind, RunStatus
from planbus_schemas.outcomes import Question, RunError
from planbus_schemas.tools import PLANNER, ToolSpec

#: What a caller is told in place of an answer that it may not see.
WITHHELD = "That has ended."


class AppView(NamedTuple):
    planner: ToolSpec | None
    tools: list[ToolSpec]

    @property
    def exists(self) -> bool:
        return bool(self.planner or self.tools)


async def view_of(bus: Bus, app: str) -> AppView:
    await bus.registry.refresh()
    pools = bus.registry.pools
    tools = [pools[pool] for pool in sorted(pools) if pools[pool].app == app and ":@" not in pool]
    return AppView(pools.get(f"{app}:{PLANNER}"), tools)


def clarification_of(run: Run) -> Question | None:
    """The only kind of question that a caller may answer."""
    if run.stop or run.planning.busy:
        return None
    return next((each for each in run.questions.values() if each.kind is QuestionKind.CLARIFICATION), None)


def failure_of(run: Run, error: RunError) -> str:
    """The text for the caller. The error's own message is the operator's to read."""
    ending = "was cancelled" if error.code is Code.CANCELLED else f"failed: {error.code}"
    return reply_of(run) or f"The run {ending}."


def is_withheld(run: Run) -> bool:
    """Whether the answer has a text that is no reply, since it quotes an error or an approver's note."""
    answer = run.end.answer if run.end else None
    text = answer.get("text") if isinstance(answer, dict) else answer
    return bool(isinstance(text, str) and text and not reply_of(run))


def awaits_operator(run: Run) -> str | None:
    """The text for the caller, if only someone else can let the run go on."""
    kinds = {each.kind for each in run.questions.values()} if run.status is RunStatus.WAITING else set()
    if QuestionKind.APPROVAL in kinds:
        return "It waits for an approval, which only an approver can give."
    if QuestionKind.UNKNOWN_OUTCOME in kinds:
        return "It waits for an operator to find out whether a call took effect."
    return None
