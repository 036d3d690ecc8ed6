"""`/mcp/APP` and `/a2a/APP/`. Each SDK is imported when it is first asked for."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib import import_module

from starlette import routing
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from planbus.common.json_values import compact
from planbus.common.text import preview
from planbus.console.access import CLIENT
from planbus.console.auth import refusal
from planbus.console.backend import Backend
from planbus.console.routing import NotFound, code_of
from planbus.gateways.callers import CALLER, Caller
from planbus.gateways.common import view_of
from planbus_schemas.errors import PlanbusError

_MODULES = {"mcp": "planbus.gateways.mcp", "a2a": "planbus.gateways.a2a_http"}


class Gateways:
    #: For every tool and method. A caller sees only the runs of its own principal, which only a client has.
    access = CLIENT

    def __init__(self, backend: Backend, read_body: Callable[[Request], Awaitable[bytes]]) -> None:
        self._backend, self._read_body = backend, read_body
        self._served: dict[tuple[str, str], ASGIApp] = {}
        self._lock = asyncio.Lock()

    def routes(self) -> list[routing.Route]:
        paths = ["/mcp/{app}", "/mcp/{app}/", "/a2a/{app}", "/a2a/{app}/{rest:path}"]
        return [routing.Route(path, self) for path in paths]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        protocol, app = scope["path"].split("/")[1], scope["path_params"]["app"]
        caller: Caller = scope[CALLER]
        try:
            self.access.require(caller.identity)
            caller.require_app(app)
            served = self._served.get((protocol, app)) or await self._open(protocol, app)
            body = [await self._read_body(Request(scope, receive))]
        except PlanbusError as error:
            return await refusal(code_of(error), caller.told(error))(scope, receive, send)

        async def receive_again() -> Message:
            return {"type": "http.request", "body": body.pop()} if body else await receive()

        await served(dict(scope) | {"path": "/" + scope["path_params"].get("rest", "")}, receive_again, send)

    async def _open(self, protocol: str, app: str) -> ASGIApp:
        view = await view_of(self._backend.bus, app)
        if not (view.planner if protocol == "a2a" else view.exists):
            raise NotFound(f"No app {preview(app)} is registered{' with a planner' * (protocol == 'a2a')}.")
        async with self._lock:
            if (protocol, app) not in self._served:
                try:
                    await asyncio.to_thread(import_module, _MODULES[protocol])
                except ImportError:
                    raise NotFound(
                        f'This console lacks an extra. Run: pip install "planbus[{protocol}]"'
                    ) from None
                self._served[protocol, app] = await self._mcp(app) if protocol == "mcp" else self._a2a(app)
        return self._served[protocol, app]

    async def _mcp(self, app: str) -> ASGIApp:
        from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
        from mcp.server.auth.provider import AccessToken
        from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

        from planbus.gateways.mcp import McpGateway

        backend, started = self._backend, asyncio.Event()
        server = McpGateway(backend.bus, app, None, backend.closing).server
        # The console has checked the host, the origin and the size.
        manager = StreamableHTTPSessionManager(server, max_request_body_size=2**62)

        async def run() -> None:
            async with manager.run():
                started.set()
                await backend.closing.wait()
                # Calls look at their runs once a second, and then tell their callers of the stop.
                await asyncio.sleep(1.5)

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            # The SDK lets only the user who began a session use it. A renewed token is the same user's.
            identity = scope[CALLER].identity
            user = AccessToken(token="", client_id=compact([identity.tenant, identity.name]), scopes=[])
            await manager.handle_request(dict(scope) | {"user": AuthenticatedUser(user)}, receive, send)

        backend.tasks.spawn(run())
        await started.wait()
        return serve

    def _a2a(self, app: str) -> ASGIApp:
        from planbus.gateways.a2a_http import a2a_app

        return a2a_app(self._backend.bus, app, self._backend.closing)
