"""Settles the approvals of refunds, on the word of a named agent, and broadcasts each refusal."""

import asyncio

import planbus


async def risk(usd: float) -> str:
    return "low" if usd <= 50 else "high"


async def main() -> None:
    # `risk` could as well be served by other processes, in any number and any language.
    async with planbus.connect(author="approver") as client, client.serve("risk", risk):
        async for question in client.questions():
            if question.kind != "approval" or question.tool != "refund":
                continue
            run = client.run(question.run_id)
            try:
                trace_id = (await run.status()).trace_id
                if (await client.request("risk", question.args, trace_id=trace_id)).value == "low":
                    await run.approve(question, by="approver")
                else:
                    await run.deny(question, by="approver", reason="too much to refund unseen")
                    await client.broadcast("refunds/refused", question.args, trace_id=trace_id)
            except planbus.PlanbusError as error:
                # Somebody else has settled it, or the run was cancelled.
                print(error)


if __name__ == "__main__":
    asyncio.run(main())
