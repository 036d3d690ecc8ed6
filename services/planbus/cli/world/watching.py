"""`watch`."""

import asyncio
from contextlib import aclosing

from planbus.cli import output
from planbus.cli.values import text_of
from planbus.cli.world import wording
from planbus.cli.world.reads import reader_left
from planbus.cli.world.target import Opened
from planbus.insight import display

_POLL_SECONDS = 0.25


async def watch(opened: Opened, prefix: str, after: int | None, limit: int | None) -> None:
    # Refuses a future revision, which would hide every write until then.
    await opened.world._moment(after)
    printing = asyncio.ensure_future(_print(opened, text_of(prefix), after, limit))
    try:
        while not (printing.done() or reader_left()):
            await asyncio.wait([printing], timeout=_POLL_SECONDS)
    finally:
        printing.cancel()
        await asyncio.wait([printing])
    if not printing.cancelled():
        printing.result()


async def _print(opened: Opened, prefix: str, after: int | None, limit: int | None) -> None:
    count = 0
    async with aclosing(opened.world.watch(prefix, after=after)) as facts:
        async for fact in facts:
            if opened.json:
                output.emit_json(fact, indent=None)
            else:
                output.emit(
                    f"{fact.revision}  {display.local_time(fact.at)}  {wording.name(fact.key)} = "
                    f"{wording.value(fact)}  version {fact.version} by {wording.name(fact.author)}"
                )
            if (count := count + 1) == limit:
                return
