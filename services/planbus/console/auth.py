"""Checks the host, origin and token of each request, and adds security headers to each response."""

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from planbus.common.text import preview
from planbus.console.routing import STATUSES, ApiError, ErrorCode, Refusal
from planbus.console.settings import Settings

# With trusted types required and none allowed, a browser refuses to parse any text as markup or code.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_SECURITY_HEADERS = [
    (b"content-security-policy", CONTENT_SECURITY_POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
]


def refusal(code: ErrorCode, message: str) -> Response:
    body = msgspec.json.encode(Refusal(ApiError(code, message)))
    headers = {"WWW-Authenticate": "Bearer"} if code == "unauthorized" else {}
    return Response(body, STATUSES[code], headers, "application/json")


class AuthMiddleware:
    """Only the page's own files, which hold no data, are served without the token."""

    def __init__(self, app: ASGIApp, settings: Settings, files: frozenset[str]) -> None:
        self._app, self._settings, self._files = app, settings, files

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

        responder = self._check(Headers(scope=scope), is_file) or self._app
        await responder(scope, receive, send_with_headers)

    def _check(self, headers: Headers, is_file: bool) -> Response | None:
        settings, host, origin = self._settings, headers.get("host", ""), headers.get("origin")
        if not settings.knows_host(host):
            fix = "If that name is yours, start the console with --allow-host NAME."
            return refusal("forbidden", f"This console does not answer to the host {preview(host)}. {fix}")
        if origin is not None and not settings.knows_origin(origin, host):
            fix = "Call it from a server. If that is its own address behind a proxy, add --allow-host NAME."
            return refusal(
                "forbidden", f"This console takes no request from pages of {preview(origin)}. {fix}"
            )
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if not is_file and not (scheme.lower() == "bearer" and settings.knows_token(token.strip())):
            return refusal(
                "unauthorized",
                "The token is missing or wrong. Send `Authorization: Bearer TOKEN`, with "
                "PLANBUS_CONSOLE_TOKEN or the token that the console printed when it started.",
            )
        return None
