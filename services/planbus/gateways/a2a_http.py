"""An A2A agent's routes: its card, and the SDK's two bindings."""

import asyncio
import hashlib
import re
from collections.abc import Awaitable, Callable
from urllib.parse import unquote

import msgspec
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.response_helpers import build_error_response
from a2a.server.routes import create_jsonrpc_routes, create_rest_routes
from a2a.server.routes.common import DefaultServerCallContextBuilder
from a2a.utils.constants import A2A_JSON_MEDIA_TYPE, VERSION_HEADER
from a2a.utils.errors import ContentTypeNotSupportedError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from planbus.a2a.parts import as_json
from planbus.gateways.a2a import HAS_LEFT, A2aGateway, card_of
from planbus.gateways.callers import CALLER
from planbus.gateways.common import view_of
from planbus_bus.bus import Bus

_Endpoint = Callable[[Request], Awaitable[Response]]
_PREFIX = re.compile(r"(/[\w.~-]+)+", re.ASCII)


def a2a_app(bus: Bus, app: str, closing: asyncio.Event) -> ASGIApp:
    """It takes the path below the agent's URL, as it was sent."""

    async def card(request: Request) -> Response:
        url = f"{_origin(request)}/a2a/{app}/"
        body = msgspec.json.encode(as_json(card_of(app, await view_of(bus, app), url)))
        headers = {
            "ETag": f'"{hashlib.sha256(body).hexdigest()[:32]}"',
            "Cache-Control": "private, max-age=60",
        }
        is_known = request.headers.get("if-none-match") == headers["ETag"]
        return Response(None, 304, headers) if is_known else Response(body, 200, headers, "application/json")

    handler, contexts = A2aGateway(bus, app, closing), _Contexts()
    (rpc,) = create_jsonrpc_routes(handler, "/", context_builder=contexts)
    rest = [each for each in create_rest_routes(handler, contexts) if isinstance(each, Route)]
    routes = [
        Route("/.well-known/agent-card.json", card),
        Route("/", _json_rpc(rpc.endpoint), methods=["POST"]),
        *(Route(each.path, _rest(each.endpoint), methods=each.methods) for each in rest),
    ]
    router = Router(routes, redirect_slashes=False)

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        # The card's URL ends in a slash, and some clients add another. An id's own slash stays escaped.
        path = unquote(re.sub("%(?=2[5Ff])", "%25", scope["path"].lstrip("/")))
        await router(dict(scope) | {"path": f"/{path}"}, receive, send)

    return serve


class _Contexts(DefaultServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        context = super().build(request)
        context.state["headers"].setdefault(
            VERSION_HEADER.lower(), request.query_params.get(VERSION_HEADER, "")
        )
        context.state[HAS_LEFT] = request.is_disconnected
        context.state[CALLER] = request.scope[CALLER]
        return context


def _json_rpc(endpoint: _Endpoint) -> _Endpoint:
    async def serve(request: Request) -> Response:
        if "json" in request.headers.get("content-type", "json").lower():
            return await endpoint(request)
        error = ContentTypeNotSupportedError("Send the request with `Content-Type: application/json`.")
        return JSONResponse(build_error_response(None, error))

    return serve


def _rest(endpoint: _Endpoint) -> _Endpoint:
    async def serve(request: Request) -> Response:
        request.path_params.update({name: unquote(value) for name, value in request.path_params.items()})
        response = await endpoint(request)
        # Clients of A2A 1.0.0 know only plain JSON. The SDK answers as 1.0.1 prefers.
        named = request.headers.get("accept", "") + request.headers.get("content-type", "")
        if response.media_type == A2A_JSON_MEDIA_TYPE and A2A_JSON_MEDIA_TYPE not in named:
            response.headers["content-type"] = "application/json"
        return response

    return serve


def _origin(request: Request) -> str:
    """As the caller reached this console. The host has been checked."""
    scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else "http"
    prefix = _PREFIX.fullmatch(request.headers.get("x-forwarded-prefix", "").rstrip("/"))
    return f"{scheme}://{request.headers['host']}{prefix[0] if prefix else ''}"
