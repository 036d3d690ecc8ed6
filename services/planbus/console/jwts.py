"""Verifies JWTs with their issuer's keys, which it finds by OpenID Connect discovery.

PyJWT's own client of keys is not used: it blocks, and while the issuer fails it asks again for every JWT.
"""

import asyncio
import http.client
import json
import logging
import math
import time
import urllib.request
from collections.abc import Callable
from typing import Any

import jwt

from planbus.common.text import preview, printable
from planbus.console.issuer import Issuer, is_loopback, secure_url
from planbus.gateways.callers import Unauthorized
from planbus_bus.access.identity import Identity
from planbus_schemas.errors import Unreachable

log = logging.getLogger("planbus.console")

_ALGORITHMS = [*(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA"]
#: Keys are fetched again at this age, and outlast an outage of the issuer up to the second.
FRESH_SECONDS, USABLE_SECONDS = 300, 3600
#: The least time between two fetches, whatever their cause and outcome.
PAUSE_SECONDS = 10
_FETCH_SECONDS, _MAX_DOCUMENT_BYTES = 5, 1 << 20
# For an issuer whose clock is ahead. The expiry is checked again with none.
_LEEWAY_SECONDS = 30

_FETCH_ERRORS = OSError, TypeError, ValueError, RecursionError, http.client.HTTPException, jwt.PyJWTError

_Keys = dict[str | None, jwt.PyJWK]


class JwtVerifier:
    def __init__(self, issuer: Issuer, clock: Callable[[], float] = time.monotonic) -> None:
        self._issuer, self._clock = issuer, clock
        self._keys: _Keys = {}
        self._fetched_at = self._tried_at = -math.inf
        self._fetch: asyncio.Task[None] | None = None

    async def identity_of(self, token: str) -> Identity:
        issuer = self._issuer
        try:
            header = jwt.get_unverified_header(token)
            if header.get("alg") not in _ALGORITHMS:
                raise jwt.InvalidAlgorithmError(f"Its algorithm must be one of {', '.join(_ALGORITHMS)}")
            claims = jwt.decode(
                token,
                await self._key(header.get("kid")),
                _ALGORITHMS,
                options={"require": ["iss", "aud", "exp"], "enforce_minimum_key_length": True},
                audience=issuer.audience,
                issuer=issuer.issuer,
                leeway=_LEEWAY_SECONDS,
            )
        except (jwt.PyJWTError, RecursionError, OverflowError) as error:
            raise Unauthorized(f"The JWT is refused: {printable(str(error), 200).rstrip('.')}.") from None
        return issuer.identity_of(claims)

    async def _key(self, key_id: str | None) -> jwt.PyJWK:
        now = self._clock()
        is_known = key_id in self._keys and now - self._fetched_at < USABLE_SECONDS
        is_due = not is_known or now - self._fetched_at >= FRESH_SECONDS
        if is_due and now - self._tried_at >= PAUSE_SECONDS:
            self._tried_at, self._fetch = now, asyncio.create_task(self._refresh())
        if self._fetch and not is_known:
            await asyncio.shield(self._fetch)
        if self._clock() - self._fetched_at >= USABLE_SECONDS:
            raise Unreachable("The console cannot fetch the issuer's keys. Its log says why.")
        if (key := self._keys.get(key_id)) is None:
            raise Unauthorized(f"The JWT is refused: the issuer has no key {preview(key_id)}.")
        return key

    async def _refresh(self) -> None:
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                self._keys = await asyncio.to_thread(_fetch_keys, self._issuer.issuer)
            self._fetched_at = self._clock()
        except _FETCH_ERRORS as error:
            cause = printable(str(error), 300) or "it does not answer"
            log.warning("Cannot fetch the keys of %s: %s", self._issuer.issuer, cause)


def _fetch_keys(issuer: str) -> _Keys:
    found = _fetch(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
    if found.get("issuer") != issuer:
        raise ValueError(f"it calls itself {preview(found.get('issuer'))}. Give exactly that as `issuer`")
    keys = jwt.PyJWKSet.from_dict(_fetch(secure_url(str(found.get("jwks_uri")))))
    signing = (
        key for key in keys if key.public_key_use in (None, "sig") and key.algorithm_name in _ALGORITHMS
    )
    return {key.key_id: key for key in signing}


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect could lead from https to http."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def _fetch(url: str) -> dict[str, Any]:
    proxies = urllib.request.ProxyHandler({} if is_loopback(url) else None)
    request = urllib.request.Request(url, headers={"Accept": "application/json", "User-Agent": "planbus"})
    with urllib.request.build_opener(proxies, _NoRedirects).open(request, timeout=_FETCH_SECONDS) as response:
        document = json.loads(response.read(_MAX_DOCUMENT_BYTES))
    if not isinstance(document, dict):
        raise ValueError(f"{url} has no JSON object")
    return document
