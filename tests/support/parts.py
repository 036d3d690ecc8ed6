"""Pieces for tests that play one side of the bus by hand."""

import asyncio
import secrets
from contextlib import asynccontextmanager

from planbus_bus.bus import open_bus
from planbus_schemas.messages import wrap


def a_bus():
    return open_bus(None, None, name="test", retry_timeout=20)


def envelope(payload, *, sender="client", to="router", run_id="r", id=None):
    return wrap(payload, id=id or secrets.token_hex(8), sender=sender, to=to, trace_id="t", run_id=run_id)


async def stored(bus, area):
    subject = bus.subjects.under("part" if area == "inbox" else area)
    return [each async for each in bus.js.read(bus.subjects.stream(area), subject)]


@asynccontextmanager
async def pulling(make):
    """Starts the queues that `make(deliver)` gives, and yields a function that takes the next delivery."""
    deliveries = asyncio.Queue()
    made = make(deliveries.put_nowait)
    queues = made if isinstance(made, list) else [made]
    for queue in queues:
        await queue.start()
    try:
        yield lambda: asyncio.wait_for(deliveries.get(), 30)
    finally:
        for queue in queues:
            await queue.close()
