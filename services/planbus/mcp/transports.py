"""The streams that the SDK's client talks over."""

import contextlib
import math
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import anyio
import httpx2
import mcp_types
from mcp.client.sse import sse_client
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from planbus.common.proxies import must_bypass_proxy
from planbus.mcp.config import ServerConfig
from planbus.mcp.process import ServerProcess

_MAX_EVENT_BYTES = 256 << 20
_DISCONNECT_SECONDS = 2.0
_ALSO_INHERITED = ("LANG", "LC_ALL", "TMPDIR", "TZ")


class StdioTransport:
    def __init__(self, config: ServerConfig, on_end: Callable[[], None]) -> None:
        self._sink, self._messages = anyio.create_memory_object_stream[SessionMessage | Exception](math.inf)
        self._on_end = on_end
        self.process = ServerProcess(config, self._deliver)

    def _deliver(self, message: dict[str, Any] | None) -> None:
        if message is None:
            self._sink.close()
            self._on_end()
            return
        try:
            parsed = mcp_types.jsonrpc_message_adapter.validate_python(message, by_name=False)
        except ValueError:
            if "method" in message or not isinstance(message.get("id"), int | str):
                return
            # The request that waits for this reply would otherwise hang.
            error = mcp_types.ErrorData(code=mcp_types.INTERNAL_ERROR, message="its reply is not JSON-RPC")
            parsed = mcp_types.JSONRPCError(jsonrpc="2.0", id=message["id"], error=error)
        with contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            self._sink.send_nowait(SessionMessage(parsed))

    async def start(self) -> None:
        """The server inherits few variables, since ours hold the keys of models and of other servers."""
        also = {name: os.environ[name] for name in _ALSO_INHERITED if name in os.environ}
        await self.process.start(get_default_environment() | also)

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        outgoing, sent = anyio.create_memory_object_stream[SessionMessage](math.inf)

        async def write() -> None:
            async for each in sent:
                self.process.send(each.message.model_dump_json(by_alias=True, exclude_unset=True).encode())

        with self._sink, self._messages, sent:
            async with anyio.create_task_group() as group:
                group.start_soon(write)
                with outgoing:
                    yield self._messages, outgoing


async def _limit_disconnect_time(request: httpx2.Request) -> None:
    """Ending the session with a server that hangs must not hold up a restart or an exit."""
    if request.method == "DELETE":
        request.extensions["timeout"] = httpx2.Timeout(_DISCONNECT_SECONDS).as_dict()


async def _limit_body_size(response: httpx2.Response) -> None:
    """The SDK limits each event of a stream, but reads any other body in full, however large it gets."""
    content_type = response.headers.get("content-type", "").lower()
    if response.is_success and content_type.startswith("text/event-stream"):
        return
    unbounded = response.aiter_bytes

    async def bounded(chunk_size: int | None = None) -> AsyncGenerator[bytes, None]:
        size = 0
        async with contextlib.aclosing(unbounded(chunk_size)) as parts:
            async for part in parts:
                if (size := size + len(part)) > _MAX_EVENT_BYTES:
                    raise httpx2.StreamError(f"it is over {_MAX_EVENT_BYTES >> 20} MiB")
                yield part

    response.aiter_bytes = bounded  # type: ignore[method-assign]


@asynccontextmanager
async def http_streams(
    config: ServerConfig, on_response: Callable[[httpx2.Response], Awaitable[None]]
) -> AsyncIterator[Any]:
    def client(headers: Any = None, timeout: Any = None, auth: Any = None) -> httpx2.AsyncClient:
        # A call is bounded by its tool's timeout, and the calls at once by the executor's slots.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)
        return httpx2.AsyncClient(
            headers=config.headers,
            timeout=httpx2.Timeout(10, read=None),
            limits=limits,
            transport=httpx2.AsyncHTTPTransport(limits=limits) if must_bypass_proxy(config.url) else None,
            event_hooks={"request": [_limit_disconnect_time], "response": [_limit_body_size, on_response]},
        )

    if config.transport == "sse":
        async with sse_client(
            config.url, httpx_client_factory=client, max_sse_event_size=_MAX_EVENT_BYTES
        ) as streams:
            yield streams
        return
    async with (
        client() as http,
        streamable_http_client(
            config.url, http_client=http, max_sse_event_size=_MAX_EVENT_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams
