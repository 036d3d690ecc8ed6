"""One connection to a server, through the SDK. Callers see only plain JSON and planbus's own errors."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

import httpx2
import mcp_types as types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from planbus.app.context import CallFailed, Retry
from planbus.common.errors import error_text, leaf_errors
from planbus.common.proxies import PROXY_STATUSES, proxy_note, unusable_proxy
from planbus.common.text import printable
from planbus.mcp.config import ServerConfig
from planbus.mcp.requests import CURRENT_REQUEST, HttpError, Request, RequestTracker
from planbus.mcp.sdk_client import UntracedClient
from planbus.mcp.transports import StdioTransport, http_streams
from planbus.telemetry.logs import IN_SDK
from planbus_bus.trace import new_trace, trace_headers
from planbus_schemas.codes import Code
from planbus_schemas.errors import BadInput

_MAX_PAGES = 1_000
_MAX_TOOLS = 10_000
_MAX_LIST_BYTES = 64 << 20
_PROBE_SECONDS = 2
_MAX_MESSAGE_LENGTH = 2_000
_REJECTION_CODES = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, types.HEADER_MISMATCH)
_RAW_REPLIES: ContextVar[list[dict[str, Any]]] = ContextVar("raw")


class Connection:
    def __init__(self, config: ServerConfig, notify: Callable[[], None]) -> None:
        """`notify` is called when the tools may have changed, and when the connection ends."""
        self._config = config
        self._notify = notify
        self._stdio = StdioTransport(config, self._end) if config.transport == "stdio" else None
        self._http_error: HttpError | None = None
        self.requests = RequestTracker()
        self.ended = False
        #: The protocol version is a stateless one: questions come as replies, not as server requests.
        self.is_modern = False
        #: The server's instructions on how to use its tools.
        self.instructions = ""

    def _end(self) -> None:
        self.ended = True
        self._notify()

    @asynccontextmanager
    async def open(self, *, legacy: bool) -> AsyncIterator[None]:
        # Never reset: this task only holds the connection, and the SDK's own tasks inherit the value.
        IN_SDK.set(True)
        try:
            if self._stdio:
                await self._stdio.start()
            self._client = UntracedClient(
                self._stdio.streams() if self._stdio else http_streams(self._config, self._on_response),
                mode="legacy" if legacy or self._config.transport == "sse" else "auto",
                client_info=types.Implementation(name="planbus", version=version("planbus")),
                elicitation_callback=self._on_question,
                message_handler=self._on_notification,
                middleware=[self._keep_raw],
                validate_tool_results=False,
                cache=None,
            )
            async with self._client:
                self.is_modern = self._client.protocol_version in MODERN_PROTOCOL_VERSIONS
                self.instructions = self._client.instructions or ""
                listening = asyncio.create_task(self._listen())
                try:
                    yield
                finally:
                    listening.cancel()
                    await self._await_rejected_calls()
                    await self.requests.close()
        finally:
            dead, self.ended = self.ended, True
            if self._stdio:
                try:
                    if dead:
                        await self._stdio.process.wait_for_exit()
                finally:
                    await self._stdio.process.stop()

    async def _await_rejected_calls(self) -> None:
        """After a lost session, give in-flight calls time to be rejected, so that they can be retried."""
        if self._http_error and (running := [each.task for each in self.requests.running]):
            self.ended = True
            await asyncio.wait(running, timeout=_PROBE_SECONDS)

    async def _listen(self) -> None:
        tools = self._client.server_capabilities.tools
        pause = 1
        while self.is_modern and tools and tools.list_changed and not self.ended:
            with contextlib.suppress(MCPError, RuntimeError):
                async with self._client.listen(tools_list_changed=True) as changes:
                    # The tools may have changed before this subscription began.
                    self._notify()
                    async for _ in changes:
                        pause = 1
                        self._notify()
            await asyncio.sleep(pause)
            pause = min(pause * 2, 60)

    async def _on_notification(self, message: Any) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._notify()

    async def _on_question(self, context: Any, params: Any) -> types.ElicitResult | types.ErrorData:
        response = await self.requests.ask(params.model_dump(by_alias=True, mode="json", exclude_none=True))
        if response is None:
            return types.ErrorData(code=types.INTERNAL_ERROR, message="No call is waiting for this answer")
        return types.ElicitResult.model_validate(response)

    async def _on_response(self, response: httpx2.Response) -> None:
        """Captures the status and the message of an HTTP error, since the SDK reports all of them alike."""
        if response.request.method == "POST" or self._config.transport == "sse":
            self._http_error = await self._parse_http_error(response) if response.is_error else None
            if self._http_error and (request := CURRENT_REQUEST.get()):
                request.http_error = self._http_error

    async def _parse_http_error(self, response: httpx2.Response) -> HttpError:
        message: Any = ""
        # A gateway's HTML page is skipped, since it adds nothing to its status.
        if response.headers.get("content-type", "").lower().startswith(("application/json", "text/plain")):
            with contextlib.suppress(httpx2.HTTPError, httpx2.StreamError, ValueError, RecursionError):
                message = (await response.aread()).decode(errors="replace")
                message = json.loads(message)
        for key in ("error", "detail", "message"):
            message = message[key] if isinstance(message, dict) and key in message else message
        message = self._redact(message if isinstance(message, str) else "")
        return HttpError(
            response.status_code,
            response.headers.get("retry-after"),
            printable(" ".join(message.split()), 400).rstrip("."),
            "mcp-session-id" in response.request.headers,
        )

    async def _keep_raw(self, message: Any, send: Any) -> Any:
        """Keeps the raw reply and gives the SDK a stub: it rejects a whole reply for one invalid part."""
        reply = await send(message)
        if message.method not in ("tools/list", "tools/call"):
            return reply
        _RAW_REPLIES.get().append(reply)
        if message.method == "tools/call":
            return {"resultType": "complete", "content": []}
        # The SDK needs the schemas only to know which arguments go in HTTP headers.
        tools = reply.get("tools") if self.is_modern and not self._stdio else None
        known = [
            {"name": tool["name"], "inputSchema": {"type": "object", "properties": fields}}
            for tool in (tools if isinstance(tools, list) else ())
            if isinstance(tool, dict) and isinstance(tool.get("name"), str)
            if isinstance(schema := tool.get("inputSchema"), dict)
            if isinstance(fields := schema.get("properties"), dict)
        ]
        page = {"tools": known, "nextCursor": None if reply.get("nextCursor") is None else "more"}
        return page | {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}

    async def tools(self) -> list[Any]:
        # Keyed by JSON, since a server whose cursors loop repeats its tools.
        found: dict[str, Any] = {}
        cursor, followed, size = None, set[str](), 0
        _RAW_REPLIES.set(pages := list[dict[str, Any]]())
        for _ in range(_MAX_PAGES):
            try:
                await self._client.list_tools(cursor=cursor)
            except MCPError as error:
                if error.code == types.METHOD_NOT_FOUND and not self._client.server_capabilities.tools:
                    return []
                raise
            page = pages.pop()
            if not isinstance(page.get("tools"), list):
                raise BadInput('its reply to tools/list has no list of "tools"')
            listed = {json.dumps(tool): tool for tool in page["tools"][: _MAX_TOOLS + 1]}
            found |= listed
            if not isinstance(cursor := page.get("nextCursor"), str | None):
                raise BadInput('the "nextCursor" in its reply to tools/list is not text')
            size += sum(map(len, listed)) + len(cursor or "")
            if max(len(found), len(page["tools"])) > _MAX_TOOLS or size > _MAX_LIST_BYTES:
                break
            # An empty cursor is valid only since protocol 2026-07-28. Older servers end their lists with it.
            if cursor is None or cursor in followed or not (cursor or self.is_modern):
                return list(found.values())
            followed.add(cursor)
        raise BadInput(
            f"its list of tools goes on past {_MAX_TOOLS:,} tools, {_MAX_PAGES:,} pages "
            f"or {_MAX_LIST_BYTES >> 20} MiB"
        )

    async def call(
        self, request: Request, args: dict[str, Any], key: str, state: str | None, responses: Any
    ) -> dict[str, Any]:
        """The raw reply. Raises CallFailed, or Retry if the server certainly did not accept the request."""

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            request.progress(self._redact(message or ""), progress, total)

        if self.ended:
            raise Retry(f'MCP server "{self._config.name}" is being started again')
        _RAW_REPLIES.set(replies := list[dict[str, Any]]())
        # Never reset: each request runs in a task of its own.
        IN_SDK.set(True)
        meta: Any = {"planbus/idempotencyKey": key, **trace_headers(new_trace()[1])}
        try:
            await self._client.session.call_tool(
                request.tool,
                args,
                progress_callback=on_progress,
                request_state=state,
                input_responses=responses,
                meta=meta,
            )
        except MCPError as error:
            raise await self._call_error(error, request) from None
        return replies.pop()

    async def _call_error(self, error: MCPError, request: Request) -> Exception:
        server = f'MCP server "{self._config.name}"'
        http_error = request.http_error
        unsent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        if unsent or isinstance(error, SessionNotFoundError):
            self._end()
            return Retry(f"{server} did not take the call: {self.explain(error)}")
        if http_error and await self._session_is_lost(http_error, request):
            self._end()
            return Retry(f"{server} has lost its session: {self._describe(http_error)}")
        if isinstance(error, ConnectionClosedError):
            # Over HTTP only this request may have broken. Listing the tools will show.
            self._notify()
            if self._stdio:
                await self._stdio.process.wait_for_exit()
            return CallFailed(Code.LOST, f"{server} was lost during the call: {self.explain(error)}", "maybe")
        message = self._redact(error.message)
        if http_error and http_error.status in (429, 503):
            return Retry(f"{server}: {self._describe(http_error)}", http_error.retry_after)
        if error.code == types.URL_ELICITATION_REQUIRED:
            pages = error.data.get("elicitations") if isinstance(error.data, dict) else None
            urls = [str(each.get("url")) for each in pages or () if isinstance(each, dict)]
            return CallFailed(Code.TOOL_ERROR, f"{message}. First open {' and '.join(urls)}", "no")
        if error.code in _REJECTION_CODES:
            self._notify()
            return CallFailed(Code.TOOL_ERROR, f"{server} refused the call: {message}", "no")
        if http_error:
            self._notify()
            if http_error.status < 500:
                return CallFailed(Code.TOOL_ERROR, f"{server}: {self._describe(http_error)}", "no")
            return CallFailed(Code.CRASHED, f"{server}: {self._describe(http_error)}", "maybe")
        return CallFailed(Code.TOOL_ERROR, message, "maybe")

    async def _session_is_lost(self, http_error: HttpError, request: Request) -> bool:
        """The protocol uses 404 for a lost session, but many servers answer 400, with varying messages."""
        if not http_error.in_session or http_error.status not in (400, 404, 410):
            return False
        # If the session is alive and only the call was invalid, a ping succeeds.
        request.http_error = None
        if not self.ended:
            with contextlib.suppress(MCPError, TimeoutError):
                async with asyncio.timeout(_PROBE_SECONDS):
                    await self._client.session.send_ping()
        ping_error: HttpError | None = request.http_error
        return self.ended or (ping_error is not None and ping_error.status == http_error.status)

    @property
    def exited(self) -> bool:
        return bool(self._stdio and self._stdio.process.exit_reason)

    def explain(self, error: BaseException) -> str:
        """What went wrong with the connection, with no secret in it."""
        error = leaf_errors(error)[0]
        cause = error.__cause__ if isinstance(error, MCPError) and error.__cause__ else error
        why = printable(self._redact(error_text(cause) or type(cause).__name__), 400).rstrip(".")
        if self._stdio:
            return f"{self._stdio.process.exit_reason or why}.{self._stdio.process.output_tail()}"
        if unusable := unusable_proxy(cause):
            return unusable
        if self._http_error and not isinstance(cause, httpx2.TransportError):
            return self._describe(self._http_error)
        # Only the host is shown, since the rest of the URL may hold a key.
        return f"{urlsplit(self._config.url).netloc.rpartition('@')[2]}: {why}.{proxy_note(self._config.url)}"

    def _redact(self, text: str) -> str:
        return self._config.secrets.given.text(text, _MAX_MESSAGE_LENGTH)

    def _describe(self, error: HttpError) -> str:
        text = f"it answered HTTP {error.status}" + (f" ({error.message})." if error.message else ".")
        if error.status in (401, 403):
            text += ' Give a valid token in "headers"; planbus does no OAuth login.'
        elif error.status in (404, 405) and not error.in_session:
            text += ' Check the path in "url". An older server may need "type": "sse".'
        return text + (proxy_note(self._config.url) if error.status in PROXY_STATUSES else "")

    def output_tail(self) -> str:
        return self._stdio.process.output_tail() if self._stdio else ""
