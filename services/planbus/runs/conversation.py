"""What a run has said to its user, as later runs and the readers of a thread get it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from planbus.common.json_values import as_text
from planbus.plans.references import BadReference
from planbus.plans.secrets import Mask
from planbus.runs.state import Run
from planbus.runs.views import messages_of, quotes_an_error, reply_of
from planbus_schemas.codes import RunStatus, StepStatus
from planbus_schemas.intents import Message, PastCall
from planbus_schemas.messages import MAX_POST_LENGTH
from planbus_schemas.stored import ThreadEntry

MAX_MESSAGE_LENGTH = 8_000
MAX_CONVERSATION_LENGTH = 32_000
MAX_MESSAGES = 100
MAX_PAST_CALLS = 8
_MAX_ARGUMENTS, _ARGUMENT_LENGTH, _RESULT_LENGTH = 16, 200, 1_500
_ENDED = (StepStatus.SUCCEEDED, StepStatus.FAILED, StepStatus.UNDONE)


def said_in(run: Run, mask: Mask) -> list[Message]:
    """The conversation, and how it ended. It is masked, as a later run cannot know what was secret."""
    # What the user wrote stays, since a planner may have to repeat it.
    masks = {"user": mask.results, "assistant": mask}
    messages = [Message(it.role, masks[it.role].text(it.content)) for it in run.planning.conversation]
    if not run.submission.goal and run.plan_goal:
        messages.insert(len(run.submission.messages), Message("user", run.plan_goal))
    if run.end:
        messages.append(Message("assistant", mask.text(_final_reply(run, mask))))
    return messages


def _final_reply(run: Run, mask: Mask) -> str:
    """A planner reads this as its own reply to the user, so it must hold no error or approver's note."""
    assert run.end
    if run.end.error:
        cancelled = run.status is RunStatus.CANCELLED
        return reply_of(run) or ("That was cancelled." if cancelled else "That did not succeed.")
    if run.submission.thread and (reply := reply_of(run)):
        return reply
    answer = run.end.answer
    if quotes_an_error(run.errors, as_text(answer)):
        return reply_of(run) or "That has ended."
    # Masked before encoding: a short secret is recognised as a whole value, but not inside a text.
    return as_text(mask.value(answer))


def latest(messages: Sequence[Message]) -> list[Message]:
    """As much of a conversation as a planner is given. The oldest messages are dropped."""
    kept: list[Message] = []
    remaining = MAX_CONVERSATION_LENGTH
    for message in reversed(messages[-MAX_MESSAGES:]):
        content = _truncated(message.content, MAX_MESSAGE_LENGTH)
        if (remaining := remaining - len(content)) < 0:
            break
        kept.append(Message(message.role, content))
    return kept[::-1]


def _truncated(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    suffix = f"… (cut short: it had {len(text)} characters)"
    return text[: most - len(suffix)] + suffix


def thread_entries(run: Run, mask: Mask) -> Iterator[ThreadEntry]:
    """The run's part of its thread's transcript, so far."""
    link, messages = run.submission.thread, said_in(run, mask)
    assert link
    cursor = link.message_id
    for index, message in enumerate(messages):
        message_id = run.planning.message_ids.get(index)
        cursor, final = message_id or cursor, bool(run.end) and index == len(messages) - 1
        yield ThreadEntry(
            v=1,
            position=link.offset + index + 1,
            run_id=run.id,
            owner=link.owner,
            role=message.role,
            content=_truncated(message.content, MAX_POST_LENGTH),
            message_id=message_id,
            cursor=cursor,
            final=final,
            calls=_past_calls(run, mask) if final else [],
        )


def _past_calls(run: Run, mask: Mask) -> list[PastCall]:
    """A model that saw only its earlier replies would learn from them to answer without calling."""
    made = (task for task in run.tasks.values() if task.status in _ENDED and not task.fan_out)
    calls = []
    for task in [each for each in made if each.kind == "tool" and not each.undoes][-MAX_PAST_CALLS:]:
        with suppress(BadReference):
            args = {
                name[:64]: _short(value, mask)
                for name, value in islice(run.args(task).items(), _MAX_ARGUMENTS)
            }
            succeeded = task.status is StepStatus.SUCCEEDED
            start = mask.preview(task.value, _RESULT_LENGTH)
            result = start + "…" * (len(start) == _RESULT_LENGTH) if succeeded else None
            calls.append(PastCall(task.tool, args, result))
    return calls


def _short(value: Any, mask: Mask) -> Any:
    start = mask.preview(value, _ARGUMENT_LENGTH + 1)
    return mask.value(value) if len(start) <= _ARGUMENT_LENGTH else f"{start}…"


def recalled(entries: Sequence[ThreadEntry]) -> list[ThreadEntry]:
    """As much of a transcript as a planner is given. The calls have a budget of their own."""
    kept, remaining = [], MAX_CONVERSATION_LENGTH
    for entry, message in zip(reversed(entries), reversed(latest(messages_of(entries))), strict=False):
        remaining -= len(msgspec.json.encode(entry.calls))
        kept.append(replace(entry, content=message.content, calls=entry.calls if remaining >= 0 else []))
    return kept[::-1]
