"""Child runs, forks and `fill` over a real server."""

import asyncio
import contextlib
from pathlib import Path

import pytest

from manual.pages import snippets
from planbus import App, Context, ModelPlanner, Plan, Step, ToolError
from planbus.router.cluster_view import ClusterView
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Parent, Submit
from support.model_server import ModelServer
from support.scripted import Scripted
from support.services import APP, asked, events, eventually

TESTS = Path(__file__).parents[1]
LARGE = "x" * 400_000


async def is_deleted(run):
    with contextlib.suppress(BadInput):
        await run.status()
        return False
    return True


@pytest.mark.slow
async def test_child_runs_cross_processes_and_outlive_a_killed_router(services, client):
    file, env = APP.with_name("two_apps.py"), {"PYTHONPATH": str(TESTS)}
    router, *_ = services.ready(
        services.spawn("router"),
        services.spawn("executor", "--app", f"{file}:front", env=env),
        services.spawn("executor", "--app", f"{file}:back", env=env),
        services.spawn("planner", "--app", f"{file}:back", env=env),
    )
    steps = [
        Step("hello", "act", {"name": "ann"}),
        Step("jobs", app="back", goal="book", args={"name": "${item}"}, for_each=["quick", "slow"]),
    ]
    run = await client.submit(
        plan=Plan(steps, answer=["${hello}", "${jobs}"]), app="front", principal={"id": 7}
    )
    (first,) = await asked(run)
    await eventually(lambda: services.entries("start", name="slow"))
    router.kill()
    router.wait()
    services.open_gate("slow")
    await run.approve(first)
    services.start(executors=0)
    async with contextlib.aclosing(client.questions()) as questions:
        second = await anext(question async for question in questions if question != first)
    assert (second.run_id, second.step, second.tool) == (run.id, "jobs[1]", "back:confirm")
    child = client.run(second.child.run_id)
    await child.approve()
    outcome = await run.result(timeout=60)
    assert outcome.answer == ["front greets ann", ["back books quick for 7", "back books slow for 7"]]
    started = sorted(entry["name"] for entry in services.entries("start"))
    assert started == ["confirm quick", "confirm slow", "quick", "slow"]
    assert (await child.status()).trace_id == outcome.trace_id
    assert sorted(each.parent or "" for each in await client.runs()) == ["", run.id, run.id]
    await run.delete()
    await eventually(lambda: is_deleted(child))


async def test_a_cancel_finds_out_that_a_childs_log_is_gone(client):
    app = App()
    app.tool(name="send")(lambda: None)
    app.planner(lambda state: Plan([Step("a", "send")], answer=1))
    async with app.serve():
        run = await client.submit(plan=Plan([Step("sub", app="default", goal="g")], answer=1))
        (question,) = await asked(run)
        subjects = client._bus.subjects
        purge = {"filter": subjects.of("log", question.child.run_id)}
        await client._bus.js.api(f"STREAM.PURGE.{subjects.stream('log')}", purge)
        await run.cancel()
        assert (await run.result(timeout=30)).status == "cancelled"
        assert (await run.status()).steps["sub"].status == "unknown"


async def test_a_child_inherits_its_parents_policy_until_the_namespace_has_one(client):
    deployment, parent = (
        ClusterView(client._bus),
        Parent(run_id="r", step="s", depth=1, home="a"),
    )
    assert deployment.policy_for(Submit(policy={"repairs": 1}, parent=parent), accepted=False).repairs == 1
    await client._bus.policies.set(None, {"repairs": 2}, by="ada", source="test")
    assert deployment.policy_for(Submit(policy={"repairs": 1}, parent=parent), accepted=False).repairs == 2


async def test_a_fork_outlives_its_source_with_a_large_result(client):
    app, broken, loads = App(), [True], []

    @app.tool(effect="write")
    def load() -> str:
        loads.append(1)
        return LARGE

    @app.tool
    def measure(text: str) -> int:
        if broken:
            raise ToolError("broken")
        return len(text)

    exec(snippets("docs/runs.md", "python", "## Forks")[0], manual := {})
    plan = Plan([Step("load", "load"), Step("size", "measure", {"text": "${load}"})], answer="${size}")
    async with app.serve():
        source = await client.submit(plan=plan)
        await source.approve((await asked(source))[0])
        assert (await source.result(timeout=30)).status == "failed"
        assert [each.step for each in (await source.preview_fork(before="load")).repeats] == ["load"]
        fork = await manual["try_again"](client, source.id)
        await asked(fork)
        await source.delete()
        await eventually(lambda: is_deleted(source))
    broken.clear()
    async with app.serve():
        await client.run(fork.id).approve()
        assert (await fork.result(timeout=30)).answer == len(LARGE) and loads == [1]
    with pytest.raises(BadInput, match="was deleted"):
        await source.fork()


def echoing():
    app = App()

    @app.tool(effect="read")
    def echo(text: str) -> str:
        return text

    return app


FILLED = Plan([Step("a", "echo", fill=["text"], for_each=[1, 2, 3], why="greet")], answer="${a}")


@pytest.mark.slow
async def test_policys_model_fills_for_a_planner_that_is_code(client):
    app = echoing()
    app.planner(lambda state: FILLED)
    with ModelServer(then={"text": "hi"}) as server:
        async with app.serve(policy={"fill_model": server.name}):
            run = await client.submit("greet")
            assert (await run.result(timeout=60)).answer == ["hi"] * 3
    assert (await run.status()).cost.tokens == 360


async def test_a_process_with_no_model_leaves_filling_to_the_one_that_has_one(client):
    planning = App()
    planning.planner(ModelPlanner(Scripted({"text": "hi"})))
    async with echoing().serve(), planning.serve(router=False):
        run = await client.submit(plan=FILLED)
        assert (await run.result(timeout=30)).answer == ["hi"] * 3
        assert await events(run, "fill_failed") == []


async def test_a_fork_gets_the_own_keys_that_clients_and_reused_steps_wrote(client):
    app, seen = App(), []

    @app.tool(effect="read")
    async def note(ctx: Context, text: str) -> None:
        seen.append({fact.key: fact.value for fact in await ctx.run_world.list()})
        await ctx.run_world.put_many({"last": text, text: True})

    steps = [
        {"id": "a", "tool": "note", "args": {"text": "a"}},
        {"id": "b", "tool": "note", "args": {"text": "b"}, "after": ["a"]},
    ]
    async with app.serve():
        run = await client.submit(plan={"steps": steps})
        await run.result(30)
        await run.world.put("hook", 1)
        for before in "b", "b", "a":
            run = await run.fork(before=before)
            await run.result(30)
    after_a = {"a": True, "last": "a", "hook": 1}
    assert seen[2:5] == [after_a, after_a, {"hook": 1}]


async def test_of_two_forks_side_by_side_the_later_asks_before_a_side_effect(client):
    app, paid, gate = App(), [], asyncio.Event()

    @app.tool(effect="read")
    async def quote(ctx: Context) -> None:
        if not await ctx.world.get("open"):
            raise ToolError("closed")
        await gate.wait()

    @app.tool(effect="write")
    async def pay() -> None:
        paid.append(1)

    plan = {"steps": [{"id": "q", "tool": "quote"}, {"id": "p", "tool": "pay", "after": ["q"]}]}
    async with app.serve():
        source = await client.submit(plan=plan)
        await source.result(30)
        await client.world.put("open", True)
        first = await source.fork()
        await eventually(lambda: events(first, "dispatched"))
        second = await source.fork()
        await eventually(lambda: events(second, "dispatched"))
        gate.set()
        await first.result(30)
        assert ((await asked(second))[0].step, paid) == ("p", [1])
