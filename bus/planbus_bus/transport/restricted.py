"""Reads for a user that may see only its own subjects of a stream.

The leader's read takes its subject in the body, where permissions cannot see it. A direct read takes it in
the request's subject, but any replica may answer. So the leader is asked which sequence to wait for.
"""

import asyncio
import contextlib
import re

from planbus_bus.transport.api import Refused, RetryBudget, Stored
from planbus_bus.transport.direct_get import parse_stored
from planbus_bus.transport.jetstream import JetStream
from planbus_bus.transport.replies import NoReply

_NEVER = {"Nats-Expected-Last-Subject-Sequence": str(2**62)}
# How long a replica is given to catch up, where the leader cannot be asked.
_LAG_SECONDS = 3.0


def reads_all(js: JetStream, stream: str) -> bool:
    return js.connection.may_publish(f"$JS.API.STREAM.MSG.GET.{stream}")


async def last(js: JetStream, stream: str, subject: str) -> Stored | None:
    """`JetStream.last` of a literal subject, by whichever way this user may."""
    if reads_all(js, stream):
        return await js.last(stream, subject)
    patience, give_up = RetryBudget(js), asyncio.get_running_loop().time() + _LAG_SECONDS
    while (newest := await _newest(js, subject)) != 0:
        with contextlib.suppress(NoReply):
            stored = await _direct(js, stream, subject)
            if stored and stored.seq >= (newest or 0):
                return stored
            if newest is None and asyncio.get_running_loop().time() > give_up:
                break
        await patience.pause(subject)
    return None


async def _newest(js: JetStream, subject: str) -> int | None:
    """The refusal of a write that expects an impossible sequence names the real one."""
    if js.connection.may_publish(subject):
        try:
            await js.store(subject, b"", _NEVER)
        except Refused as refusal:
            if found := re.search(r"wrong last sequence: (\d+)", str(refusal)):
                return int(found[1])
    return None


async def _direct(js: JetStream, stream: str, subject: str) -> Stored | None:
    return parse_stored(await js.connection.request(f"$JS.API.DIRECT.GET.{stream}.{subject}"), subject)
