"""The run log: records of events, from which a run's whole state follows.

`step` is a step's id, `id[i]` for an item, or `undo:id` for an undo. `rule` names what made a
decision: a rule of the policy (`rules[2]`), a default, a field of the plan, or a limit.
"""

from typing import Any, Literal

from msgspec import Struct

from planbus_schemas.budgets import Allowance, Quota
from planbus_schemas.codes import Effect, RunStatus
from planbus_schemas.facts import Fact, Relied
from planbus_schemas.intents import Checkpoint, Message, Trigger
from planbus_schemas.messages import CallResult, Reply, Submit, Verdict
from planbus_schemas.outcomes import (
    Cost,
    Failure,
    How,
    Question,
    Reviewed,
    RunError,
    SideEffect,
    Standing,
    Work,
)
from planbus_schemas.plans import Limits, Problem, Step
from planbus_schemas.tools import PrivateApp

FORMAT = 1

Why = Literal[
    "reconsidering", "revised", "stopping", "unserved", "overdue", "unknown_outcome", "assumption", "declined"
]


class _Event(Struct, tag_field="event", kw_only=True, omit_defaults=True):
    pass


# The run.


class RunStarted(_Event, tag="run_started", kw_only=True):
    """`submission` is stored without its plan, which `plan_proposed` or `plan_accepted` holds."""

    nonce: str
    submission: Submit
    traceparent: str | None = None
    # The policy's limits at the start, for information only: each turn asks the policy again.
    limits: Limits | None = None


class RunStopping(_Event, tag="run_stopping", kw_only=True):
    error: RunError
    rule: str
    # Whether calls under way are told to stop, and not waited for.
    interrupt: bool = False
    # What a planner that gave up has to say to the end user.
    reply: str | None = None


class RunEnded(_Event, tag="run_ended", kw_only=True):
    status: RunStatus
    answer: Any = None
    error: RunError | None = None
    # The answer is the plan of a run that was only to plan.
    planned: bool = False


class RunDeleted(_Event, tag="run_deleted", kw_only=True):
    """The tombstone: all that stays of the log, so that a late writer cannot start the run again."""

    by: str
    # No call of the run may start later than this, and their claims are kept until then.
    not_after: float = 0.0


class RunRestored(_Event, tag="run_restored", kw_only=True):
    """The log up to here comes from a backup. What the run did after that is not known."""

    taken_at: float


class RunHosted(_Event, tag="run_hosted", kw_only=True):
    """These replace the submission's. With `moved`, the open requests are queued again for the command."""

    private: PrivateApp
    policy: dict[str, Any] | None = None
    moved: bool = False


class TimerSet(_Event, tag="timer_set", kw_only=True):
    at: float | None


class Spent(_Event, tag="spent", kw_only=True):
    """What a call or `request` cost beyond what was known. A cost of nothing shows that its pool is free."""

    cost: Cost
    step: str | None = None
    request: str | None = None
    model: str | None = None


class AwaitingBudget(_Event, tag="awaiting_budget", kw_only=True):
    """The next request to this pool waits, since calls under way may use up the budget of this `rule`."""

    pool: str
    rule: str
    step: str | None = None


class Worked(_Event, tag="worked", kw_only=True):
    """What the reply to a call or a consultation said of its own timing. It precedes what follows from it."""

    request: str
    work: Work


# Planning.


class Reconsidering(_Event, tag="reconsidering", kw_only=True):
    trigger: Trigger
    rule: str


class MessageReceived(_Event, tag="message_received", kw_only=True):
    """A message of the run's thread. With `question`, the closing of that question follows."""

    id: str
    text: str
    question: str | None = None
    input: dict[str, Any] = {}


class Consulted(_Event, tag="consulted", kw_only=True):
    request: str
    pool: str
    # What policy picks for the run's principal: the model to plan with, and patterns of the tools to offer.
    model: str | None = None
    allowed: list[str] | None = None
    # The run is at `limits.depth`, so no app is offered.
    deepest: bool = False
    # The run has a `usd` limit, so only a model with a known price may be asked.
    needs_price: bool = False
    # The run is only to plan, or policy has its plan reviewed.
    ahead: bool = False


class ConsultFailed(_Event, tag="consult_failed", kw_only=True):
    message: str
    retry_at: float


class IntentOutdated(_Event, tag="intent_outdated", kw_only=True):
    """Something happened that the planner had not seen when it replied, so it is asked again."""


class Checkpointed(_Event, tag="checkpointed", kw_only=True):
    """It comes before all that follows from the intent that it came with, even a rejection."""

    checkpoint: Checkpoint


class PlanProposed(_Event, tag="plan_proposed", kw_only=True):
    """A plan that waits for its tools to appear or for the app's checks."""

    plan: Any


class PlanRejected(_Event, tag="plan_rejected", kw_only=True):
    problems: list[Problem]
    intent: dict[str, Any] | None = None


class PlanAccepted(_Event, tag="plan_accepted", kw_only=True):
    """A version, as its difference from the last: `steps` are new or redefined, `dropped` are left out.

    `kept` are steps from before the last version that this one lists again, unchanged.
    """

    version: int
    steps: list[Step] = []
    dropped: list[str] = []
    kept: list[str] = []
    goal: str | None = None
    answer: Any = None


class Continued(_Event, tag="continued", kw_only=True):
    # What the planner has to say to the end user meanwhile.
    reply: str | None = None


class Concluded(_Event, tag="concluded", kw_only=True):
    """The planner gave the answer. The run ends once the calls under way have."""

    answer: Any = None


# Steps.


class StepDelayed(_Event, tag="step_delayed", kw_only=True):
    step: str
    until: float


class StepWoke(_Event, tag="step_woke", kw_only=True):
    step: str


class StepHeld(_Event, tag="step_held", kw_only=True):
    step: str
    until: Literal["outcome_settled", "plan_reviewed"]


class Looking(_Event, tag="looking", kw_only=True):
    """The step, or with none the run, waits for a read of these keys, and hears of their changes after."""

    keys: list[str]
    step: str | None = None


class FactsSeen(_Event, tag="facts_seen", kw_only=True):
    """`steps` may go on. `facts` are those that the run had not seen as they are. Null is absent."""

    steps: list[str] = []
    facts: dict[str, Fact | None] = {}


class StepSkipped(_Event, tag="step_skipped", kw_only=True):
    """`reason` names references and steps, and quotes no value."""

    step: str
    reason: str


class WaitBegan(_Event, tag="wait_began", kw_only=True):
    step: str
    key: str
    deadline: float | None = None


class WaitChecked(_Event, tag="wait_checked", kw_only=True):
    """Up to this revision of the world, no value of the key has fitted the waits that are left on it.

    With `more`, later versions are known to exist, and are read next. At `again_at` the run's own fact
    expires, which no write announces, and which may uncover a shared one.
    """

    key: str
    revision: int
    more: bool = False
    again_at: float | None = None


class WaitDue(_Event, tag="wait_due", kw_only=True):
    """The key is read again. If the time is up, that is because a write's notification may be late."""

    step: str


class Unwatched(_Event, tag="unwatched", kw_only=True):
    """No step waits for these keys any longer."""

    keys: list[str]


class StepExpanded(_Event, tag="step_expanded", kw_only=True):
    """`reused` maps items to those of the step's earlier definition whose work they keep."""

    step: str
    items: int
    reused: dict[int, int] = {}


class Filling(_Event, tag="filling", kw_only=True):
    """A model is asked for the arguments that the step leaves to `fill`, or with `prompt` for its result."""

    step: str
    request: str
    pool: str
    model: str | None = None
    needs_price: bool = False
    prompt: bool = False
    rate: float | None = None
    concurrency: int | None = None
    quotas: tuple[Quota, ...] = ()


class Filled(_Event, tag="filled", kw_only=True):
    """`args` are values, and never read as references. A prompt has none: `step_succeeded` follows."""

    step: str
    request: str
    args: dict[str, Any]


class FillFailed(_Event, tag="fill_failed", kw_only=True):
    """With no `retry_at`, the step fails or retries next, or it had ceased to wait for this reply."""

    step: str
    request: str
    message: str
    retry_at: float | None = None
    # No reply has come. If one does, its cost still counts.
    silent: bool = False


class Dispatched(_Event, tag="dispatched", kw_only=True):
    """With `child`, the call is that run, on the pool `app:@run`, and `limits` are the most it could use."""

    step: str
    call: str
    pool: str
    effect: Effect
    idempotent: bool
    timeout: float
    not_after: float
    rule: str
    rate: float | None = None
    concurrency: int | None = None
    quotas: tuple[Quota, ...] = ()
    settle: bool = False
    cancels: bool = False
    relied_on: list[Relied] = []
    unmatched: dict[str, Any] = {}
    # The secret results of other steps that are in the call's arguments.
    secrets: list[str] = []
    child: str | None = None
    limits: dict[str, int | float] = {}
    # Of a side effect that is not idempotent: an equal call shares one of these.
    fingerprints: tuple[str, ...] = ()
    allowance: Allowance | None = None
    # Of a direct call: the one process that may start it. It is never queued.
    executor: str | None = None


class Probing(_Event, tag="probing", kw_only=True):
    """The executors of these direct calls are asked whether they still have them."""

    calls: list[str]


class Withdrawing(_Event, tag="withdrawing", kw_only=True):
    calls: list[str]
    why: Why


class Withdrawn(_Event, tag="withdrawn", kw_only=True):
    call: str


class FoundStarted(_Event, tag="found_started", kw_only=True):
    call: str


class StepSucceeded(_Event, tag="step_succeeded", kw_only=True):
    """With `held`, what depends on the step waits until the planner has seen it."""

    step: str
    value: Any = None
    held: bool = False


class Retrying(_Event, tag="retrying", kw_only=True):
    step: str
    failure: Failure
    at: float
    rule: str
    # What is known of the attempt that failed, if it is an idempotent write.
    took_effect: Literal["no", "maybe", "running"] = "no"


class FellBack(_Event, tag="fell_back", kw_only=True):
    step: str
    failure: Failure
    tool: str
    rule: str


class StepFailed(_Event, tag="step_failed", kw_only=True):
    """`took_effect` marks a call that ran to its end, with `value` as its unwanted result."""

    step: str
    failure: Failure
    rule: str
    tolerated: bool = False
    took_effect: bool = False
    value: Any = None
    fingerprint: str | None = None


class OutcomeUnknown(_Event, tag="outcome_unknown", kw_only=True):
    step: str
    failure: Failure
    still_running: bool = False
    # The doubt is about earlier attempts only, so the last one's result is not awaited.
    earlier: bool = False


class SettleFailed(_Event, tag="settle_failed", kw_only=True):
    """The tool's own check could not tell whether the call took effect. With `again`, it is asked anew."""

    step: str
    message: str
    again: bool = False


class LateResult(_Event, tag="late_result", kw_only=True):
    """The true result of a call whose outcome had been unknown."""

    step: str
    result: CallResult


class StepDropped(_Event, tag="step_dropped", kw_only=True):
    """Unwanted after a message: it gets no more calls, and its child run is cancelled."""

    step: str


class StepCancelled(_Event, tag="step_cancelled", kw_only=True):
    step: str


class UndoBegan(_Event, tag="undo_began", kw_only=True):
    """Begins to undo the latest effect that is not yet undone."""

    step: str


# Questions.


class QuestionAsked(_Event, tag="question_asked", kw_only=True):
    question: Question
    rule: str


class QuestionClosed(_Event, tag="question_closed", kw_only=True):
    """A `void` with `by` is an approval that did not count, for this `reason`. The question is asked anew."""

    question: str
    how: How
    by: str | None = None
    value: Any = None
    reason: str = ""
    # When an approval lapses, if it is still unused.
    until: float | None = None
    # The arguments that the approver changed, and the call that is approved in place of the question's. It
    # is stored without its arguments. With none, the corrected call is for others to approve.
    args: dict[str, Any] | None = None
    corrected: Reviewed | None = None


# Child runs.


class ChildHeard(_Event, tag="child_heard", kw_only=True):
    """The parent has received a child run's report. Its new spending follows as `spent`."""

    child: str
    standing: Standing


class ChildrenSought(_Event, tag="children_sought", kw_only=True):
    """The parent polls the logs of these child runs, so that a lost one is not awaited for ever."""

    children: list[str]


class WordPassed(_Event, tag="word_passed", kw_only=True):
    """A response to a child run's question is forwarded to that run, which alone can close it."""

    word: Verdict | Reply


class ParentTold(_Event, tag="parent_told", kw_only=True):
    standing: Standing


class AllowanceGiven(_Event, tag="allowance_given", kw_only=True):
    child: str
    allowance: Allowance


class AllowanceReceived(_Event, tag="allowance_received", kw_only=True):
    allowance: Allowance


# Forks.


class Forked(_Event, tag="forked", kw_only=True):
    """What a fork keeps of its source besides results. `unseen` is what the planner had yet to see."""

    effects: list[SideEffect] = []
    conversation: list[Message] = []
    answers: list[Any] = []
    unseen: list[Trigger] = []
    checkpoints: list[Checkpoint] = []
    # The first of its sources, which was no fork.
    family: str = ""
    # Its source or another fork was still at work, and may do what `effects` does not list.
    source_live: bool = False


class Kept(Struct, kw_only=True, omit_defaults=True):
    """The result of one call, the failure of an optional one, or why it was skipped."""

    value: Any = None
    failure: Failure | None = None
    # 0 for the step's own tool, n for its nth fallback.
    route: int = 0
    skipped: str | None = None
    # The arguments that an approver changed.
    correction: dict[str, Any] | None = None


class StepReused(_Event, tag="step_reused", kw_only=True):
    """A step's `result` in the source, or its `items`. Unless they are `whole`, the other items run."""

    step: str
    definition: Step
    result: Kept | None = None
    items: dict[int, Kept] = {}
    whole: bool = True


Event = (
    RunStarted
    | RunStopping
    | RunEnded
    | RunDeleted
    | RunRestored
    | RunHosted
    | TimerSet
    | Spent
    | AwaitingBudget
    | Worked
    | Reconsidering
    | MessageReceived
    | Consulted
    | ConsultFailed
    | IntentOutdated
    | Checkpointed
    | PlanProposed
    | PlanRejected
    | PlanAccepted
    | Continued
    | Concluded
    | StepDelayed
    | StepWoke
    | StepHeld
    | Looking
    | FactsSeen
    | StepSkipped
    | WaitBegan
    | WaitChecked
    | WaitDue
    | Unwatched
    | StepExpanded
    | Dispatched
    | Probing
    | Withdrawing
    | Withdrawn
    | FoundStarted
    | StepSucceeded
    | Retrying
    | FellBack
    | StepFailed
    | OutcomeUnknown
    | SettleFailed
    | LateResult
    | StepDropped
    | StepCancelled
    | UndoBegan
    | QuestionAsked
    | QuestionClosed
    | Filling
    | Filled
    | FillFailed
    | ChildHeard
    | ChildrenSought
    | WordPassed
    | ParentTold
    | AllowanceGiven
    | AllowanceReceived
    | Forked
    | StepReused
)


class Record(Struct, kw_only=True):
    """One append. `commit` lets its writer recognise it after a lost acknowledgement."""

    v: int
    commit: str
    run_id: str
    trace_id: str
    at: float
    status: RunStatus
    events: list[Event]
    # The router that wrote it, and when the server had stored the oldest of the messages that led to it.
    # No stored message leads to one that records the results of direct calls.
    router: str | None = None
    stored_at: float | None = None
