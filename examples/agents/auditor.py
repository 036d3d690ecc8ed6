"""Prints who settled each question and how each run ended, also of what happened while it was away."""

import asyncio

import planbus


async def main() -> None:
    async with planbus.connect() as client:
        async for event in client.subscribe(kinds=["question_closed", "run_ended"], durable="audit"):
            if event.kind == "run_ended":
                print(event.run_id, event.data.status, flush=True)
            else:
                print(event.run_id, event.data.how, "by", event.data.by, flush=True)


if __name__ == "__main__":
    asyncio.run(main())
