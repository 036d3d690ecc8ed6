"""What a router's background loops share."""

import asyncio
import contextlib
import logging
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

from planbus_bus.subjects import PARTITIONS
from planbus_schemas.errors import PlanbusError

T = TypeVar("T")
R = TypeVar("R")


def partition_for(name: str) -> int:
    """The partition whose preferred router does the background work on a run or a trigger."""
    return zlib.crc32(name.encode()) % PARTITIONS


@contextlib.contextmanager
def retried(log: logging.Logger, what: str) -> Iterator[None]:
    """For one pass of a loop. It logs any error, since nothing restarts a loop that has raised."""
    try:
        yield
    except Exception as error:
        is_bug = not isinstance(error, PlanbusError)
        log.warning("%s failed and will be retried: %s", what, error, exc_info=is_bug)


async def concurrently(work: Callable[[T], Awaitable[R]], items: Iterable[T], at_once: int) -> list[R]:
    """The results, in no particular order. The first error cancels the rest."""
    remaining, results = iter(items), list[R]()

    async def worker() -> None:
        for item in remaining:
            results.append(await work(item))

    workers = [asyncio.ensure_future(worker()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for each in workers:
            each.cancel()
    return results
