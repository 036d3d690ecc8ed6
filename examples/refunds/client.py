"""Asks for a refund, and waits through its approval: python client.py TENANT ORDER USD"""

import asyncio
import sys

import planbus


async def main(tenant: str, order: str, usd: str) -> None:
    async with planbus.connect() as client:
        given = {"order": int(order), "usd": int(usd)}
        run = await client.submit("Refund an order", app="refunds", input=given, principal={"tenant": tenant})
        outcome = await run.result()
        print(f"{run.id}: {outcome.error.message if outcome.error else outcome.answer}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
