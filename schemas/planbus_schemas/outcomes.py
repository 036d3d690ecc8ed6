"""Failures, costs, questions, and the reports of a run that clients read."""

from typing import Any, Literal

from msgspec import Struct

from planbus_schemas.budgets import Account
from planbus_schemas.codes import Code, Effect, Layer, QuestionKind, RunStatus, StepStatus
from planbus_schemas.plans import Schema


class Failure(Struct, frozen=True, omit_defaults=True):
    code: Code
    message: str
    # Where to look, if that is not the code's own layer: a child run fails in any of them.
    layer: Layer | None = None


class RunError(Struct, frozen=True):
    code: Code
    layer: Layer
    message: str
    step: str | None = None


class Cost(Struct, frozen=True):
    usd: float = 0.0
    tokens: int = 0


class Work(Struct, frozen=True, omit_defaults=True):
    """Which process worked on a request, from when by its own clock, and for how long."""

    agent: str
    began: float
    seconds: float
    # It has exported a span for this work, so the router need not.
    traced: bool = False


class Reviewed(Struct, kw_only=True, omit_defaults=True):
    """One call that an approval is asked for.

    `digest` binds the approval to the resolved arguments. It is None where they are not known
    yet: such a call is shown, but the approval does not cover it.

    `args` include the tool's defaults. `unstated` names the arguments whose defaults are not in them.
    """

    step: str
    tool: str
    args: dict[str, Any]
    effect: Effect
    idempotent: bool
    digest: str | None
    unstated: tuple[str, ...] = ()
    # A digest of the defaults that the call relies on. With None, the approval holds whatever they are.
    defaults: str | None = None


class Relayed(Struct, frozen=True):
    """The child run, and its question, that a parent's question stands for."""

    run_id: str
    question: str
    app: str


class Question(Struct, kw_only=True):
    """Something that a run needs from a person or a program."""

    id: str
    run_id: str
    kind: QuestionKind
    text: str
    step: str | None = None
    tool: str | None = None
    args: dict[str, Any] | None = None
    schema: Schema | None = None
    effect: Effect | None = None
    calls: list[Reviewed] = []
    expires_at: float | None = None
    child: Relayed | None = None
    # As the policy had it then: patterns of the names that may approve, and the one name that may not.
    approvers: list[str] | None = None
    requester: str | None = None


How = Literal["approved", "denied", "answered", "expired", "void"]


class Closing(Struct, kw_only=True, omit_defaults=True):
    """How a child run's question was closed."""

    question: str
    how: How
    by: str | None = None
    value: Any = None
    reason: str = ""
    args: dict[str, Any] | None = None


class Standing(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A child run as its parent knows it. Amounts are totals, so only the highest `number` counts."""

    number: int = 0
    status: RunStatus = RunStatus.PLANNING
    stopping: bool = False
    cost: Cost = Cost()
    steps: int = 0
    calls: int = 0
    # The side effects that it leaves behind. Known only once it has ended.
    effects: Literal["none", "some", "unknown"] = "unknown"
    # The first few of its calls with side effects, for a person to read.
    named: tuple[str, ...] = ()
    # Those of its latest side effects that are not idempotent, so that no later step repeats one.
    fingerprints: tuple[str, ...] = ()
    account: Account = Account()


class SideEffect(Struct, frozen=True, kw_only=True):
    """A call of `run_id` that changed something, or may have. `digest` is of its pool and arguments."""

    run_id: str
    step: str
    pool: str
    # The start of the arguments, as JSON.
    args: str
    digest: str
    fate: Literal["took_effect", "unknown", "undone"]
    # For a child run: the first few of its own calls with side effects.
    within: tuple[str, ...] = ()
    # In a run that follows `run_id`: only a step with `again` may make this call.
    needs_again: bool = False
    # If it is not idempotent and its effect may stand: an equal call shares one of these.
    fingerprints: tuple[str, ...] = ()


class ForkPreview(Struct, kw_only=True):
    """The steps and items that a fork would reuse, the steps that it would run, and what they repeat."""

    source: str
    plan_version: int
    reused: list[str]
    to_run: list[str]
    repeats: list[SideEffect]


class Outcome(Struct, kw_only=True):
    """How a run ended."""

    run_id: str
    trace_id: str
    status: RunStatus
    answer: Any = None
    error: RunError | None = None
    # The words for the end user, also after a failure. Never an error's text or an approver's note.
    reply: str | None = None


class WaitReport(Struct, kw_only=True):
    """What a `wait` step waits for: a key, what its fact must fit, and the time at which it gives up."""

    fact: str
    until: Schema | None = None
    deadline: float | None = None


class StepReport(Struct, kw_only=True):
    status: StepStatus
    attempts: int
    tool: str
    why: str = ""
    error: Failure | None = None
    # The id of its latest child run.
    child: str | None = None
    # Its result comes from the run that this one was forked from.
    reused: bool = False
    waits_for: WaitReport | None = None
    # Why it was skipped.
    skipped: str | None = None


class Report(Outcome, kw_only=True):
    """A run as it stands. Items appear in `steps` as `id[i]`, and undos as `undo:id`."""

    app: str = "default"
    goal: str | None = None
    plan_version: int = 0
    stopping: bool = False
    cost: Cost = Cost()
    steps: dict[str, StepReport] = {}
    questions: list[Question] = []
    parent: str | None = None
    forked_from: str | None = None
    thread: str | None = None
    principal: dict[str, Any] = {}
    retry_of: str | None = None
    retried_as: str | None = None


#: A summary has only this many characters of its run's goal.
LISTED_GOAL_LENGTH = 200


class Summary(Struct, kw_only=True):
    """One line of the list of runs. Its status comes from the run log when the list is read."""

    run_id: str
    trace_id: str
    app: str
    goal: str | None
    # None until a router has seen the submission.
    started_at: float | None
    status: RunStatus = RunStatus.PLANNING
    parent: str | None = None
    principal: dict[str, Any] = {}
    error: Code | None = None
    retry_of: str | None = None
    retried_as: str | None = None


class BulkItem(Struct, kw_only=True):
    """A run, or one of its questions, in a `BulkResult`. `note` says why not, or what is left to do."""

    run_id: str
    question: str | None = None
    retried_as: str | None = None
    note: str = ""


class BulkResult(Struct, kw_only=True):
    """What an action on many runs did. In a dry run, `done` is what it would do."""

    dry_run: bool = False
    done: list[BulkItem] = []
    # The action does not apply to these, or was taken before.
    skipped: list[BulkItem] = []
    failed: list[BulkItem] = []
