"""The envelope, and all that agents say to each other in one."""

from typing import Any, Literal

from msgspec import Struct, field

from planbus_schemas.budgets import Allowance
from planbus_schemas.codes import Effect
from planbus_schemas.facts import Dispute
from planbus_schemas.intents import Checkpoint, Message, State, WireIntent
from planbus_schemas.outcomes import Closing, Cost, Failure, Outcome, Question, SideEffect, Standing, Work
from planbus_schemas.plans import Schema
from planbus_schemas.tools import PrivateApp

VERSION = 1
MAX_POST_LENGTH = 32_000
MAX_STREAMED_LENGTH = 1_000_000


class _Payload(Struct, tag_field="kind", kw_only=True, omit_defaults=True):
    pass


# From clients to the router.


class Parent(Struct, frozen=True, kw_only=True):
    """The step that a child run works for. Only a router may set it."""

    run_id: str
    step: str
    # 1 for a child of a run that a client submitted.
    depth: int
    # The app of that first run, which its grant is about.
    home: str
    allowance: Allowance | None = None


class Fork(Struct, frozen=True, omit_defaults=True):
    """The source of a fork: at its end, or as it was when it accepted a `version` of its plan.

    The step or item `before`, and all that depends on it, runs again.
    """

    run_id: str
    before: str | None = None
    version: int | None = None


class ThreadLink(Struct, frozen=True, kw_only=True):
    """A run's place in its thread. Only a router may set it."""

    id: str
    # A digest of the thread's app and principal.
    owner: str
    # The position of the last entry of the transcript before this run.
    offset: int
    # Of the message that is the run's goal.
    message_id: str


class WorldKeys(Struct, frozen=True, omit_defaults=True):
    """Patterns of the shared keys that a run may use. What it may write it may also read."""

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()


class Submit(_Payload, tag="submit", kw_only=True):
    app: str = "default"
    goal: str | None = None
    plan: Any = None
    input: dict[str, Any] = {}
    messages: list[Message] = []
    # What the runs that it follows did.
    effects: list[SideEffect] = []
    principal: dict[str, Any] = {}
    limits: dict[str, int | float] = {}
    tools: list[str] | None = None
    # Refused where the namespace or the app has a policy that differs.
    policy: dict[str, Any] | None = None
    # The executors of the run's app hold it to this grant as well as to their own.
    grant: dict[str, Any] | None = None
    private: PrivateApp | None = None
    # Only in stored runs, where it marks one that `run --app` submitted to the shared queues.
    origin: dict[str, Any] | None = None
    dispute: Dispute | None = None
    # Run no tool: the run's answer is its first valid plan.
    plan_only: bool = False
    # Run the plan as if the app had no planner.
    as_given: bool = False
    parent: Parent | None = None
    fork: Fork | None = None
    # The time of the backup that it, or its parent, was restored from. It may have run since.
    restored_from: float | None = None
    thread: ThreadLink | None = None
    # The run that wrote the fact on which a trigger started this one. Its secrets are masked here too.
    caused_by: str | None = None
    # With None, it may use every shared key.
    world: WorldKeys | None = None
    # The run that this one tries again.
    retry_of: str | None = None


class Post(_Payload, tag="message", kw_only=True):
    """A user's message to a thread. The fields after `text` are those of the run that it may start."""

    text: str
    input: dict[str, Any] = {}
    app: str = "default"
    principal: dict[str, Any] = {}
    limits: dict[str, int | float] = {}
    tools: list[str] | None = None
    traceparent: str | None = None
    policy: dict[str, Any] | None = None
    grant: dict[str, Any] | None = None
    private: PrivateApp | None = None
    restored_from: float | None = None
    world: WorldKeys | None = None


class Verdict(_Payload, tag="verdict", kw_only=True):
    question: str
    approved: bool
    by: str
    reason: str = ""
    # With an approval of one call: these replace its arguments of the same names.
    args: dict[str, Any] | None = None


class Reply(_Payload, tag="reply", kw_only=True):
    question: str
    value: Any
    by: str


class Cancel(_Payload, tag="cancel", kw_only=True):
    by: str
    reason: str = ""
    # Whether calls under way are told to stop. A parent that has failed lets them finish.
    interrupt: bool = True


class Delete(_Payload, tag="delete", kw_only=True):
    by: str


class Host(_Payload, tag="host", kw_only=True):
    """A command hosts the run's app from now on. `policy` is for a run that brought none."""

    private: PrivateApp
    policy: dict[str, Any] | None = None


# Between the router and executors.


class Call(_Payload, tag="call", kw_only=True):
    """One attempt. It carries the effect and idempotence that it was reviewed under."""

    id: str
    step: str
    tool: str
    args: dict[str, Any]
    attempt: int
    idempotency_key: str
    effect: Effect
    idempotent: bool
    sent_at: float
    not_after: float
    principal: dict[str, Any] = {}
    answers: list[Any] = []
    rate: float | None = None
    value_bytes: int = 64 << 20
    nesting: int = 64
    # Do not call the tool: run its check of whether an earlier attempt took effect.
    settle: bool = False
    # The step is given up: stop what earlier attempts left going. Nothing waits for the result.
    cancel: bool = False
    # Attempts up to this one were declared to have had no effect, so a `once` that they began is free.
    cleared: int = 0
    # By rule, schemas that the arguments must not fit once the tool has read them.
    unmatched: dict[str, Any] = {}
    # Secrets in `args` that the tool's schema may not mark. Keep them out of messages and logs.
    secrets: list[str] = []
    grant: dict[str, Any] | None = None
    # From the planner's checkpoint. No plan can set it.
    context: Any = None
    # The only shared keys that the call may use, whatever its grants allow.
    world: WorldKeys | None = None


class Returned(_Payload, tag="returned", kw_only=True):
    call: str
    value: Any = None
    cost: Cost | None = None
    replan: str | None = None
    work: Work | None = None


class Failed(_Payload, tag="failed", kw_only=True):
    """`took_effect` is what the executor knows: `running` means that the call may yet take effect."""

    call: str
    failure: Failure
    took_effect: Literal["no", "yes", "maybe", "running"] = "maybe"
    retry_after: float | None = None
    cost: Cost | None = None
    work: Work | None = None


class Clarify(_Payload, tag="clarify", kw_only=True):
    call: str
    text: str
    schema: Schema | None = None
    cost: Cost | None = None
    work: Work | None = None


class Progress(_Payload, tag="progress", kw_only=True):
    """A running call's report of its progress. It is a notification, and never stored."""

    step: str
    message: str = ""
    done: float | None = None
    total: float | None = None


class Streamed(_Payload, tag="streamed", kw_only=True):
    """A piece of the text of a call or a consultation. `offset` counts code points."""

    request: str
    # When its writer started. Text with a later time replaces all the earlier text of the request.
    began: float
    offset: int = 0
    text: str = ""


class Interrupt(_Payload, tag="interrupt", kw_only=True):
    """These calls are no longer wanted. Only a notification: the claims decide what starts."""

    calls: list[str]
    # Whether those that have started are to stop, too.
    running: bool = False


# Between the router and planners.


class Consult(_Payload, tag="consult", kw_only=True):
    """Asks a planner for an intent, or an app's checks for their objections, on the stored run.

    On `app:@fill` it asks for a call's arguments, and the intent is an answer that holds them by name. Or
    it asks for the reply to a step's `prompt`, and the answer is that reply.
    """

    id: str
    # Only for a planner that does not read the log: the state, the plan to check, and policy's model.
    state: State | None = None
    plan: Any = None
    model: str | None = None
    # For a prompt: the most that may start in a second, over all processes.
    rate: float | None = None


class Decided(_Payload, tag="decided", kw_only=True):
    request: str
    intent: WireIntent
    checkpoint: Checkpoint | None = None
    cost: Cost | None = None
    # The model that the cost is listed under.
    model: str | None = None
    work: Work | None = None


class Checked(_Payload, tag="checked", kw_only=True):
    request: str
    objections: list[str] = []
    work: Work | None = None


class Stumbled(_Payload, tag="stumbled", kw_only=True):
    """A planner or a check raised, timed out, or returned something unusable."""

    request: str
    message: str
    # Asking again cannot help, as with a key that the model's provider refuses.
    final: bool = False
    retry_after: float | None = None
    cost: Cost | None = None
    model: str | None = None
    work: Work | None = None


# From a router to whichever router holds the run.


class Tick(_Payload, tag="tick", kw_only=True):
    at: float


class Look(_Payload, tag="look", kw_only=True):
    """Read these keys of the world. It carries no values, which would be stale by the time it is read."""

    keys: list[str]


class Withdrawal(_Payload, tag="withdrawal", kw_only=True):
    """Who won the claims: `withdrawn` calls will never start, `started` ones already had."""

    withdrawn: list[str] = []
    started: list[str] = []


class ChildReport(_Payload, tag="child_report", kw_only=True):
    """From a child run to its parent. With no `standing`, the child's log is gone."""

    child: str
    standing: Standing | None = None
    # The oldest of its open questions, and those that have just been closed.
    questions: list[Question] = []
    closed: list[Closing] = []
    outcome: Outcome | None = None


class ChildAllowance(_Payload, tag="child_allowance", kw_only=True):
    """From a parent to a child run."""

    allowance: Allowance


# From the router to clients.


class Asked(_Payload, tag="asked", kw_only=True):
    question: Question


class Ended(_Payload, tag="ended", kw_only=True):
    outcome: Outcome


# For named agents and topics. A request is answered by `Returned`, `Failed` or `Clarify`.


class Request(_Payload, tag="request", kw_only=True):
    """For the agent that the envelope is to. After a clarification it is sent again, with the answers."""

    id: str
    body: Any = None
    answers: list[Any] = []
    not_after: float | None = None


class Notice(_Payload, tag="notice", kw_only=True):
    """For whoever subscribes to the topic."""

    topic: str
    body: Any = None


CallResult = Returned | Failed | Clarify
ConsultResult = Decided | Checked | Stumbled
Internal = Tick | Look | Withdrawal | ChildReport | ChildAllowance
Inbound = Submit | Verdict | Reply | Cancel | Delete | Host | CallResult | ConsultResult | Internal
Payload = Inbound | Post | Call | Consult | Progress | Streamed | Interrupt | Asked | Ended | Request | Notice

MessageType = Literal["request", "result", "clarification"]

MESSAGE_TYPES: dict[type, MessageType] = {
    **dict.fromkeys((Submit, Cancel, Delete, Host, Call, Consult, Interrupt, Tick, Look), "request"),
    **dict.fromkeys((Post, Request), "request"),
    **dict.fromkeys((Verdict, Reply, Returned, Failed, Progress, Streamed, Withdrawal, Ended), "result"),
    **dict.fromkeys((Decided, Checked, Stumbled, Notice, ChildReport, ChildAllowance), "result"),
    **dict.fromkeys((Clarify, Asked), "clarification"),
}


class Envelope(Struct, kw_only=True, omit_defaults=True):
    v: int
    id: str
    sender: str = field(name="from")
    to: str
    type: MessageType
    payload: Payload
    trace_id: str
    run_id: str | None = None
    in_reply_to: str | None = None
    reply_to: str | None = None

    def reply(self, payload: Payload, kind: str) -> "Envelope":
        """Replies of one `kind` to one request share an id, so the inbox stores only the first."""
        return wrap(
            payload,
            id=f"{self.id}-{kind}",
            sender=self.to,
            to=self.sender,
            trace_id=self.trace_id,
            run_id=self.run_id,
            in_reply_to=self.id,
        )

    def notification(self, payload: Payload, kind: str) -> "Envelope":
        """About the work on this request, for the processes that follow its run."""
        name, trace = f"{self.id}-{kind}", self.trace_id
        return wrap(payload, id=name, sender=self.to, to="broadcast", trace_id=trace, run_id=self.run_id)


def wrap(
    payload: Payload,
    *,
    id: str,
    sender: str,
    to: str,
    trace_id: str,
    run_id: str | None,
    in_reply_to: str | None = None,
    reply_to: str | None = None,
) -> Envelope:
    return Envelope(
        v=VERSION,
        id=id,
        sender=sender,
        to=to,
        type=MESSAGE_TYPES[type(payload)],
        payload=payload,
        trace_id=trace_id,
        run_id=run_id,
        in_reply_to=in_reply_to,
        reply_to=reply_to,
    )
