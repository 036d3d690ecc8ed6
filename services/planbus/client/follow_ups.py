"""What a follow-up inherits from the run that it follows: the conversation and the side effects."""

from collections.abc import Mapping
from typing import Any

import msgspec

from planbus.common.json_values import same
from planbus.plans.secrets import Mask
from planbus.runs.state import Run
from planbus.runs.views import quotes_an_error, reply_of
from planbus_schemas.codes import RunStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Message

MAX_MESSAGE_LENGTH = 8_000
MAX_CONVERSATION_LENGTH = 32_000
MAX_MESSAGES = 100


def conversation_after(earlier: Run, principal: Mapping[str, Any], mask: Mask) -> list[Message]:
    """The run's conversation and how it ended. If that is too long, the oldest messages are dropped."""
    if not same(earlier.submission.principal, dict(principal)):
        raise BadInput(f'Run "{earlier.id}" was for another principal. A follow-up must be for the same one.')
    if earlier.end is None:
        raise BadInput(f'Run "{earlier.id}" is {earlier.status}. Wait for it to end before following it up.')
    if earlier.history_lost:
        raise BadInput(
            f'What run "{earlier.id}" did is not known, so a follow-up could repeat it. Start anew.'
        )
    # Masked here, since the follow-up's log will not record which of these values were secret.
    messages = [Message(each.role, mask.results.text(each.content)) for each in earlier.conversation]
    if not earlier.submission.goal and earlier.plan_goal:
        messages.insert(len(earlier.submission.messages), Message("user", earlier.plan_goal))
    kept: list[Message] = []
    remaining = MAX_CONVERSATION_LENGTH
    for message in reversed(
        [*messages, Message("assistant", mask.text(_final_reply(earlier, mask)))][-MAX_MESSAGES:]
    ):
        content = _truncated(message.content)
        if (remaining := remaining - len(content)) < 0:
            break
        kept.append(Message(message.role, content))
    return kept[::-1]


def _final_reply(run: Run, mask: Mask) -> str:
    """A planner reads this as its own reply to the user, so it must hold no error or approver's note."""
    assert run.end
    if run.end.error:
        cancelled = run.status is RunStatus.CANCELLED
        return reply_of(run) or ("That was cancelled." if cancelled else "That did not succeed.")
    if quotes_an_error(run, _as_text(run.end.answer)):
        return reply_of(run) or "That has ended."
    # Masked before encoding: a short secret is recognised as a whole value, but not inside a text.
    return _as_text(mask.value(run.end.answer))


def _as_text(answer: Any) -> str:
    return answer if isinstance(answer, str) else msgspec.json.encode(answer).decode()


def _truncated(text: str) -> str:
    if len(text) <= MAX_MESSAGE_LENGTH:
        return text
    suffix = f"… (cut short: it had {len(text)} characters)"
    return text[: MAX_MESSAGE_LENGTH - len(suffix)] + suffix
