"""When the incident began: what each source claims, the rule that chooses, and the account of that choice."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Protocol

from typing_extensions import TypedDict

# Well within the 100 beliefs that a key may hold.
MAX_CLAIMS = 20
WINDOW_MINUTES = 5
# A guessed zone is often wrong by hours. A guessed year is seldom wrong.
_DOUBT = {"zone": 0.3, "year": 0.1}


class Evidence(TypedDict):
    file: str
    line: int
    text: str


class Claim(TypedDict):
    time: str
    confidence: float
    evidence: Evidence


class Belief(Protocol):
    """A claim as the world keeps it. Its value is the time, in a form that sorts as text."""

    value: Any
    confidence: float | None
    evidence: Any


def claim(citation: dict[str, Any], assumed: list[str]) -> Claim:
    """A source's first match, trusted less for each thing that its timestamps leave out."""
    return Claim(
        time=citation["time"],
        confidence=round(1 - sum(_DOUBT[gap] for gap in assumed), 2),
        evidence=Evidence(file=citation["file"], line=citation["line"], text=citation["text"]),
    )


def earliest_corroborated(beliefs: Sequence[Belief]) -> Any:
    """The earliest time that another source follows closely. With none, the earliest of the best dated."""
    corroborated = [it.value for it in beliefs if sum(_backs(other, it.value) for other in beliefs) > 1]
    best = min(beliefs, key=lambda it: (-(it.confidence or 0), it.value))
    return min(corroborated, default=best.value)


def account(start: str, beliefs: Sequence[Belief]) -> dict[str, Any]:
    """Why the start is what it is, with the sources on each side, earliest first."""
    beliefs = sorted(beliefs, key=lambda it: (it.value, it.evidence["file"]))
    backers = [it for it in beliefs if _backs(it, start)]
    others = [it for it in beliefs if not _backs(it, start)]
    window = f"within {WINDOW_MINUTES} minutes"
    if len(beliefs) == 1:
        reason = "only one source has a match with a time"
    elif not others:
        reason = f"the sources agree, to {window}"
    elif len(backers) > 1:
        reason = f"the sources disagree, and this is the earliest time that a second one confirms {window}"
    else:
        reason = (
            f"no two sources agree to {window}, so this is the earliest of those with the fullest timestamps"
        )
    return {
        "time": start,
        "reason": reason,
        "for": [_cited(it, start) for it in backers],
        "against": [_cited(it, start) for it in others],
    }


def _backs(belief: Belief, start: str) -> bool:
    return 0 <= _seconds_after(belief, start) <= WINDOW_MINUTES * 60


def _seconds_after(belief: Belief, start: str) -> int:
    return int((datetime.fromisoformat(belief.value) - datetime.fromisoformat(start)).total_seconds())


def _cited(belief: Belief, start: str) -> dict[str, Any]:
    return {
        **belief.evidence,
        "time": belief.value,
        "seconds_after": _seconds_after(belief, start),
        "confidence": belief.confidence,
    }
