"""The tools and the planner that planbus is measured with."""

import asyncio

import killing

from planbus import Answer, App, Intent, Plan, State, Step

REVISE_EVERY = 10

app = App()


@app.tool(effect="read")
async def add(n: int) -> int:
    return n + 1


@app.tool(effect="write")
def plain_write_add(n: int) -> int:
    return n + 1


@app.tool(effect="write")
async def write_add(n: int) -> int:
    return n + 1


@app.tool(effect="write")
async def sleep_add(n: int, seconds: float) -> int:
    await asyncio.sleep(seconds)
    return n + 1


@app.tool(effect="write", idempotent=True)
async def slow_add(n: int) -> int:
    return await killing.slow_add_one(n)


@app.planner
def next_ten(state: State) -> Intent:
    """Plan a chain ten steps at a time."""
    done, length = len(state.results), state.input["steps"]
    if done == length:
        return Answer(state.results[f"s{done - 1}"])
    numbers = range(done, min(done + REVISE_EVERY, length))
    return Plan(
        steps=[Step(id=f"s{i}", tool="add", args={"n": f"${{s{i - 1}}}" if i else 0}) for i in numbers]
    )
