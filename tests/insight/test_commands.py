"""The real commands, on the logs that a real server and real services leave."""

import asyncio
import json
import time

import pytest

import planbus
from cli import harness
from planbus import App, GiveUp, Plan, Step, ToolError

app = App()


@app.tool(effect="read")
def broken() -> None:
    """Fail."""
    raise ToolError("the disk is full")


@app.tool(effect="write")
def forbidden() -> None:
    """Never run."""


@app.planner
def plan(state):
    if state.goal == "crash":
        raise RuntimeError("a bug in the planner")
    if state.failures:
        return GiveUp("nothing works")
    if state.goal == "delegate":
        return Plan([Step("job", app="default", goal="broken")])
    return Plan([Step("a", state.goal)])


async def command(*arguments, **options):
    return await asyncio.to_thread(harness.planbus, *arguments, **options)


@pytest.mark.slow
async def test_explain_names_the_layer_of_a_fault_seeded_in_each(nats):
    async with planbus.connect() as client:
        runs = [await client.submit(goal, run_id=goal) for goal in ("delegate", "forbidden", "crash")]
        submitted = time.time()
        unseen = await command("explain", "crash")
        assert "lay with the router" in unseen.stdout and "No router has seen this run" in unseen.stdout
        unattended = time.time() - submitted
        policy = {"rules": [{"tool": "forbidden", "review": "deny"}], "retries": {"attempts": 1}}
        async with app.serve(policy=policy):
            for run in runs:
                await run.result(60)

    found = [json.loads((await command("explain", run.id, "--json")).stdout) for run in runs]
    assert [
        (each["error"]["code"], each["failure"]["layer"], each["failure"]["cause"]) for each in found
    ] == [
        ("gave_up", "executor", "tool_error"),
        ("gave_up", "router", "denied"),
        ("planner_error", "planner", "planner_error"),
    ]
    assert all(each["layers"]["router"] >= unattended for each in found)

    page = (await command("trace", "delegate", LC_ALL="C.UTF-8")).stdout
    assert "\x1b" not in page
    for expected in ("router-", "planner-", "executor-", "job: app default", "the disk is full"):
        assert expected in page
