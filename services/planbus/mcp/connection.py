"""One connection to a server, through the SDK. All else sees plain JSON and planbus's own errors."""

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
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from planbus.app.context import CallFailed, Retry
from planbus.common.json_values import printable
from planbus.common.proxies import PROXY_STATUSES, proxy_note, unusable_proxy
from planbus.common.threads import error_text, leaf_errors
from planbus.mcp.config import ServerConfig
from planbus.mcp.requests import CURRENT, Exchange, Exchanges, Refusal
from planbus.mcp.sdk_telemetry import silence_sdk
from planbus.mcp.transports import Stdio, remote
from planbus.telemetry.logs import IN_SDK
from planbus_bus.trace import new_trace, trace_headers
from planbus_schemas.codes import Code
from planbus_schemas.errors import BadInput

_MOST_PAGES = 1_000
_MOST_TOOLS = 10_000
_LARGEST_LIST = 64 << 20
_PROBE_SECONDS = 2
_LONGEST_MESSAGE = 2_000
_REFUSED = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, types.HEADER_MISMATCH)
_RAW: ContextVar[list[dict[str, Any]]] = ContextVar("raw")

silence_sdk()


class Connection:
    def __init__(self, config: ServerConfig, stir: Callable[[], None]) -> None:
        """`stir` is called when the tools may have changed, and when the connection ends."""
        self._config = config
        self._stir = stir
        self._stdio = Stdio(config, self._end) if config.transport == "stdio" else None
        self._refusal: Refusal | None = None
        self.exchanges = Exchanges()
        self.ended = False
        #: The server's questions come as replies, and not as requests of its own.
        self.modern = False
        #: What the server says of how to use its tools.
        self.instructions = ""

    def _end(self) -> None:
        self.ended = True
        self._stir()

    @asynccontextmanager
    async def open(self, *, legacy: bool) -> AsyncIterator[None]:
        # For the rest of this task, which only keeps the connection, and for those that the SDK starts.
        IN_SDK.set(True)
        try:
            if self._stdio:
                await self._stdio.start()
            self._client = Client(
                self._stdio.streams() if self._stdio else remote(self._config, self._on_response),
                mode="legacy" if legacy or self._config.transport == "sse" else "auto",
                client_info=types.Implementation(name="planbus", version=version("planbus")),
                elicitation_callback=self._on_question,
                message_handler=self._on_notice,
                middleware=[self._keep_raw],
                validate_tool_results=False,
                cache=None,
            )
            async with self._client:
                self.modern = self._client.protocol_version in MODERN_PROTOCOL_VERSIONS
                self.instructions = self._client.instructions or ""
                listening = asyncio.create_task(self._listen())
                try:
                    yield
                finally:
                    listening.cancel()
                    await self._await_refusals()
                    await self.exchanges.close()
        finally:
            dead, self.ended = self.ended, True
            if self._stdio:
                try:
                    if dead:
                        await self._stdio.process.settle()
                finally:
                    await self._stdio.process.stop()

    async def _await_refusals(self) -> None:
        """Once a session is lost, the other calls under way are about to learn that they were not taken."""
        if self._refusal and (running := [each.task for each in self.exchanges.running]):
            self.ended = True
            await asyncio.wait(running, timeout=_PROBE_SECONDS)

    async def _listen(self) -> None:
        tools = self._client.server_capabilities.tools
        pause = 1
        while self.modern and tools and tools.list_changed and not self.ended:
            with contextlib.suppress(MCPError, RuntimeError):
                async with self._client.listen(tools_list_changed=True) as changes:
                    # For a change that came before the server knew that we listen.
                    self._stir()
                    async for _ in changes:
                        pause = 1
                        self._stir()
            await asyncio.sleep(pause)
            pause = min(pause * 2, 60)

    async def _on_notice(self, message: Any) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._stir()

    async def _on_question(self, context: Any, params: Any) -> types.ElicitResult | types.ErrorData:
        response = await self.exchanges.ask(params.model_dump(by_alias=True, mode="json", exclude_none=True))
        if response is None:
            return types.ErrorData(code=types.INTERNAL_ERROR, message="No call is waiting for this answer")
        return types.ElicitResult.model_validate(response)

    async def _on_response(self, response: httpx2.Response) -> None:
        """The SDK words every refusal alike."""
        if response.request.method == "POST" or self._config.transport == "sse":
            self._refusal = await self._refusal_in(response) if response.is_error else None
            if self._refusal and (exchange := CURRENT.get()):
                exchange.refusal = self._refusal

    async def _refusal_in(self, response: httpx2.Response) -> Refusal:
        said: Any = ""
        # Not a gateway's page of HTML, which says no more than its status.
        if response.headers.get("content-type", "").lower().startswith(("application/json", "text/plain")):
            with contextlib.suppress(httpx2.HTTPError, httpx2.StreamError, ValueError, RecursionError):
                said = (await response.aread()).decode(errors="replace")
                said = json.loads(said)
        for key in ("error", "detail", "message"):
            said = said[key] if isinstance(said, dict) and key in said else said
        said = self._config.secrets.given.text(said if isinstance(said, str) else "", _LONGEST_MESSAGE)
        return Refusal(
            response.status_code,
            response.headers.get("retry-after"),
            printable(" ".join(said.split()), 400).rstrip("."),
            "mcp-session-id" in response.request.headers,
        )

    async def _keep_raw(self, message: Any, send: Any) -> Any:
        """The SDK would reject a whole list for one odd tool, and a whole result for one odd block."""
        reply = await send(message)
        if message.method not in ("tools/list", "tools/call"):
            return reply
        _RAW.get().append(reply)
        if message.method == "tools/call":
            return {"resultType": "complete", "content": []}
        # It needs the schemas only to know which arguments go in HTTP headers.
        tools = reply.get("tools") if self.modern and not self._stdio else None
        known = [
            {"name": tool["name"], "inputSchema": {"type": "object", "properties": fields}}
            for tool in (tools if isinstance(tools, list) else ())
            if isinstance(tool, dict) and isinstance(tool.get("name"), str)
            if isinstance(schema := tool.get("inputSchema"), dict)
            if isinstance(fields := schema.get("properties"), dict)
        ]
        cursor = None if reply.get("nextCursor") is None else "more"
        return {
            "resultType": "complete",
            "tools": known,
            "nextCursor": cursor,
            "ttlMs": 0,
            "cacheScope": "private",
        }

    async def tools(self) -> list[Any]:
        # By their JSON, since a server whose cursors go round in a circle repeats its tools.
        found: dict[str, Any] = {}
        cursor, followed, size = None, set[str](), 0
        _RAW.set(pages := list[dict[str, Any]]())
        for _ in range(_MOST_PAGES):
            try:
                await self._client.list_tools(cursor=cursor)
            except MCPError as error:
                if error.code == types.METHOD_NOT_FOUND and not self._client.server_capabilities.tools:
                    return []
                raise
            page = pages.pop()
            if not isinstance(page.get("tools"), list):
                raise BadInput('its reply to tools/list has no list of "tools"')
            listed = {json.dumps(tool): tool for tool in page["tools"][: _MOST_TOOLS + 1]}
            found |= listed
            if not isinstance(cursor := page.get("nextCursor"), str | None):
                raise BadInput('the "nextCursor" in its reply to tools/list is not text')
            size += sum(map(len, listed)) + len(cursor or "")
            if max(len(found), len(page["tools"])) > _MOST_TOOLS or size > _LARGEST_LIST:
                break
            # Only since 2026-07-28 is an empty cursor one to follow. Older servers end their lists with it.
            if cursor is None or cursor in followed or not (cursor or self.modern):
                return list(found.values())
            followed.add(cursor)
        raise BadInput(
            f"its list of tools goes on past {_MOST_TOOLS:,} tools, {_MOST_PAGES:,} pages "
            f"or {_LARGEST_LIST >> 20} MiB"
        )

    async def call(
        self, exchange: Exchange, args: dict[str, Any], key: str, state: str | None, responses: Any
    ) -> dict[str, Any]:
        """The raw reply. Raises CallFailed, or Retry if the request is known not to have been taken."""

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            exchange.progress(
                self._config.secrets.given.text(message or "", _LONGEST_MESSAGE), progress, total
            )

        if self.ended:
            raise Retry(f'MCP server "{self._config.name}" is being started again')
        _RAW.set(replies := list[dict[str, Any]]())
        # Each request is a task of its own.
        IN_SDK.set(True)
        meta: Any = {"planbus/idempotencyKey": key, **trace_headers(new_trace()[1])}
        try:
            await self._client.session.call_tool(
                exchange.tool,
                args,
                progress_callback=on_progress,
                request_state=state,
                input_responses=responses,
                meta=meta,
            )
        except MCPError as error:
            raise await self._failure(error, exchange) from None
        return replies.pop()

    async def _failure(self, error: MCPError, exchange: Exchange) -> Exception:
        server = f'MCP server "{self._config.name}"'
        refusal = exchange.refusal
        unsent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        if unsent or isinstance(error, SessionNotFoundError):
            self._end()
            return Retry(f"{server} did not take the call: {self.explain(error)}")
        if refusal and await self._session_is_lost(refusal, exchange):
            self._end()
            return Retry(f"{server} has lost its session: {self._about(refusal)}")
        if isinstance(error, ConnectionClosedError):
            # Over HTTP only this request may have broken. Listing the tools will show.
            self._stir()
            if self._stdio:
                await self._stdio.process.settle()
            return CallFailed(Code.LOST, f"{server} was lost during the call: {self.explain(error)}", "maybe")
        said = self._config.secrets.given.text(error.message, _LONGEST_MESSAGE)
        if refusal and refusal.status in (429, 503):
            return Retry(f"{server}: {self._about(refusal)}", refusal.retry_after)
        if error.code == types.URL_ELICITATION_REQUIRED:
            pages = error.data.get("elicitations") if isinstance(error.data, dict) else None
            urls = [str(each.get("url")) for each in pages or () if isinstance(each, dict)]
            return CallFailed(Code.TOOL_ERROR, f"{said}. First open {' and '.join(urls)}", "no")
        if error.code in _REFUSED:
            self._stir()
            return CallFailed(Code.TOOL_ERROR, f"{server} refused the call: {said}", "no")
        if refusal:
            self._stir()
            if refusal.status < 500:
                return CallFailed(Code.TOOL_ERROR, f"{server}: {self._about(refusal)}", "no")
            return CallFailed(Code.CRASHED, f"{server}: {self._about(refusal)}", "maybe")
        return CallFailed(Code.TOOL_ERROR, said, "maybe")

    async def _session_is_lost(self, refusal: Refusal, exchange: Exchange) -> bool:
        """The protocol has 404 for that, but many servers answer 400, each in words of its own."""
        if not refusal.in_session or refusal.status not in (400, 404, 410):
            return False
        # If only the call was at fault, a request with no arguments is taken.
        exchange.refusal = None
        if not self.ended:
            with contextlib.suppress(MCPError, TimeoutError):
                async with asyncio.timeout(_PROBE_SECONDS):
                    await self._client.session.send_ping()
        again: Refusal | None = exchange.refusal
        return self.ended or (again is not None and again.status == refusal.status)

    @property
    def exited(self) -> bool:
        return bool(self._stdio and self._stdio.process.fate)

    def explain(self, error: BaseException) -> str:
        """What went wrong with the connection, with no secret in it."""
        error = leaf_errors(error)[0]
        cause = error.__cause__ if isinstance(error, MCPError) and error.__cause__ else error
        said = self._config.secrets.given.text(error_text(cause) or type(cause).__name__, _LONGEST_MESSAGE)
        why = printable(said, 400).rstrip(".")
        if self._stdio:
            return f"{self._stdio.process.fate or why}.{self._stdio.process.last_words()}"
        if unusable := unusable_proxy(cause):
            return unusable
        if self._refusal and not isinstance(cause, httpx2.TransportError):
            return self._about(self._refusal)
        # The rest of an address may hold a key.
        return f"{urlsplit(self._config.url).netloc.rpartition('@')[2]}: {why}.{proxy_note(self._config.url)}"

    def _about(self, refusal: Refusal) -> str:
        about = f"it answered HTTP {refusal.status}" + (f" ({refusal.said})." if refusal.said else ".")
        if refusal.status in (401, 403):
            about += ' Give a valid token in "headers"; planbus does no OAuth login.'
        elif refusal.status in (404, 405) and not refusal.in_session:
            about += ' Check the path in "url". An older server may need "type": "sse".'
        return about + (proxy_note(self._config.url) if refusal.status in PROXY_STATUSES else "")

    def last_words(self) -> str:
        return self._stdio.process.last_words() if self._stdio else ""
