"""Run triggers: what an app declares, and what routers remember of each."""

from typing import Any, Literal

from msgspec import Struct

from planbus_schemas.messages import WorldKeys

CatchUp = Literal["latest", "all", "none"]
Overlap = Literal["skip", "allow"]
MAX_PER_HOUR = 10_000


class Source(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a run trigger fires on. It has exactly one of `cron`, `fact` and `subject`."""

    cron: str | None = None
    zone: str = "UTC"
    # A key of the world, or a pattern of keys.
    fact: str | None = None
    subject: str | None = None

    @property
    def kind(self) -> Literal["cron", "fact", "subject"]:
        return "cron" if self.cron is not None else "fact" if self.fact is not None else "subject"

    def __str__(self) -> str:
        text = f"{self.kind} {getattr(self, self.kind)}"
        return f"{text} in {self.zone}" if self.cron else text


class RunTrigger(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A submission that routers make each time that its `source` fires."""

    app: str
    name: str
    source: Source
    # A JSON Schema that the fact's value, or the message's data, must fit.
    when: dict[str, Any] | None = None
    goal: str | None = None
    plan: Any = None
    input: dict[str, Any] = {}
    principal: dict[str, Any] = {}
    limits: dict[str, int | float] = {}
    world: WorldKeys | None = None
    catch_up: CatchUp = "latest"
    overlap: Overlap = "skip"
    # Facts or messages that start this many runs within an hour pause it.
    max_per_hour: int = MAX_PER_HOUR
    # A digest of the name of the file that declares it. Only a process with that file withdraws it.
    owner: str = ""

    @property
    def key(self) -> str:
        return f"{self.app}:{self.name}"


class Firing(Struct, frozen=True, kw_only=True, omit_defaults=True):
    run_id: str
    # The run's `input.trigger`.
    cause: dict[str, Any]
    # In the trigger's source. A firing by hand has none.
    position: int | None = None
    # How many triggered runs led to this one.
    depth: int = 0
    # The run that wrote the fact.
    writer: str | None = None


class Fired(Struct, frozen=True):
    at: float
    run_id: str


class Skipped(Struct, frozen=True):
    at: float
    reason: str
    # Of the fact that did not fire it, so that an erasure can find the skip.
    key: str | None = None


class TriggerState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How far a run trigger has got. It outlives a change of the declaration."""

    # Random, so that no run shares its idempotency keys with one of the same id in another store.
    nonce: str
    # None until it has first been set up.
    source: Source | None = None
    # The stream that holds its messages, with the time of its creation. Empty for planbus's own.
    stream: str = ""
    # All up to this is handled: a time in whole seconds, a revision, or a sequence of the stream.
    position: int = 0
    # Firings that are decided, and that may not be in the inbox yet.
    pending: list[Firing] = []
    last: Fired | None = None
    # The run of its last scheduled time. `last` may be one that was fired by hand.
    scheduled: str | None = None
    # When the hour began in which facts or messages have started this many runs.
    hour_began: float = 0.0
    fired_in_hour: int = 0
    # The latest few, oldest first.
    skips: list[Skipped] = []
    paused_by: str | None = None
    # Since when no app has declared it.
    retired_at: float | None = None
    # A source that cannot be set up, and why.
    refused: Source | None = None
    problem: str | None = None
    # The time of the backup that it came from. What fires up to `restored_through` may have run since.
    restored_from: float | None = None
    restored_through: int | None = None
