"""Streamed text. Each piece is published, and the text so far is stored now and then, for late readers."""

from collections.abc import AsyncIterator

from planbus_bus.encoding.codec import MalformedMessage, UnsupportedVersion, encode_inline
from planbus_bus.stores.component import Component
from planbus_bus.subjects import token
from planbus_schemas.messages import Envelope, Streamed

#: Text is stored in segments of this many characters, so that only the last one is ever written again.
SEGMENT = 8_000


class Texts(Component):
    area = "claim"

    async def store(self, envelope: Envelope) -> None:
        """The payload is one segment, from its start."""
        piece = envelope.payload
        assert isinstance(piece, Streamed)
        key = envelope.sender, envelope.run_id or "", piece.request, str(piece.offset // SEGMENT)
        await self._js.store(self._subjects.of("claim.text", *key), encode_inline(envelope))

    async def read(self, run_id: str, after: int) -> AsyncIterator[tuple[int, Streamed]]:
        """Each segment with a position to go on from. One that is written again has a later position."""
        subject = f"{self._subjects.of('claim.text')}.*.{token(run_id)}.>"
        async for stored in self._js.read_sparse(self._stream, subject, after):
            try:
                piece = (await self._codec.decode(stored.data, Envelope)).payload
                if not isinstance(piece, Streamed):
                    raise MalformedMessage("it is no streamed text")
                yield stored.seq, piece
            except (MalformedMessage, UnsupportedVersion) as error:
                self._dead_letters.skip(stored, str(error))
