"""Checks the host, origin and token of each request, and adds security headers to each response."""

import asyncio
import base64
import hashlib
import logging
import re
from contextlib import suppress
from pathlib import Path

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from planbus.common.text import preview
from planbus.console.credentials import Credentials, require_unexpired
from planbus.console.routing import STATUSES, ApiError, ErrorCode, Refusal, code_of
from planbus.console.settings import Settings
from planbus.console.streams import refusal_event
from planbus.gateways.callers import CALLER, Caller, Unauthorized
from planbus_schemas.errors import NotGranted, PlanbusError, Unreachable

log = logging.getLogger("planbus.console")


def _script_sources() -> str:
    """The page's own files, and by its hash the script that must run where their paths do not resolve."""
    page = (Path(__file__).with_name("page") / "index.html").read_bytes()
    digests = (hashlib.sha256(script).digest() for script in re.findall(rb"<script>(.*?)</script>", page))
    return " ".join(["'self'", *(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)])


# With trusted types required and none allowed, a browser refuses to parse any text as markup or code.
CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; script-src {_script_sources()}; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_SECURITY_HEADERS = [
    (b"content-security-policy", CONTENT_SECURITY_POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
]
# How often the token of a request that is still open is checked again.
_RECHECK_SECONDS = 2.0


def refusal(code: ErrorCode, message: str) -> Response:
    body = msgspec.json.encode(Refusal(ApiError(code, message)))
    headers = {"WWW-Authenticate": "Bearer"} if code == "unauthorized" else {}
    return Response(body, STATUSES[code], headers, "application/json")


class AuthMiddleware:
    """Only the page's own files, which hold no data, are served without a token."""

    def __init__(
        self, app: ASGIApp, settings: Settings, credentials: Credentials, files: frozenset[str]
    ) -> None:
        self.app, self._settings, self._credentials, self._files = app, settings, credentials, files

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Routes match the path as it was sent, since an id may hold an encoded slash.
        scope["path"] = scope["raw_path"].decode("latin-1")
        is_file = scope["path"] in self._files

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = [*message["headers"], *_SECURITY_HEADERS]
                if not any(name == b"cache-control" for name, _ in headers):
                    headers.append((b"cache-control", b"no-cache" if is_file else b"no-store"))
                message = {**message, "headers": headers}
            await send(message)

        headers = Headers(scope=scope)
        if responder := self._check(headers) or (self.app if is_file else None):
            return await responder(scope, receive, send_with_headers)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        try:
            scope[CALLER] = Caller(await self._credentials.identity_of(token))
        except PlanbusError as error:
            # Nobody is known yet, so the message must name no server.
            unknown = "The token cannot be checked now. Try again."
            message = str(error) if isinstance(error, Unauthorized | NotGranted) else unknown
            return await refusal(code_of(error), message)(scope, receive, send_with_headers)
        if scope[CALLER].identity.name is None:
            return await self.app(scope, receive, send_with_headers)
        await self._serve_while_valid(token, scope, receive, send_with_headers)

    async def _serve_while_valid(self, token: str, scope: Scope, receive: Receive, send: Send) -> None:
        """Ends the request, whatever route or protocol it is of, once its token is no longer valid."""
        caller: Caller = scope[CALLER]
        last: Message | None = None

        async def sending(message: Message) -> None:
            nonlocal last
            if not caller.lapsed:
                await send(message)
                last = message

        async def watch() -> PlanbusError:
            error = await self._lapse_of(token, caller)
            caller.lapsed = True
            stop.reschedule(0)
            return error

        try:
            async with asyncio.timeout(None) as stop:
                watcher = asyncio.create_task(watch())
                try:
                    await self.app(scope, receive, sending)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not stop.expired():
                raise
        if not caller.lapsed:
            return
        error = watcher.result()
        if last is None:
            await refusal(code_of(error), str(error))(scope, receive, send)
        elif last["type"] == "http.response.start" or last.get("more_body"):
            # MCP and A2A have no event for it. Their callers find out with their next request.
            event = refusal_event(code_of(error), str(error)) if scope["path"].startswith("/api/") else b""
            await send({"type": "http.response.body", "body": event})

    async def _lapse_of(self, token: str, caller: Caller) -> PlanbusError:
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            try:
                require_unexpired(caller.identity)
                # Streams wait through an outage, during which no token can be revoked.
                with suppress(Unreachable):
                    await self._credentials.identity_of(token)
            except PlanbusError as error:
                return error
            except Exception:
                log.exception("The console failed to check a token again.")
                return PlanbusError("The console failed. Its log says why.")

    def _check(self, headers: Headers) -> Response | None:
        settings, host, origin = self._settings, headers.get("host", ""), headers.get("origin")
        if not settings.knows_host(host):
            fix = "If that name is yours, start the console with --allow-host NAME."
            return refusal("forbidden", f"This console does not answer to the host {preview(host)}. {fix}")
        if origin is not None and not settings.knows_origin(origin, host):
            fix = "Call it from a server. If that is its own address behind a proxy, add --allow-host NAME."
            return refusal(
                "forbidden", f"This console takes no request from pages of {preview(origin)}. {fix}"
            )
        return None
