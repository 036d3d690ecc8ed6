"""What a restore tells others: that it is at work, and how much of the world came from a backup."""

import contextlib

import msgspec
from nats.aio.msg import Msg

from planbus_bus.stores.claims import Claims
from planbus_bus.transport.connection import Connection, Subscription, is_inbox

_CELL = "restored", "world"


async def answering(connection: Connection, subject: str) -> Subscription:
    async def answer(message: Msg) -> None:
        if is_inbox(message.reply):
            await connection.publish(message.reply)

    return await connection.subscribe(subject, answer)


async def note_restore(claims: Claims, revision: int, taken_at: float) -> None:
    version, _ = await claims.get(*_CELL)
    await claims.swap(*_CELL, value=[revision, taken_at], version=version)


async def restored_from(claims: Claims, revision: int) -> float | None:
    """The time of the backup that a revision came from, if it did. What it set off may have run before."""
    with contextlib.suppress(msgspec.ValidationError):
        last, taken_at = msgspec.convert((await claims.get(*_CELL))[1], tuple[int, float])
        return taken_at if revision <= last else None
    return None
