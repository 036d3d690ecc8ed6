"""Named tokens: one cell each among the claims, which only routers and admins may write.

A token is 256 random bits, so its SHA-256 gives nothing away, and needs neither a salt nor a slow hash.
"""

import hashlib
import re
import secrets
import time

import msgspec

from planbus_bus.access.identity import Identity
from planbus_bus.encoding.codec import DECODE_ERRORS
from planbus_bus.stores.claims import Claims
from planbus_bus.stores.component import Component, Context
from planbus_bus.transport.api import Stored

_PREFIX = "pbt_"
_SECRET = re.compile(rf"{_PREFIX}[0-9a-f]{{64}}")
_ID_LENGTH = 12


class Token(msgspec.Struct, frozen=True, kw_only=True):
    #: The start of its hash, by which it is listed and revoked.
    id: str
    identity: Identity
    created_at: float
    created_by: str


def is_token(text: str) -> bool:
    return _SECRET.fullmatch(text) is not None


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


class Tokens(Component):
    area = "claim"

    def __init__(self, context: Context, claims: Claims) -> None:
        super().__init__(context)
        self._claims = claims

    async def require_rights(self) -> None:
        await self._connection.require(self._subjects.of("claim.token", "TOKEN"))

    async def create(self, identity: Identity, by: str) -> tuple[str, Token]:
        """Returns the secret, which is stored nowhere."""
        await self.require_rights()
        hashed = _hash(secret := _PREFIX + secrets.token_hex(32))
        token = Token(id=hashed[:_ID_LENGTH], identity=identity, created_at=time.time(), created_by=by)
        await self._claims.swap("token", hashed, value=token, version=0)
        return secret, token

    async def find(self, secret: str) -> Token | None:
        """Even if it has expired. The stream's leader answers, so a revoked one is never found."""
        stored = await self._js.last(self._stream, self._subjects.of("claim.token", _hash(secret)))
        return self._open(stored) if stored else None

    async def all(self) -> dict[str, Token]:
        """By hash, oldest first."""
        stored = self._js.read(self._stream, self._subjects.under("claim.token"))
        return {it.subject.rpartition(".")[2]: token async for it in stored if (token := self._open(it))}

    async def revoke(self, hashed: str) -> None:
        """A purge, which also works when storage is full."""
        await self.require_rights()
        await self._claims.remove("token", hashed)

    def _open(self, stored: Stored) -> Token | None:
        cell = self._claims.decode_cell(stored)
        try:
            return msgspec.convert(cell and cell.value, Token | None)
        except DECODE_ERRORS as error:
            self._dead_letters.skip(stored, f"it is not a token: {error}")
            return None
