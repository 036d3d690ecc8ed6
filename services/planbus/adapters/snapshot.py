"""What an agent's planner needs of a run. It is a copy, since the run moves on while the agent works."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct, convert

from planbus.adapters.base import CallOutcome
from planbus.adapters.patches import patch
from planbus.adapters.tools import unpack
from planbus.common.json_values import as_text, json_copy
from planbus.models.system_prompt import CORRECTED
from planbus.plans.secrets import Mask
from planbus.runs.conversation import said_in
from planbus.runs.state import Run
from planbus.runs.tasks import UNSTARTED, Task
from planbus_schemas.codes import Code, Reason, RunStatus, StepStatus
from planbus_schemas.intents import Message
from planbus_schemas.outcomes import SideEffect
from planbus_schemas.plans import Step

_ENDED = (StepStatus.SUCCEEDED, StepStatus.FAILED, StepStatus.CANCELLED, StepStatus.UNDONE)
# Given only a plain statement, such as "This call was not made", a small model tells the user of a success.
_NOT_MADE = CallOutcome("failed", "Error: this call was aborted, so it could not be done.")
_FAILED = CallOutcome("failed", "Error: this call failed. Tell the user that it could not be done.")
_IN_DOUBT = CallOutcome(
    "failed",
    "Error: it is not known whether this call took effect. Tell the user that it could not be confirmed.",
)
# An approver's name and note are kept from the agent, whose words go to the end user.
_DENIED = CallOutcome(
    "denied", "Error: this call was denied, and nothing was done. Tell the user that it could not be done."
)
_TOOK_EFFECT = "The call took effect, but "
_KINDS: dict[Code, Any] = {Code.INVALID_ARGUMENTS: "invalid", Code.CRASHED: "crashed"}


class Pending(Struct):
    """A call of the agent's, and the step that makes it."""

    key: str
    id: str
    tool: str
    step: str


class Memory(Struct):
    """The sum of a run's checkpoints."""

    framework: str
    #: Folded against the conversation of the thread's earlier runs.
    messages: dict[str, Any]
    state: Any
    #: The fields of the deps that have changed in this conversation.
    deps: dict[str, Any]
    pending: list[Pending]
    #: The calls that sub-agents have had answered since `messages` last changed.
    nested: list[Pending]
    steps: int
    #: How many messages of the run's conversation the agent has been given.
    heard: int


@dataclass
class Snapshot:
    #: The checkpoints' sum as JSON, and as a `Memory`.
    stored: dict[str, Any]
    memory: Memory | None
    #: By step id, for the calls in `memory`. One that has not ended has what the agent would be told of it.
    outcomes: dict[str, CallOutcome]
    deps_changes: dict[str, list[Any]]
    #: The messages that came with the submission, and then the run's own. An ended run's has its reply.
    given: list[Message]
    conversation: list[Message]
    succeeded: bool
    under_way: list[Step] = field(default_factory=list)
    unstarted: bool = False
    has_plan: bool = False
    request: str = ""
    thread: str = ""
    needs_price: bool = False
    input: dict[str, Any] = field(default_factory=dict)
    principal: dict[str, Any] = field(default_factory=dict)
    #: What the run that this one follows did. In a thread, the agent's own messages have that.
    effects: list[SideEffect] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    earlier: list["Snapshot"] = field(default_factory=list)


def snapshot_of(run: Run, earlier: Sequence[Run] = ()) -> Snapshot:
    stored = patch({}, (change for each in run.planning.checkpoints for change in each.changes))
    memory = convert(stored, Memory) if stored else None
    said, start = said_in(run, Mask()), len(run.submission.messages)
    made = Snapshot(stored, memory, {}, {}, said[:start], said[start:], run.status is RunStatus.SUCCEEDED)
    for call in [*memory.nested, *memory.pending] if memory else ():
        task = run.tasks.get(call.step)
        if task and task.status is StepStatus.SUCCEEDED:
            made.outcomes[call.step], made.deps_changes[call.step] = unpack(json_copy(task.value))
            if task.correction:
                made.outcomes[call.step] = _with_correction(made.outcomes[call.step], task.correction)
        else:
            made.outcomes[call.step] = _unsuccessful(task) if task else _rejected(run, call)
        if task and task.status not in _ENDED:
            made.under_way += [task.step] * task.started
            made.unstarted |= task.status in UNSTARTED
    if consult := run.planning.consult:
        made.request, made.needs_price, made.has_plan = (
            consult.request,
            consult.needs_price,
            bool(run.version),
        )
        # The text of a thread's message already tells of its data and files.
        given = {
            k: v for k, v in run.submission.input.items() if not (run.submission.thread and k == "message")
        }
        made.input, made.principal = json_copy([given, run.submission.principal])
        made.effects = [] if run.submission.thread else run.submission.effects
        made.thread = run.submission.thread.id if run.submission.thread else run.id
        made.errors = list(run.errors)
        made.earlier = [snapshot_of(each) for each in earlier if each.end and each.deleted_by is None]
    return made


def _with_correction(outcome: CallOutcome, args: dict[str, Any]) -> CallOutcome:
    """The agent's own messages have the call as it asked for it, so only the result can tell it."""
    return outcome._replace(value=f"{as_text(outcome.value)} {CORRECTED.format(args=as_text(args))}")


def _unsuccessful(task: Task) -> CallOutcome:
    if task.status is not StepStatus.FAILED or task.failure is None:
        return _IN_DOUBT if task.started else _NOT_MADE
    if task.failure.code in (Code.DENIED, Code.APPROVAL_EXPIRED, Code.NOT_GRANTED):
        return _DENIED
    prefix = _TOOK_EFFECT * task.took_effect
    return CallOutcome(_KINDS.get(task.failure.code, "failed"), prefix + task.failure.message)


def _rejected(run: Run, call: Pending) -> CallOutcome:
    triggers = [each for each in run.planning.triggers if each.reason is Reason.REJECTED]
    if own := [each.message for each in triggers if each.step in (call.step, None)]:
        return CallOutcome("invalid", " ".join(own))
    return CallOutcome("failed", f"{_NOT_MADE.value} Another call was invalid.") if triggers else _NOT_MADE


def without_error(outcome: CallOutcome) -> CallOutcome:
    """It still says whether the call took effect."""
    if outcome.kind in ("result", "denied") or outcome in (_IN_DOUBT, _NOT_MADE):
        return outcome
    if outcome.value.startswith(_TOOK_EFFECT):
        return CallOutcome("failed", f"{_TOOK_EFFECT}its result cannot be used.")
    return _FAILED


def text_for(snapshot: Snapshot, call_id: str, *, withhold: bool) -> str:
    """What the agent is told of a call that it will not be resumed for."""
    assert snapshot.memory
    calls = [*snapshot.memory.nested, *snapshot.memory.pending]
    outcomes = [snapshot.outcomes[call.step] for call in calls]
    texts = ["It succeeded." if withhold and it.kind == "result" else as_text(it.value) for it in outcomes]
    for call, text in zip(reversed(calls), reversed(texts), strict=True):
        if call.id == call_id:
            return text
    within = (f"{call.tool}: {text}" for call, text in zip(calls, texts, strict=True))
    return "\n".join(["This call was interrupted. The calls so far gave:", *within])
