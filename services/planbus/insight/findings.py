"""The conclusion about a failure or a delay."""

from msgspec import Struct

from planbus.insight.spans import Party
from planbus_schemas.codes import Code

#: The `who` of a fault in the planner's layer, where no planner wrote the plan.
SUBMITTED_PLAN = "the submitted plan"
_NAMES = {
    Party.PLANNER: "the planner",
    Party.ROUTER: "the router",
    Party.EXECUTOR: "an executor",
    Party.PERSON: "a person",
}


class Finding(Struct, kw_only=True):
    """`cause` is an error code, or for a delay a cause in docs/debugging.md. `run_id` may be a child's."""

    layer: Party
    cause: str
    summary: str
    evidence: list[str] = []
    advice: str = ""
    run_id: str
    step: str | None = None
    #: Whom it lay with, in words.
    who: str = ""

    def __post_init__(self) -> None:
        is_fact = self.layer is Party.PERSON and self.cause in ("fact", Code.TIMEOUT)
        self.who = self.who or ("whoever writes the fact" if is_fact else _NAMES[self.layer])


def brief(text: str, limit: int = 400) -> str:
    """Shortens outside text to one line with no full stop, for quoting in a sentence."""
    words = " ".join(text[: limit * 2].split())
    return words.rstrip(".") if len(words) <= limit and len(text) <= limit * 2 else words[: limit - 1] + "…"


def sentence(text: str, limit: int = 400) -> str:
    """The same, for the end of a sentence."""
    words = brief(text, limit)
    return words if words.endswith(("?", "!")) else f"{words}."
