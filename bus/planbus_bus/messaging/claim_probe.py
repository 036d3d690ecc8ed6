"""Asks an executor whether it still has a call. A lease can lapse while the call is still running."""

import asyncio
import time
from collections.abc import Callable, Container
from typing import Literal

from nats.aio.msg import Msg

from planbus_bus.stores.component import Component
from planbus_bus.transport.connection import Subscription
from planbus_bus.transport.replies import NoReply, NoResponders
from planbus_schemas.codes import Code
from planbus_schemas.messages import Failed
from planbus_schemas.outcomes import Failure

# After an outage, the time that other processes are given to reconnect too.
_GRACE_SECONDS = 3.0
_REPLY_SECONDS = 1.0
# On a cluster, the time for an executor to move to another node from one that has died or frozen.
_FAIL_OVER_SECONDS = {"gone": 3.0, "silent": 9.0}
_RETRY_SECONDS = 0.5

ClaimState = Literal["held", "done", "gone", "silent", "too soon"]
_REPLIES: dict[bytes, ClaimState] = {b"1": "held", b"2": "done"}


def lost(call: str, *, silent: bool) -> Failed:
    """The report on a call whose executor is gone, or is `silent` and so may still be running it."""
    if silent:
        why = "the executor that has the call has stopped answering"
    else:
        why = "the executor that had the call died or lost its connection"
    return Failed(call=call, failure=Failure(Code.LOST, why), took_effect="running" if silent else "maybe")


class ClaimProbe(Component):
    async def answer(
        self, holder: str, has: Callable[[str], bool], done: Container[str] = ()
    ) -> Subscription:
        """Answer probes as the executor `holder`. `done` holds the calls whose results are stored."""

        async def reply(message: Msg) -> None:
            if message.reply:
                call = message.data.decode(errors="replace")
                await self._connection.publish(message.reply, b"2" if call in done else b"%d" % has(call))

        return await self._connection.subscribe(self._subjects.of("holder", holder), reply)

    async def ask(self, holder: str, call: str) -> ClaimState:
        """`silent` is a process that is connected and does not answer, such as a frozen one."""
        connection, subject = self._connection, self._subjects.of("holder", holder)
        # Counted, not read from the clock: this process may itself be frozen for a while.
        waited = 0.0
        result: ClaimState
        while True:
            try:
                reply = await connection.request(subject, call.encode(), None, _REPLY_SECONDS)
            except NoResponders:
                result = "gone"
            except NoReply:
                result = "silent"
            else:
                return _REPLIES.get(reply.data, "gone")
            reconnected_at = connection.reconnected_at
            if not connection.up or (reconnected_at and time.monotonic() < reconnected_at + _GRACE_SECONDS):
                return "too soon"
            if not connection.clustered or waited >= _FAIL_OVER_SECONDS[result]:
                return result
            await asyncio.sleep(_RETRY_SECONDS)
            waited += _RETRY_SECONDS + (_REPLY_SECONDS if result == "silent" else 0)
