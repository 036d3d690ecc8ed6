"""What a model is told after an invalid reply to a fill or a prompt."""

from collections.abc import Sequence
from typing import NamedTuple

from planbus.models.chat import Reply, Turn
from planbus.models.previews import shown
from planbus.models.quoting import data, prose
from planbus_schemas.intents import Message


class Rejected(NamedTuple):
    reply: Reply
    problems: Sequence[str]


def repair_turns(last: Rejected | None, reply_bytes: int) -> list[Turn]:
    if last is None:
        return []
    previous = prose(last.reply.text, reply_bytes).strip() or "(an empty reply)"
    problems = data("Fix these problems, and reply again:", [shown(it, 600) for it in last.problems])
    return [Message("assistant", previous), Message("user", problems)]
