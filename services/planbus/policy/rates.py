"""Enforces a policy's `rate` over all the processes that serve a pool."""

import asyncio
import random
import time

from planbus_bus.stores.claims import Claims

_RESERVE_SECONDS = 2.0


async def wait_for_rate(claims: Claims, pool: str, rate: float) -> float | None:
    """Returns None at the time to start, or else the seconds after which to ask again.

    Processes reserve their starts, 1/rate seconds apart, in one cell for each rate. They reserve only a
    little ahead, or waiting calls would fill the slots and a cancel would waste starts.
    """
    cell = "rate", pool, repr(rate)
    while True:
        version, last = await claims.get(*cell)
        start = max(now := time.time(), (last or 0.0) + 1 / rate)
        if start - now > _RESERVE_SECONDS:
            # The pause keeps a long backlog from being redelivered in a tight loop.
            await asyncio.sleep(0.1)
            return start - now - _RESERVE_SECONDS * random.uniform(0.25, 1)
        if await claims.swap(*cell, value=start, version=version):
            await asyncio.sleep(start - time.time())
            return None
