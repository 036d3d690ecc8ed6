"""The requests of one connection that await a reply, and their timeouts."""

import asyncio
import itertools
from collections.abc import Callable

import msgspec
from nats.aio.msg import Msg

from planbus_bus.transport.deadlines import Deadlines
from planbus_bus.transport.nats_patches import inline_handler

_RECHECK_SECONDS = 0.25


class NoReply(Exception):
    """No reply came. The request may or may not have taken effect."""


class NoResponders(NoReply):
    """The server reported that nothing subscribes to the subject."""


class TimedOut(NoReply):
    pass


class _Request(msgspec.Struct, gc=False):
    future: asyncio.Future[Msg]
    subject: str
    number: int
    timeout: float


class Replies:
    """A request does not time out while it or its reply may be in transit, or it would be sent twice."""

    def __init__(self, prefix: str, receiving: Callable[[], bool]) -> None:
        """`receiving` says whether a message has partly arrived."""
        self.wildcard = f"{prefix}.*"
        self._prefix = prefix
        self._receiving = receiving
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._open: dict[str, _Request] = {}
        self._timeouts: Deadlines[str] = Deadlines(self._time_out)
        # The latest request that has been answered, and when.
        self._answered, self._answered_at = -1, 0.0

    def expect(self, subject: str, timeout: float) -> tuple[str, asyncio.Future[Msg]]:
        """The reply subject for a request that is about to be sent, and the future of its reply."""
        request = _Request(self._loop.create_future(), subject, next(self._numbers), timeout)
        self._open[reply := f"{self._prefix}.{request.number}"] = request
        self._timeouts.set(reply, timeout)
        return reply, request.future

    def subjects(self) -> dict[str, str]:
        """By reply subject, the subject of each open request."""
        return {reply: request.subject for reply, request in self._open.items()}

    def _time_out(self, reply: str) -> None:
        request = self._open[reply]
        recent_reply = self._loop.time() < self._answered_at + request.timeout - _RECHECK_SECONDS
        # The link keeps order, so once a later request has been answered, this one is not in transit.
        if self._answered < request.number and (recent_reply or self._receiving()):
            self._timeouts.set(reply, _RECHECK_SECONDS)
        else:
            self.fail(reply, TimedOut())

    def fail(self, reply: str, error: Exception | None = None) -> None:
        if request := self._open.pop(reply, None):
            self._timeouts.clear(reply)
            if not request.future.done():
                request.future.set_exception(error or NoReply())
                request.future.exception()  # Marks it as retrieved: a batch's sender may have gone.

    def fail_all(self) -> None:
        for reply in list(self._open):
            self.fail(reply)

    @inline_handler
    async def on_reply(self, message: Msg) -> None:
        if (request := self._open.get(message.subject)) is None:
            return
        if request.number > self._answered:
            self._answered, self._answered_at = request.number, self._loop.time()
        if message.headers and message.headers.get("Status") == "503":
            return self.fail(message.subject, NoResponders())
        del self._open[message.subject]
        self._timeouts.clear(message.subject)
        if not request.future.done():
            request.future.set_result(message)
