"""Approves each tenant's small refunds, and denies the others."""

import asyncio

import planbus

SMALL = {"acme": 100, "trial": 10}


async def main() -> None:
    async with planbus.connect() as client:
        async for question in client.questions():
            if question.kind != "approval" or question.tool != "refund":
                continue
            run = client.run(question.run_id)
            try:
                most = SMALL.get((await run.status()).principal.get("tenant"), 0)
                if question.args["usd"] <= most:
                    await run.approve(question, by="refund-desk")
                else:
                    await run.deny(question, by="refund-desk", reason=f"over {most} USD")
            except planbus.PlanbusError as error:
                # Somebody else has settled it, or the run was cancelled.
                print(error)


if __name__ == "__main__":
    asyncio.run(main())
