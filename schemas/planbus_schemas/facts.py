"""The world model: facts, the beliefs behind them, and what is declared about their keys."""

from typing import Any, Literal

from msgspec import Struct

from planbus_schemas.plans import Schema

MAX_KEY_LENGTH = 4096
WRITE_REMOVED = (
    "This write was applied before, and is not applied again. The versions that it wrote have since "
    "gone with their run, been purged, or passed their key's `keep`."
)


class Belief(Struct, kw_only=True, omit_defaults=True):
    """What one author holds a key's value to be."""

    author: str
    value: Any
    at: float
    confidence: float | None = None
    evidence: Any = None
    run_id: str | None = None
    step: str | None = None
    trace_id: str | None = None


class Fact(Struct, kw_only=True):
    """One version of a key. `version` counts the key's writes, and `revision` orders those of all keys."""

    key: str
    value: Any = None
    version: int = 1
    revision: int = 0
    author: str = ""
    at: float = 0.0
    trace_id: str = ""
    run_id: str | None = None
    step: str | None = None
    evidence: Any = None
    confidence: float | None = None
    expires_at: float | None = None
    deleted: bool = False
    # The run that the key belongs to, if it is not shared.
    scope: str | None = None
    beliefs: list[Belief] = []
    # The beliefs differ. Until a rule has `settled` that, the value is the one from before.
    disputed: bool = False
    settled: bool = False
    reason: str = ""
    # The pattern whose function, planner or person is to settle it.
    awaiting: str | None = None

    def holds(self, now: float) -> bool:
        return not self.deleted and (self.expires_at is None or now < self.expires_at)


class KeyHistory(Struct, kw_only=True):
    """A key as a run sees it, up to `revision` of the world. With `more`, it has later versions."""

    revision: int
    more: bool = False
    # The fact that holds now.
    current: Fact | None = None
    # Each fact that came to hold after the revision that was asked for, with the revision at which it did.
    values: list[tuple[int, Fact]] = []
    # How many versions were read to find those.
    versions: int = 0


class Change(Struct):
    """How a key differs between two revisions. None is absent."""

    key: str
    before: Fact | None
    after: Fact | None


class Relied(Struct):
    """The version of a key that a dispatch relied on. 0 is absent."""

    key: str
    version: int = 0
    revision: int = 0
    scope: str | None = None


class Dispute(Struct, kw_only=True):
    """What a run has been started to settle."""

    key: str
    scope: str | None
    version: int
    pattern: str
    rule: Literal["function", "planner", "person"]
    schema: Schema | None = None


Rule = Literal["latest", "confidence", "majority", "trusted", "function", "planner", "person"]


class Declaration(Struct, kw_only=True, omit_defaults=True):
    """What holds for the keys that match a pattern, in which `*` stands for any text."""

    pattern: str
    schema: Schema | None = None
    ttl: float | None = None
    rule: Rule | None = None
    trusted: list[str] = []
    # Whose function or planner settles disputes.
    app: str = "default"
    # How many of a shared key's newest versions are kept.
    keep: int | None = None

    @property
    def is_empty(self) -> bool:
        return (self.schema, self.ttl, self.rule, self.keep) == (None, None, None, None)


class Prepared(Struct):
    """All that a write has to know. `repeated` is its first result, if it has been applied before."""

    current: list[Fact | None]
    declarations: list[Declaration]
    repeated: list[Fact] | None
    now: float


class Moment(Struct):
    """A revision at which no write is half visible, and the time by which expiry is judged there."""

    revision: int
    at: float


class Page(Struct):
    """Some facts. `cursor` is where to go on from, and for a scan is None at the end."""

    facts: list[Fact]
    cursor: Any = None
