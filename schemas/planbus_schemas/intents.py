"""What a planner is told, and what it may reply."""

from typing import Any, Literal

from msgspec import Struct

from planbus_schemas.codes import Reason, StepStatus
from planbus_schemas.facts import Change, Fact
from planbus_schemas.outcomes import Failure, SideEffect
from planbus_schemas.plans import Plan, Schema, Step
from planbus_schemas.tools import ToolSpec


class _Tagged(Struct, tag_field="intent"):
    pass


class Answer(_Tagged, tag="answer"):
    """End the run with this value. It is rejected unless every step in `based_on` succeeded."""

    value: Any
    based_on: list[str] = []


class Ask(_Tagged, tag="ask"):
    """Ask the person behind the run. The reply arrives in `State.answers`."""

    text: str
    schema: Schema | None = None


class Continue(_Tagged, tag="continue", omit_defaults=True):
    """Go on with the plan as it is. The end user is told `reply` meanwhile."""

    reply: str | None = None


class GiveUp(_Tagged, tag="give_up", omit_defaults=True):
    """Fail the run, and say why. The end user is told `reply`, or without one the reason."""

    reason: str
    reply: str | None = None


class Propose(_Tagged, tag="plan"):
    """A plan on the wire. It stays untyped so that the router can name every fault in it."""

    plan: Any


class Unusable(_Tagged, tag="unusable"):
    """A model's reply that is no intent, such as a plan cut short. It is rejected as a bad plan is."""

    text: str
    problems: list[str]


Intent = Plan | Answer | Ask | Continue | GiveUp
WireIntent = Propose | Answer | Ask | Continue | GiveUp | Unusable


class Message(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    role: Literal["user", "assistant"]
    content: str
    # What came with a message of this run's thread, besides its text.
    input: dict[str, Any] | None = None


class PastCall(Struct, frozen=True, omit_defaults=True):
    """A call of an earlier run of the thread, shortened, with its secrets masked."""

    tool: str
    args: dict[str, Any]
    # The start of its result, as JSON. None if it failed or was undone.
    result: str | None = None
    # The place in `State.messages` of the reply that it led to.
    message: int = 0


class Trigger(Struct, frozen=True, omit_defaults=True):
    """One thing that the planner is consulted about."""

    reason: Reason
    step: str | None = None
    message: str = ""
    # For a broken assumption: the fact as the step had last seen it, and as it is.
    change: Change | None = None


class Version(Struct, frozen=True):
    """A version of a run's plan: the steps that it added or redefined, and how many messages came first."""

    steps: tuple[str, ...]
    messages: int


class Checkpoint(Struct, frozen=True, omit_defaults=True):
    """What a planner with a memory of its own has added to it. The router stores it, and never reads it."""

    changes: list[Any] = []
    # By step id, what that step's calls are to carry as their `context`.
    contexts: dict[str, Any] = {}


class State(Struct, kw_only=True):
    """All that a planner knows. Steps go by id, and the items of a `for_each` as `id[i]`."""

    goal: str = ""
    input: dict[str, Any] = {}
    # Who the run is for. It is never put into a model's prompt.
    principal: dict[str, Any] = {}
    # Patterns of the shared keys that the run's `world` lets it read, or None if it has no `world`.
    shared_keys: list[str] | None = None
    messages: list[Message] = []
    # The id of the run's thread, and how many of `messages` came before the one that is the goal.
    thread: str | None = None
    messages_before: int = 0
    past_calls: list[PastCall] = []
    tools: dict[str, ToolSpec] = {}
    # The other apps that a step may give a goal to, each with what its planner says of itself.
    apps: dict[str, str] = {}
    # For those of them that declare an `input`, its JSON Schema.
    app_inputs: dict[str, dict[str, Any]] = {}
    # The app's `uses`: patterns of the other apps' tools, and of the apps, that a model may be offered.
    uses: list[str] = []
    plan: Plan | None = None
    # The steps of earlier versions that `plan` leaves out, and that are running, succeeded or failed.
    earlier: list[Step] = []
    revisions: int = 0
    versions: list[Version] = []
    # A person will see the plan before it runs, so it should be whole.
    ahead: bool = False
    results: dict[str, Any] = {}
    failures: dict[str, Failure] = {}
    unexpected: dict[str, Any] = {}
    statuses: dict[str, StepStatus] = {}
    # By step, the arguments that an approver changed. The call was made with these, whatever `plan` says.
    corrections: dict[str, dict[str, Any]] = {}
    # The side effects of the runs that this one follows.
    effects: list[SideEffect] = []
    facts: dict[str, Fact] = {}
    answers: list[Any] = []
    reason: Reason = Reason.START
    triggers: list[Trigger] = []
    # The intent that the router last rejected, as plain data in its wire form, unless it was very large.
    rejected: dict[str, Any] | None = None
