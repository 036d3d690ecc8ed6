"""Where a connection goes, and with which credentials."""

import itertools
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote

from planbus_bus.access.login import Login
from planbus_schemas.errors import BadInput

_URL = re.compile(r"(\w+://)?(?:(.*)@)?(.*)", re.DOTALL)


@dataclass(frozen=True)
class Address:
    """`url` may list several servers, separated by commas. `domain` is the JetStream domain."""

    url: str
    token: str | None = field(default=None, repr=False)
    login: Login = field(default_factory=Login, repr=False)
    domain: str | None = None

    def __post_init__(self) -> None:
        if self.domain and not re.fullmatch(r"[^\s.*>]{1,255}", self.domain):
            raise BadInput(
                f"PLANBUS_JS_DOMAIN is {self.domain!r:.100}, and a domain has no dot, space, * or >. "
                "Give the `domain` in the `jetstream` block of the server that stores the streams."
            )
        if _has_comma_in_credentials(self.urls):
            # Part of the secret would be taken for a host, which is looked up and named in errors.
            raise BadInput(
                "The NATS URL seems to have a comma in its password or token, and a comma separates servers. "
                "Write it as %2C, or begin each server's URL with its scheme, such as nats://."
            )
        if any(url.startswith(("ws://", "wss://")) for url in self.urls) and not find_spec("aiohttp"):
            raise BadInput(
                f"{self} needs the `websocket` extra of planbus. Install it, or use a nats:// URL."
            )

    @property
    def urls(self) -> list[str]:
        return [url.strip() for url in self.url.split(",")]

    def __str__(self) -> str:
        return ",".join(without_credentials(url) for url in self.urls)

    __repr__ = __str__

    def options(self, url: str) -> dict[str, Any]:
        """The credentials for one of the URLs. nats-py would not percent-decode those in it."""
        if (given := _parts(url)[1]) is None:
            return {"token": self.token, **self.login.options()}
        user, colon, password = given.partition(":")
        found = {"user": unquote(user), "password": unquote(password)} if colon else {"token": unquote(user)}
        return self.login.options() | found


def _parts(url: str) -> tuple[str, str | None, str]:
    match = _URL.fullmatch(url)
    assert match
    return match[1] or "", match[2], match[3]


def _has_comma_in_credentials(urls: list[str]) -> bool:
    return any(
        "@" in url and "://" not in url and ("://" in before or "@" not in before)
        for before, url in itertools.pairwise(urls)
    )


def without_credentials(url: str) -> str:
    scheme, _, host = _parts(url)
    return scheme + host


def with_host(url: str, host: str) -> str:
    return url.removesuffix(_parts(url)[2]) + host
