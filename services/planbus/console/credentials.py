"""Finds whose a bearer token is: the operator's, a named one, or a JWT."""

import time
from typing import TYPE_CHECKING

from planbus.console.settings import Settings
from planbus.gateways.callers import Caller, Unauthorized
from planbus_bus.access.identity import Identity
from planbus_bus.bus import Bus
from planbus_bus.stores.tokens import is_token

if TYPE_CHECKING:
    from planbus.console.jwts import JwtVerifier

# A revoked token still works for this long.
_CACHE_SECONDS = 1.0


class Credentials:
    def __init__(self, settings: Settings, bus: Bus) -> None:
        self._settings, self._bus = settings, bus
        self._cache: dict[str, Identity] = {}
        self._cached_at = 0.0
        self._jwts: JwtVerifier | None = None
        if settings.issuer:
            # Only a console that has an issuer needs PyJWT.
            from planbus.console import jwts

            self._jwts = jwts.JwtVerifier(settings.issuer)

    async def identity_of(self, token: str) -> Identity:
        """Raises Unauthorized, NotGranted for a JWT that allows nothing, or Unreachable if it cannot tell."""
        identity = None
        if self._settings.knows_token(token):
            return Caller.unnamed().identity
        if is_token(token):
            identity = await self._named(token)
        elif self._jwts and token.isascii() and token.count(".") == 2:
            identity = await self._jwts.identity_of(token)
        if identity is None:
            raise Unauthorized(
                "The token is missing, wrong or revoked. Send `Authorization: Bearer TOKEN`, with one from "
                "`planbus tokens create`, PLANBUS_CONSOLE_TOKEN or the one that the console printed."
            )
        require_unexpired(identity)
        return identity

    async def _named(self, secret: str) -> Identity | None:
        if (now := time.monotonic()) - self._cached_at > _CACHE_SECONDS:
            self._cache, self._cached_at = {}, now
        # A slow read fills the cache that it began with, and so cannot bring a revoked token back.
        cache = self._cache
        if secret not in cache and (token := await self._bus.tokens.find(secret)):
            cache[secret] = token.identity
        return cache.get(secret)


def require_unexpired(identity: Identity) -> None:
    if identity.expires_at is not None and identity.expires_at <= time.time():
        raise Unauthorized("The token has expired. Get a new one.")
