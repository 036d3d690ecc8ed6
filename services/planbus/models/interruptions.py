"""What becomes of pending side effects when the user writes, and the model makes no others in their place.

"It is on its way" and "All right, I won't" are both just text. A small model cannot be brought to add a
function call that says which it means, but it can classify the user's message in a request of its own.
"""

from contextlib import suppress

import msgspec
from msgspec.structs import replace

from planbus.models import grounding
from planbus.models.chat import InvalidReply, Prompt, Reply
from planbus.models.guidance import Guidance
from planbus.models.json_extraction import extract
from planbus.models.previews import shown
from planbus.models.quoting import BYTES_PER_TOKEN, data, paragraphs
from planbus.models.steps import has_effect
from planbus.runs.tasks import step_id_of
from planbus_schemas.codes import Reason, StepStatus
from planbus_schemas.intents import Continue, Message, Propose, State, WireIntent

#: For each kind of message, whether the request still stands after it.
_KINDS = {"question": True, "thanks": True, "agreement": True, "correction": False, "cancellation": False}
_SCHEMA = {
    "type": "object",
    "properties": {"kind": {"type": "string", "enum": list(_KINDS)}},
    "required": ["kind"],
    "additionalProperties": False,
}
_SYSTEM = (
    'Classify the user\'s last message. "Stop" and "never mind" are cancellations. '
    f'Reply with JSON: {{"kind": "{" or ".join(_KINDS)}"}}'
)
_MAX_MESSAGES = 8


def leaves_pending_open(intent: WireIntent, state: State) -> bool:
    """Whether the intent is only words or reads, while a message has halted a side effect.

    A new side effect always replaces the pending ones. Asked whether "Give me a voucher instead" adds to a
    refund, a small model says yes.
    """
    pending = map(msgspec.to_builtins, grounding.unfinished_steps(state))
    if not grounding.is_interrupted(state) or not any(has_effect(step, state) for step in pending):
        return False
    if isinstance(intent, Propose):
        return not any(has_effect(step, state) for step in intent.plan["steps"])
    return isinstance(intent, Continue)


def follows_added_read(state: State) -> bool:
    """Whether the model has the outcome of a read that `with_pending` added."""
    steps = grounding.steps_of(state)
    observed = (steps.get(it.step or "") for it in state.triggers if it.reason is Reason.OBSERVATION)
    return any(step and step.observe and step.optional for step in observed)


def classifying_prompt(state: State, guidance: Guidance) -> Prompt:
    each = guidance.memory_tokens * BYTES_PER_TOKEN // (2 * _MAX_MESSAGES)
    count = sum(trigger.reason is Reason.MESSAGE for trigger in state.triggers)
    own = state.messages[state.messages_before :]
    before = (f"{it.role}: {shown(it.content, each)}" for it in own[:-count][-_MAX_MESSAGES:])
    last = (shown(it.content, each) for it in own[-count:][-_MAX_MESSAGES:])
    parts = [data("The request, and what was said since:", before), data("The last message:", last)]
    return Prompt(_SYSTEM, [Message("user", paragraphs(parts))], _SCHEMA)


def is_still_wanted(reply: Reply) -> bool | None:
    with suppress(InvalidReply):
        return _KINDS[extract(reply, lambda found: str(found.get("kind")) in _KINDS)["kind"]]
    return None


def with_pending(reads: Propose, state: State) -> Propose:
    """The reads are observed, so that the user's question is answered without waiting for the rest.

    They are optional too, or a read that finds nothing would fail the whole request.
    """
    steps = {step.id: msgspec.to_builtins(step) for step in grounding.unfinished_steps(state)}
    for step in reads.plan["steps"]:
        is_new = step["id"] not in state.statuses
        steps.setdefault(step["id"], step | {"observe": True, "optional": True} if is_new else step)
    return Propose({"steps": list(steps.values())})


def as_cancelled(state: State) -> State:
    """The state as the model is to see it once the user has taken the request back."""
    running = {step_id_of(key) for key in grounding.running_steps(state)}
    pending = (step.id for step in grounding.unfinished_steps(state) if step.id not in running)
    return replace(state, statuses=state.statuses | dict.fromkeys(pending, StepStatus.CANCELLED))
