"""What is stored on the bus besides envelopes and records, and that other programs write or read."""

from typing import Any, Literal

from msgspec import Struct

from planbus_schemas.facts import Declaration
from planbus_schemas.intents import PastCall
from planbus_schemas.tools import ToolSpec
from planbus_schemas.triggers import RunTrigger


class Owner(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The code that set an app's policy. An app's name does not tell, since many are "default"."""

    # Its name, and a digest of its folder: every role can read the registry, so no path goes there.
    file: str
    folder: str = ""
    tools: list[str] = []
    # The app's runs that started before this time were another owner's.
    since: float = 0
    # Those are kept at least this long.
    earlier_retention: float | Literal["forever"] = 0


class Pause(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """While it lasts, no call of a tool starts, or no request of a whole app."""

    # `APP:TOOL`, or `APP:*` for an app.
    name: str
    at: float
    by: str = ""
    reason: str = ""
    # A pause that has ended is kept for a while, since calls may have expired during it.
    resumed_at: float | None = None


class Registration(Struct, omit_defaults=True):
    """An entry of the registry. One with nothing but its `key` has been unregistered."""

    v: int
    # May be left out with a `tool`, whose pool it is.
    key: str = ""
    tool: ToolSpec | None = None
    # A planner that reads the run's log itself. Any other is sent the state.
    reads_log: bool = False
    # Patterns of the keys of the world to put in that state.
    facts: list[str] = []
    # Digests of the file and the code of the app that registered it, by which one release's pools are found.
    release: str = ""
    declaration: Declaration | None = None
    # All the run triggers of the app that its key, `@triggers:APP`, names.
    triggers: list[RunTrigger] = []
    # All the namespace's pauses, under the key `@paused`.
    pauses: list[Pause] = []
    # For a policy: see `PolicyVersion`.
    policy: dict[str, Any] | None = None
    version: int = 0
    at: float | None = None
    by: str = ""
    source: str = ""
    lasts: bool = False
    lapsed: bool = False
    owner: Owner | None = None


class PolicyVersion(Struct, frozen=True, kw_only=True):
    """A stored policy, of the namespace or of one app. With no `policy`, it was cleared."""

    policy: dict[str, Any] | None
    # From 1. Version 0 is from a planbus that recorded no owner and no history.
    version: int = 0
    at: float | None = None
    by: str = ""
    # What set it, such as `router --policy prod.yaml`.
    source: str = ""
    # A command set it. A flag can be forgotten, so it holds until it is replaced or cleared.
    lasts: bool = False
    # A program set it, and has since been started with none. Only its retention still counts.
    lapsed: bool = False
    owner: Owner | None = None


class Claim(Struct, omit_defaults=True):
    """Who may start an attempt. A `run` claim may name its executor, and the message that it came from."""

    v: int
    token: str = ""
    state: Literal["run", "withdrawn"] = "run"
    seq: int = 0
    delivery: int = 0
    holder: str = ""


class ThreadEntry(Struct, kw_only=True, omit_defaults=True):
    """One message in the transcript of a thread."""

    v: Literal[1]
    position: int
    run_id: str
    owner: str
    role: Literal["user", "assistant"]
    content: str
    # Only a message that was posted to the thread has an id.
    message_id: str | None = None
    # The id of the last message that had been taken by then.
    cursor: str
    # It is the last of its run, which has ended.
    final: bool = False
    # With the last, its run's latest calls.
    calls: list[PastCall] = []


class SetAside(Struct, kw_only=True):
    """A dead letter. `data` is its start, and `size` its bytes in all."""

    v: int
    at: float | None = None
    subject: str
    reason: str
    size: int
    data: str
