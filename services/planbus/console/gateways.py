"""`/mcp/APP` and `/a2a/APP/`. Each SDK is imported when it is first asked for."""

import asyncio
import hashlib
import re
from collections.abc import Awaitable, Callable
from importlib import import_module
from urllib.parse import unquote

import msgspec
from starlette import routing
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from planbus.common.text import preview
from planbus.console.auth import refusal
from planbus.console.backend import Backend
from planbus.console.routing import NotFound, code_of
from planbus.gateways.common import view_of
from planbus_schemas.errors import PlanbusError

_CARD = "/.well-known/agent-card.json"
_PREFIX = re.compile(r"(/[\w.~-]+)+", re.ASCII)


class Gateways:
    def __init__(self, backend: Backend, read_body: Callable[[Request], Awaitable[bytes]]) -> None:
        self._backend, self._read_body = backend, read_body
        self._served: dict[tuple[str, str], ASGIApp] = {}
        self._lock = asyncio.Lock()

    def routes(self) -> list[routing.Route]:
        paths = ["/mcp/{app}", "/mcp/{app}/", "/a2a/{app}", "/a2a/{app}/{rest:path}"]
        return [routing.Route(path, self) for path in paths]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        protocol, app = scope["path"].split("/")[1], scope["path_params"]["app"]
        try:
            served = self._served.get((protocol, app)) or await self._open(protocol, app)
            body = [await self._read_body(Request(scope, receive))]
        except PlanbusError as error:
            return await refusal(code_of(error), str(error))(scope, receive, send)

        async def receive_again() -> Message:
            return {"type": "http.request", "body": body.pop()} if body else await receive()

        await served(
            dict(scope) | {"path": "/" + unquote(scope["path_params"].get("rest", ""))}, receive_again, send
        )

    async def _open(self, protocol: str, app: str) -> ASGIApp:
        view = await view_of(self._backend.bus, app)
        if not (view.planner if protocol == "a2a" else view.exists):
            raise NotFound(f"No app {preview(app)} is registered{' with a planner' * (protocol == 'a2a')}.")
        async with self._lock:
            if (protocol, app) not in self._served:
                try:
                    await asyncio.to_thread(import_module, f"planbus.gateways.{protocol}")
                except ImportError:
                    raise NotFound(
                        f'This console lacks an extra. Run: pip install "planbus[{protocol}]"'
                    ) from None
                self._served[protocol, app] = await self._mcp(app) if protocol == "mcp" else self._a2a(app)
        return self._served[protocol, app]

    async def _mcp(self, app: str) -> ASGIApp:
        from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

        from planbus.gateways.mcp import McpGateway

        backend, started = self._backend, asyncio.Event()
        server = McpGateway(backend.bus, app, {}, backend.closing).server
        # The console has checked the host, the origin and the size.
        manager = StreamableHTTPSessionManager(server, max_request_body_size=2**62)

        async def run() -> None:
            async with manager.run():
                started.set()
                await backend.closing.wait()
                # Calls look at their runs once a second, and then tell their callers of the stop.
                await asyncio.sleep(1.5)

        backend.tasks.spawn(run())
        await started.wait()
        return manager.handle_request

    def _a2a(self, app: str) -> ASGIApp:
        from a2a.server.routes import create_jsonrpc_routes, create_rest_routes

        from planbus.a2a.parts import as_json
        from planbus.gateways.a2a import A2aGateway, card_of

        async def card(request: Request) -> Response:
            view = await view_of(self._backend.bus, app)
            body = msgspec.json.encode(as_json(card_of(app, view, f"{_origin(request)}/a2a/{app}/")))
            headers = {
                "ETag": f'"{hashlib.sha256(body).hexdigest()[:32]}"',
                "Cache-Control": "private, max-age=60",
            }
            is_known = request.headers.get("if-none-match") == headers["ETag"]
            return (
                Response(None, 304, headers) if is_known else Response(body, 200, headers, "application/json")
            )

        handler = A2aGateway(self._backend.bus, app, self._backend.closing)
        rest = [each for each in create_rest_routes(handler) if isinstance(each, routing.Route)]
        routes = [routing.Route(_CARD, card), *create_jsonrpc_routes(handler, "/"), *rest]
        return routing.Router(routes, redirect_slashes=False)


def _origin(request: Request) -> str:
    """As the caller reached this console. The host has been checked."""
    scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else "http"
    prefix = _PREFIX.fullmatch(request.headers.get("x-forwarded-prefix", "").rstrip("/"))
    return f"{scheme}://{request.headers['host']}{prefix[0] if prefix else ''}"
