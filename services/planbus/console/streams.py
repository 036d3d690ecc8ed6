"""Server-sent events."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from planbus.console.routing import ApiError, ErrorCode, Refusal, Sent, code_of
from planbus.gateways.callers import CALLER
from planbus_schemas.errors import PlanbusError

# Proxies close a connection that has been silent for a minute.
_KEEPALIVE_SECONDS = 15
_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]

#: The first item is None, and comes once the request has been validated.
Events = AsyncGenerator[Sent[Any] | None, None]


def refusal_event(code: ErrorCode, message: str) -> bytes:
    return b"event: refusal\ndata: %b\n\n" % msgspec.json.encode(Refusal(ApiError(code, message)))


class EventStream(Response):
    """Ends with its events, when the reader leaves, or when the console closes."""

    def __init__(self, events: Events, closing: asyncio.Event) -> None:
        self._events, self._closing = events, closing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})

        async def pump() -> None:
            try:
                async for sent in self._events:
                    if sent:
                        name = b"" if sent.id is None else b"id: %d\n" % sent.id
                        await write(b"%bdata: %b\n\n" % (name, msgspec.json.encode(sent.data)))
                        # A write to a disconnected client never suspends, so yield to the loop here.
                        await asyncio.sleep(0)
            except PlanbusError as error:
                await write(refusal_event(code_of(error), scope[CALLER].told(error)))

        async def keep_alive() -> None:
            while True:
                await write(b":\n\n")
                await asyncio.sleep(_KEEPALIVE_SECONDS)

        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async with aclosing(self._events):
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            tasks = [
                asyncio.ensure_future(each)
                for each in (keep_alive(), pump(), disconnected(), self._closing.wait())
            ]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
        for task in done:
            task.result()
        await send({"type": "http.response.body", "body": b""})
