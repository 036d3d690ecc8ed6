"""The conclusion about a failure or a delay."""

from msgspec import Struct

from planbus.insight.spans import Party


class Finding(Struct, kw_only=True):
    """`cause` is an error code, or for a delay a cause in docs/debugging.md. `run_id` may be a child's."""

    layer: Party
    cause: str
    summary: str
    evidence: list[str] = []
    advice: str = ""
    run_id: str
    step: str | None = None


def brief(text: str, limit: int = 400) -> str:
    """Shortens outside text to one line with no full stop, for quoting in a sentence."""
    words = " ".join(text[: limit * 2].split())
    return words.rstrip(".") if len(words) <= limit and len(text) <= limit * 2 else words[: limit - 1] + "…"
