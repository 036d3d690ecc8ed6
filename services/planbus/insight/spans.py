"""A stretch of a run's time, and the layer that it belongs to."""

from enum import StrEnum

from msgspec import Struct

from planbus_schemas.outcomes import Cost


class Party(StrEnum):
    """The three layers, and whoever they wait for: a person, or the writer of a fact."""

    PLANNER = "planner"
    ROUTER = "router"
    EXECUTOR = "executor"
    PERSON = "person"


class Kind(StrEnum):
    # Containers of other spans.
    RUN = "run"
    STEP = "step"
    ITEM = "item"
    UNDO = "undo"
    # Activities. A step has at most one at a time.
    CONSULT = "consult"
    CHECK = "check"
    FILL = "fill"
    PROMPT = "prompt"
    ATTEMPT = "attempt"
    SETTLE = "settle"
    CHILD = "child"
    BACKOFF = "backoff"
    DELAY = "delay"
    WAIT = "wait"
    QUESTION = "question"
    LOOK = "look"
    WITHDRAWAL = "withdrawal"
    REGISTRY = "registry"
    # The phases of an activity. A submission waits in the router's inbox too.
    QUEUE = "queue"
    THROTTLE = "throttle"
    WORK = "work"
    INBOX = "inbox"


#: Outcomes that are no fault of the span's own. Any other is an error code, `rejected` or `expired`.
FAULTLESS = frozenset(
    (
        "ok",
        "reused",
        "skipped",
        "asked",
        "outdated",
        "approved",
        "answered",
        "void",
        "withdrawn",
        "cancelled",
        "abandoned",
    )
)


class Span(Struct, kw_only=True):
    """Times are the routers', in seconds since the epoch. A span lies within its parent.

    `id` is unique in the run, and the same whenever the log is read. For a call or a consultation it is
    the id of the request, so that the process that works on one can name its span.
    """

    id: str
    parent: str | None
    kind: Kind
    name: str
    #: The layer that the time is charged to: for a back-off the one that failed, for a `delay` the planner.
    layer: Party | None
    start: float
    #: None, like `outcome`, while it is under way.
    end: float | None = None
    outcome: str | None = None
    #: The process or the person that did it.
    agent: str | None = None
    step: str | None = None
    #: A step's tool, a question's text, a fill's model, or what a planner replied.
    detail: str = ""
    #: The message of the failure that it ended in.
    error: str | None = None
    rule: str | None = None
    cost: Cost | None = None
    #: For an activity: the one that it had to wait for.
    after: str | None = None
    #: The id of a child run.
    child: str | None = None

    @property
    def failed(self) -> bool:
        return self.outcome is not None and self.outcome not in FAULTLESS

    def until(self, now: float) -> float:
        return max(now, self.start) if self.end is None else self.end
