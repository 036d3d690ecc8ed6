"""What a model has replied to a task's `fill`."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True, eq=False)
class FilledArgs:
    #: None until a reply is accepted.
    args: dict[str, Any] | None = None
    #: Why the replies so far were refused.
    faults: list[str] = field(default_factory=list)
