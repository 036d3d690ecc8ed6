"""What is stored on the bus besides envelopes and records, and that other programs write or read."""

from typing import Any, Literal

from msgspec import Struct

from planbus_schemas.facts import Declaration
from planbus_schemas.tools import ToolSpec


class Registration(Struct, omit_defaults=True):
    """An entry of the registry. With nothing but its `key`, it has been forgotten."""

    v: int
    # May be left out with a `tool`, whose pool it is.
    key: str = ""
    tool: ToolSpec | None = None
    # A planner that reads the run's log itself. Any other is sent the state.
    reads_log: bool = False
    # Patterns of the keys of the world to put in that state.
    facts: list[str] = []
    policy: dict[str, Any] | None = None
    lasts: bool = False
    declaration: Declaration | None = None


class Claim(Struct, omit_defaults=True):
    """Who has an attempt. A `run` claim may name its executor, and the queued message that it came from."""

    v: int
    token: str = ""
    state: Literal["run", "withdrawn"] = "run"
    seq: int = 0
    delivery: int = 0
    holder: str = ""


class SetAside(Struct, kw_only=True):
    """A message that could not be used. `data` is its start, and `size` its bytes in all."""

    v: int
    at: float | None = None
    subject: str
    reason: str
    size: int
    data: str
