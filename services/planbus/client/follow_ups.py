"""What a follow-up goal is told of the run that it follows."""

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
    """The run's conversation and how it ended. The oldest messages go first where it is too long."""
    if not same(earlier.submission.principal, dict(principal)):
        raise BadInput(f'Run "{earlier.id}" was for another principal. A follow-up must be for the same one.')
    if earlier.end is None:
        raise BadInput(f'Run "{earlier.id}" is {earlier.status}. Wait for it to end before following it up.')
    if earlier.history_lost:
        raise BadInput(
            f'What run "{earlier.id}" did is not known, so a follow-up could repeat it. Start anew.'
        )
    # The follow-up's own log will not tell what was secret in the earlier run.
    said = [Message(each.role, mask.results.text(each.content)) for each in earlier.conversation]
    if not earlier.submission.goal and earlier.plan_goal:
        said.insert(len(earlier.submission.messages), Message("user", earlier.plan_goal))
    kept: list[Message] = []
    room = MAX_CONVERSATION_LENGTH
    for message in reversed([*said, Message("assistant", mask.text(_ending(earlier, mask)))][-MAX_MESSAGES:]):
        content = _cut(message.content)
        if (room := room - len(content)) < 0:
            break
        kept.append(Message(message.role, content))
    return kept[::-1]


def _ending(run: Run, mask: Mask) -> str:
    """A planner takes this for its own words to the user, so it holds no error and no approver's note."""
    assert run.end
    if run.end.error:
        cancelled = run.status is RunStatus.CANCELLED
        return reply_of(run) or ("That was cancelled." if cancelled else "That did not succeed.")
    if quotes_an_error(run, _as_text(run.end.answer)):
        return reply_of(run) or "That has ended."
    # A short secret is recognised as a value, and no longer once it is part of a text.
    return _as_text(mask.value(run.end.answer))


def _as_text(answer: Any) -> str:
    return answer if isinstance(answer, str) else msgspec.json.encode(answer).decode()


def _cut(text: str) -> str:
    if len(text) <= MAX_MESSAGE_LENGTH:
        return text
    mark = f"… (cut short: it had {len(text)} characters)"
    return text[: MAX_MESSAGE_LENGTH - len(mark)] + mark
