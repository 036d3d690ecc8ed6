"""The console's address, token, issuer and hosts. It imports no extra, so mistakes are reported at once."""

import errno
import ipaddress
import os
import re
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec

from planbus.console.issuer import Issuer, load_issuer
from planbus.hosting.health import host_and_port
from planbus_schemas.errors import BadInput

DEFAULT_ADDRESS = "127.0.0.1:8420"
INSTALL = 'Run: pip install "planbus[console]"'
_TOKEN, _ISSUER = "PLANBUS_CONSOLE_TOKEN", "PLANBUS_CONSOLE_ISSUER"
_LOOPBACK = frozenset(("localhost", "127.0.0.1", "[::1]"))
_AUTHORITY = re.compile(r"(\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(:[0-9]{1,5})?")


def installed() -> bool:
    return all(map(find_spec, ("starlette", "uvicorn")))


@dataclass(frozen=True)
class Settings:
    listener: socket.socket
    token: str = field(repr=False)
    generated: bool
    #: The host as a browser on this machine would name it.
    host: str
    #: Each as NAME or NAME:PORT.
    allowed: frozenset[str]
    issuer: Issuer | None

    @property
    def link(self) -> str:
        """A token that the operator chose stays out of logs. A fragment is sent to no server."""
        link = f"http://{self.host}:{self.listener.getsockname()[1]}/"
        return f"{link}#token={self.token}" if self.generated else link

    def knows_host(self, host: str) -> bool:
        """Against DNS rebinding: pages from an unknown name that resolves here would count as our own."""
        found = _AUTHORITY.fullmatch(host := host.lower())
        return bool(found and {found[1], host} & {*_LOOPBACK, self.host, *self.allowed})

    def knows_origin(self, origin: str, host: str) -> bool:
        """A proxy may have replaced the Host that the browser sent."""
        scheme, _, authority = origin.lower().partition("://")
        return scheme in ("http", "https") and authority in {host.lower(), *self.allowed}

    def knows_token(self, token: str) -> bool:
        return secrets.compare_digest(token.encode(), self.token.encode())


def settings_for(listen: str | None, allowed: Sequence[str], *, any_port: bool = False) -> Settings:
    """Binds the socket. With `any_port`, a free port is used if the default one is taken."""
    if not installed():
        raise BadInput(f"The console needs starlette and uvicorn. {INSTALL}")
    for name in allowed:
        if not _AUTHORITY.fullmatch(name.lower()):
            raise BadInput(
                f"--allow-host is {name!r:.200}. Give one name as browsers use it, with no scheme, path or "
                "wildcard: console.example.com, or console.example.com:8443."
            )
    token = os.environ.get(_TOKEN, "").strip()
    if token and not re.fullmatch(r"[!-~]{16,512}", token):
        raise BadInput(
            f"{_TOKEN} must be 16 to 512 ASCII characters, with no spaces. "
            "Make one with `openssl rand -hex 24`, or unset it to have one generated."
        )
    issuer = load_issuer(file) if (file := os.environ.get(_ISSUER)) else None
    if issuer and not all(map(find_spec, ("jwt", "cryptography"))):
        raise BadInput(f"{_ISSUER} needs PyJWT and cryptography. {INSTALL}")
    host, port = host_and_port(address := listen or DEFAULT_ADDRESS, "--listen", lowest=0)
    try:
        try:
            listener = _bind(host, port)
        except OSError as error:
            if not (any_port and not listen and error.errno == errno.EADDRINUSE):
                raise
            listener = _bind(host, 0)
    except (OSError, TypeError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise BadInput(
            f"Cannot serve the console at {address} ({cause}). Give --listen a free port on a local address."
        ) from None
    names = frozenset(name.lower() for name in allowed)
    return Settings(
        listener, token or secrets.token_urlsafe(24), not token, _for_browsers(host), names, issuer
    )


def _bind(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def _for_browsers(host: str) -> str:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower()
    if address.version == 6:
        return "[::1]" if address.is_unspecified else f"[{address}]"
    return "127.0.0.1" if address.is_unspecified else str(address)
