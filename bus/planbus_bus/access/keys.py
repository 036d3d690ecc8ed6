"""nkeys: a user signs the server's challenge with a seed, and the server knows only the public key."""

import base64
import binascii
import re
import secrets
from dataclasses import dataclass, field
from typing import Any

_SEED = re.compile(rb"\bSU[A-Z2-7]{56}\b")


def _nkeys() -> Any:
    import nkeys  # type: ignore[import-untyped]

    return nkeys


@dataclass(frozen=True)
class Key:
    seed: bytes = field(repr=False)

    @classmethod
    def new(cls) -> "Key":
        nkeys = _nkeys()
        return cls(nkeys.encode_seed(secrets.token_bytes(32), nkeys.PREFIX_BYTE_USER))

    @classmethod
    def find_in(cls, text: bytes) -> "Key | None":
        """The user's seed in a file, unless its checksum is wrong."""
        if not (found := _SEED.search(text)):
            return None
        raw = base64.b32decode(found[0] + b"======")
        return cls(found[0]) if binascii.crc_hqx(raw[:-2], 0) == int.from_bytes(raw[-2:], "little") else None

    @property
    def public(self) -> str:
        return str(_nkeys().from_seed(self.seed).public_key.decode())

    def sign(self, challenge: str) -> bytes:
        return base64.b64encode(_nkeys().from_seed(self.seed).sign(challenge.encode()))
