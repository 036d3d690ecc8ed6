import asyncio
import json
import subprocess
import sys

import pytest

import planbus
from planbus import App, Context, Plan, Step, ToolError
from planbus.world.provenance import why
from planbus.world.world import World
from planbus.world.writer import Author
from support.model_server import ModelServer

app = App()


@app.tool(effect="read")
async def double(n: int) -> int:
    return 2 * n


@app.tool(effect="write")
async def note(key: str, value: int, ctx: Context, own: bool = False, fail: bool = False) -> None:
    await (ctx.run_world if own else ctx.world).put(key, value, evidence="counted")
    if fail:
        raise ToolError("no luck")


@app.tool(effect="write")
async def witness(who: str, value: int, ctx: Context) -> None:
    await ctx.world.propose("start", value, author=who, evidence=f"{who}.log")


@app.tool
async def book(seats: int, ctx: Context) -> None:
    await ctx.world.put("booked", seats)


@app.planner
def plan(state):
    if state.failures:
        return Plan([Step("s", "note", {"key": "k", "value": 2}, why="second try")], answer=1)
    return Plan([Step("s", "note", {"key": "k", "value": 1, "fail": True}, why="first try")], answer=1)


@pytest.fixture
async def client(nats):
    async with app.serve(), planbus.connect() as client:
        yield client


async def finish(client, *steps):
    run = await client.submit(plan={"steps": list(steps), "answer": 1})
    assert (await run.result(30)).status == "succeeded"
    return run


def trail_of(client, key, version=None, scope=None, **options):
    return why(client._bus.facts, client._bus.log, scope, key, version, **options)


async def command(*arguments):
    words = [sys.executable, "-m", "planbus", "world", "why", *arguments]
    return await asyncio.to_thread(subprocess.check_output, words, text=True, timeout=60)


@pytest.mark.slow
async def test_a_value_leads_back_through_steps_an_approval_and_an_earlier_run(client):
    earlier = await finish(client, {"id": "count", "tool": "note", "args": {"key": "free", "value": 9}})
    steps = [
        {"id": "party", "tool": "double", "args": {"n": 2}},
        {
            "id": "reserve",
            "tool": "book",
            "args": {"seats": "${party}"},
            "why": "they asked",
            "assumes": {"free": {"minimum": 4}, "closed": {"const": None}},
        },
    ]
    run = await client.submit(plan={"goal": "Seat the party", "steps": steps, "answer": 1})
    await anext(questions := client.questions())
    await questions.aclose()
    await run.approve(by="ann", reason="fine")
    await run.result(30)
    await client.world.put("free", 5)

    data, tree = await asyncio.gather(command("booked", "--json"), command("booked"))
    step = json.loads(data)["step"]
    assert (step["goal"], step["tool"], step["args"]) == ("Seat the party", "book", {"seats": 4})
    assert [(each["step"], each["result"]) for each in step["inputs"]] == [("party", "4")]
    relied = {each["key"]: each for each in step["relied_on"]}
    assert (relied["free"]["fact"]["value"], relied["free"]["step"]["run_id"]) == (9, earlier.id)
    assert relied["closed"]["stop"] == "absent"
    for part in ("booked = 4", run.trace_id, "why: they asked", "approved by ann", "relied on free = 9"):
        assert part in tree


@pytest.mark.slow
async def test_each_side_of_a_dispute_has_its_own_step(client):
    await client.world.declare("start", rule="majority")
    sources = [{"who": "a", "value": 1}, {"who": "b", "value": 2}, {"who": "c", "value": 2}]
    args = {"who": "${item.who}", "value": "${item.value}"}
    await finish(
        client, {"id": "ask", "tool": "witness", "for_each": sources, "concurrency": 1, "args": args}
    )
    trail = await trail_of(client, "start")
    assert [(side.holds, side.step.step, side.step.args) for side in trail.sides] == [
        (source["value"] == 2, f"ask[{index}]", source) for index, source in enumerate(sources)
    ]
    tree = await command("start")
    assert all(part in tree for part in ("settled: majority", "lost: a says 1", 'evidence "a.log"'))


@pytest.mark.slow
async def test_a_disputed_value_is_credited_to_the_step_that_gave_it(client):
    await finish(
        client,
        {"id": "count", "tool": "note", "args": {"key": "start", "value": 12}},
        {"id": "guess", "tool": "witness", "args": {"who": "b", "value": 7}, "after": ["count"]},
    )
    assert (await trail_of(client, "start")).step.step == "count"
    tree = await command("start")
    assert "the value is from step count" in tree and "written by" not in tree


async def test_a_value_that_no_belief_has_any_more_is_credited_to_no_step(client):
    for index, (who, value) in enumerate([("a", 1), ("b", 2), ("a", 3)]):
        await finish(client, {"id": f"s{index}", "tool": "witness", "args": {"who": who, "value": value}})
    trail = await trail_of(client, "start")
    assert (trail.fact.value, trail.step) == (1, None)


async def test_a_redefined_step_is_shown_as_it_was_when_it_wrote(client):
    await (await client.submit("go")).result(30)
    steps = [(await trail_of(client, "k", version)).step for version in (1, 2)]
    assert [(s.why, s.args["value"], s.status) for s in steps] == [
        ("first try", 1, "failed"),
        ("second try", 2, "succeeded"),
    ]
    assert await trail_of(client, "k", 3) is None


async def test_a_shared_step_is_followed_once_and_depth_is_bounded(client):
    run = await finish(
        client,
        {"id": "root", "tool": "double", "for_each": list(range(25)), "args": {"n": "${item}"}},
        {"id": "left", "tool": "double", "args": {"n": "${root[1]}"}},
        {"id": "right", "tool": "double", "args": {"n": "${root[2]}"}},
        {
            "id": "end",
            "tool": "note",
            "args": {"key": "k", "value": "${left}", "own": True},
            "after": ["right"],
        },
    )
    first, second = (step.inputs[0] for step in (await trail_of(client, "k", scope=run.id)).step.inputs)
    assert (first.stop, len(first.items), first.more_items, second.stop) == (None, 20, 5, "seen")
    shallow = await trail_of(client, "k", scope=run.id, depth=1)
    assert [step.stop for step in shallow.step.inputs] == ["depth", "depth"]


@pytest.mark.slow
async def test_a_run_that_is_gone_is_not_mistaken_for_another_with_its_id(client):
    namesake = await finish(client, {"id": "s", "tool": "double", "args": {"n": 1}})
    for run_id in ("purged", namesake.id):
        await World(client._bus.facts, Author("tool", lambda: "f" * 32, run_id, "s")).put("k", 1)
        assert (await trail_of(client, "k")).step.stop == "gone"
    assert "its run's log is gone" in await command("k")


async def test_an_argument_that_a_model_filled_is_shown_as_it_was_called(nats):
    with ModelServer({"key": "${k}"}) as model:
        async with app.serve(policy={"fill_model": model.name}), planbus.connect() as client:
            await finish(client, {"id": "s", "tool": "note", "args": {"value": 3}, "fill": ["key"]})
            assert (await trail_of(client, "${k}")).step.args == {"value": 3, "key": "${k}"}
