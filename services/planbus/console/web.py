"""The routes and the page's files, as an ASGI application."""

import hashlib
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import unquote

import msgspec
from starlette import routing
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp

from planbus.console.auth import AuthMiddleware, refusal
from planbus.console.backend import Backend
from planbus.console.credentials import Credentials
from planbus.console.gateways import Gateways
from planbus.console.openapi import ROUTES
from planbus.console.routing import STABLE, PreconditionFailed, Route, TooLarge, code_of
from planbus.console.settings import Settings
from planbus.console.streams import EventStream
from planbus.gateways.callers import CALLER
from planbus.gateways.reach import thread_meant
from planbus_schemas.errors import PlanbusError
from planbus_schemas.plans import Limits

log = logging.getLogger("planbus.console")

_PAGE = Path(__file__).with_name("page")
# Not the system's MIME table, which may list a script as plain text.
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_MAX_BODY_BYTES = Limits().value_bytes
_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]

_Endpoint = Callable[[Request], Awaitable[Response]]


def application(settings: Settings, backend: Backend) -> ASGIApp:
    files = {
        "/" + path.relative_to(_PAGE).as_posix().removesuffix("index.html"): _file(path)
        for path in _PAGE.rglob("*")
        if path.suffix in _TYPES
    }
    paths: dict[str, dict[str, Route]] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method] = route
    routes = [routing.Route(path, _endpoint(backend, each), methods=_METHODS) for path, each in paths.items()]
    routes += [routing.Route(path, endpoint) for path, endpoint in files.items()]
    routes += Gateways(backend, _body).routes()
    not_found = refusal("not_found", f"There is no such route. {STABLE}/openapi.json lists them.")
    router = routing.Router(routes, redirect_slashes=False, default=not_found)
    return AuthMiddleware(router, settings, Credentials(settings, backend.bus), frozenset(files))


def _file(path: Path) -> _Endpoint:
    content = path.read_bytes()
    headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}

    async def endpoint(request: Request) -> Response:
        if request.headers.get("if-none-match") == headers["ETag"]:
            return Response(None, 304, headers)
        return Response(content, 200, headers, _TYPES[path.suffix])

    return endpoint


def _endpoint(backend: Backend, methods: dict[str, Route]) -> _Endpoint:
    async def endpoint(request: Request) -> Response:
        if (route := methods.get(request.method)) is None:
            response = refusal("method_not_allowed", f"This route takes {' or '.join(methods)}.")
            response.headers["Allow"] = ", ".join(methods)
            return response
        caller = request.scope[CALLER]
        try:
            route.access.require(caller.identity)
            return await _respond(backend.serving(caller), route, request)
        except PlanbusError as error:
            response = refusal(code_of(error), caller.told(error))
            return _tagged(response, error.version if isinstance(error, PreconditionFailed) else None)
        except ClientDisconnect:
            return refusal("bad_input", "The body was cut short.")
        except Exception:
            log.exception("The console failed to answer %s %s.", route.method, route.path)
            return refusal("internal", "The console failed. Its log says why.")

    return endpoint


async def _respond(backend: Backend, route: Route, request: Request) -> Response:
    # Repeated headers are joined, so that a second condition cannot go unnoticed.
    headers = {name: ", ".join(request.headers.getlist(name)) for name in set(request.headers)}
    if not headers.get("last-event-id"):
        headers.pop("last-event-id", None)
    texts = {
        # No id contains a space. The page puts one before "." or "..", which a URL path cannot otherwise
        # hold.
        "path": {name: unquote(text).strip(" ") for name, text in request.path_params.items()},
        "query": dict(request.query_params),
        "header": headers,
    }
    arguments = route.arguments(texts, await _body(request) if route.body else b"")
    if "run" in arguments:
        arguments["run"] = await backend.reached(arguments["run"])
    if "thread" in arguments:
        arguments["thread"] = await thread_meant(backend.bus, backend.caller, arguments["thread"])
    result = route.function(backend, **arguments)
    if route.streams:
        await anext(result)
        return EventStream(result, backend.closing)
    if (document := await result) is None:
        return Response(None, route.status)
    document, version = document if route.versioned else (document, None)
    return _tagged(Response(msgspec.json.encode(document), route.status, None, "application/json"), version)


def _tagged(response: Response, version: int | None) -> Response:
    if version is not None:
        response.headers["ETag"] = f'"{version}"'
    return response


async def _body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    return bytes(body)


def _check_size(size: int) -> None:
    if size > _MAX_BODY_BYTES:
        raise TooLarge(f"The body is over {_MAX_BODY_BYTES >> 20} MiB. Pass the path of a file instead.")
