"""What `run --app` hosts is for its own run, and no service or other run sees it."""

import asyncio
import json
import secrets
from pathlib import Path

import pytest

import planbus as library
from cli.harness import calls, plan, step
from planbus.router.cluster_view import ClusterView
from planbus.router.retention import Reaper
from planbus_bus.transport.consumer_api import list_consumers
from support.depot import wind_on
from support.parts import stored
from support.services import asked, eventually

DEV = """
import asyncio, os
from planbus import *
app = App()
app.declare("stock", schema={"type": "integer"}, rule="person")

@app.tool(effect="write")
def pay(id: int) -> str:
    return "stub"

@app.tool
def mail(to: str) -> str:
    return "MARK"

@app.tool(effect="write")
async def count(value: int | str, ctx: Context) -> None:
    await ctx.world.propose("stock", value, author=str(value))

@app.tool(effect="read")
async def linger() -> None:
    open("calls", "w").write("linger")
    while not os.path.exists("go"):
        await asyncio.sleep(0.02)

inside = []

@app.tool(effect="write")
async def crowd() -> int:
    inside.append(1)
    await asyncio.sleep(0.02)
    seen = len(inside)
    inside.pop()
    return seen

@app.check
def work_in_progress(plan):
    return None

@app.planner
def planner(state):
    return Plan([Step("a", "mail", {"to": "ada"})], answer="${a}")
"""
MAIL = step("a", "mail", {"to": "ada"})


def dev(mark="dev"):
    # A file of its own each time, since a command here imports it into the test's process.
    (path := Path(f"{mark}_{secrets.token_hex(4)}.py")).write_text(DEV.replace("MARK", mark))
    return ["--app", str(path)]


def production():
    app = library.App()
    app.paid = []

    @app.tool(effect="write")
    def pay(id: str) -> str:
        app.paid.append(id)
        return "paid"

    @app.tool
    def mail(to: str) -> str:
        return "production"

    return app


@pytest.fixture
def beside(nats):
    """Runs `work(client, app)` while a deployment of the same app name is up, on a loop of its own."""

    def beside(work):
        async def main():
            async with (app := production()).serve(), library.connect() as client:
                return await work(client, app)

        return asyncio.run(main())

    return beside


@pytest.mark.slow
def test_a_deployment_keeps_its_calls_and_its_registry_beside_a_command(beside, start):
    async def work(client, app):
        bus = client._bus
        before = await stored(bus, "registry")
        command = start("run", *dev(), *plan(step("a", "linger"), step("b", "pay", {"id": 1}, after=["a"])))
        await eventually(calls)
        payments = [{"steps": [step("a", "pay", {"id": f"n{n}"})], "answer": "${a}"} for n in range(30)]
        runs = [await client.submit(plan=each) for each in payments]
        assert {(await run.result(30)).answer for run in runs} == {"paid"}
        Path("go").touch()
        assert await asyncio.to_thread(command.finish) == "stub\n"
        assert len(app.paid) == 30
        assert [each.data for each in await stored(bus, "registry")] == [each.data for each in before]
        assert [
            it async for it in list_consumers(bus.js, bus.subjects.stream("call")) if "%23" in it["name"]
        ] == []

    beside(work)


@pytest.mark.slow
def test_its_waiting_run_and_forks_wait_for_the_file_and_not_for_the_deployment(beside, start):
    async def run(*arguments, code=0):
        return await asyncio.to_thread(start(*arguments).finish, code)

    async def work(client, app):
        await run("run", *dev(), *plan(MAIL), "--id", "r", code=3)
        await client.run("r").approve()
        await eventually(lambda: stored(client._bus, "call"))
        assert await run("wait", "r", *dev("edited")) == "edited\n"
        assert await run("fork", "r", "--before", "a", "--yes", *dev("forked")) == "forked\n"
        fork = await client.run("r").fork(before="a")
        await eventually(lambda: stored(client._bus, "call"))
        assert await run("wait", fork.id, "--yes", *dev("again")) == "again\n"

    beside(work)


@pytest.mark.slow
def test_wait_only_follows_a_run_of_live_services(beside, start):
    async def work(client, app):
        await asked(run := await client.submit(plan={"steps": [MAIL], "answer": "${a}"}))
        command = start("wait", run.id, "--yes", *dev())
        assert await asyncio.to_thread(command.finish) == "production\n"
        command.expect("This only follows it")

    beside(work)


def test_a_child_run_goes_on_with_the_edited_file(nats, command):
    command("run", *dev(), *plan({"id": "a", "app": "default", "goal": "mail"}), "--id", "r", code=3)
    assert command("wait", "r", "--yes", *dev("edited")).out == "edited\n"


def test_wait_takes_on_a_run_that_no_service_is_there_for(nats, command):
    Path("policy.yaml").write_text("rules: [{tool: mail, review: allow}]")
    command("run", *plan(MAIL), "--id", "r", "--detach")
    assert command("wait", "r", *dev(), "--policy", "policy.yaml").out == "dev\n"
    assert json.loads(command("tools", "--json").out) == []


def parked(run_id, policy=None):
    """A run that a program has left at its question."""

    async def main():
        async with production().serve(policy=policy), library.connect() as client:
            steps = [MAIL, step("b", "pay", {"id": "${a}"}, after=["a"])]
            await asked(await client.submit(plan={"steps": steps, "answer": "${b}"}, run_id=run_id))

    asyncio.run(main())


def shop():
    (path := Path(f"shop_{secrets.token_hex(4)}.py")).write_text(DEV.replace("id: int", "id: str"))
    return ["--app", str(path)]


def test_wait_and_fork_leave_a_run_under_the_policy_of_the_program_that_had_it(nats, command):
    parked(
        "r", {"rules": [{"tool": "pay", "args": {"properties": {"id": {"const": "MARK"}}}, "review": "deny"}]}
    )
    Path("lax.yaml").write_text("rules: [{review: allow}]")
    for verb in "fork", "wait":
        assert "differs" in command(verb, "r", *shop(), "--policy", "lax.yaml", code=2).err
        assert "b: failed: denied" in command(verb, "r", "--yes", *shop()).err


def test_the_retention_that_wait_gives_a_run_holds(nats, command, monkeypatch):
    parked("r")
    Path("keep.yaml").write_text("retention: forever")
    command("wait", "r", "--yes", *shop(), "--policy", "keep.yaml")

    async def reaped():
        async with library.connect() as client:
            wind_on(monkeypatch, 30 * 86_400)
            return await Reaper(client._bus, ClusterView(client._bus), lambda _: True).reap()

    assert asyncio.run(reaped()) == 0


@pytest.mark.slow
def test_wait_with_another_apps_file_leaves_the_run_to_the_right_one(nats, command):
    parked("r")
    Path("elsewhere.py").write_text(DEV.replace("App()", 'App("other")'))
    assert "only follows it" in command("wait", "r", "--app", "elsewhere.py", code=3).err
    assert command("wait", "r", "--yes", *shop()).out == "stub\n"


def test_a_policys_concurrency_holds_in_its_queue(nats, command):
    Path("policy.yaml").write_text("rules: [{tool: crowd, concurrency: 1}]")
    steps = plan(step("a", "crowd", for_each=list(range(5))))
    assert json.loads(command("run", *dev(), *steps, "--policy", "policy.yaml").out) == [1] * 5


def test_its_declarations_hold_for_its_run_only(nats, command):
    refused = command("run", *dev(), *plan(step("a", "count", {"value": "many"})), code=3)
    assert "integer" in refused.err
    command("world", "put", "stock", "many")


@pytest.mark.slow
def test_its_declared_rule_settles_a_dispute_under_a_router_service(beside, start):
    async def work(client, app):
        steps = plan(step("a", "count", {"value": 1}), step("b", "count", {"value": 2}, after=["a"]))
        await asyncio.to_thread(start("run", *dev(), *steps).finish)
        questions = client.questions()
        async with asyncio.timeout(30):
            assert (await anext(questions)).run_id.startswith("dispute-")
        await questions.aclose()

    beside(work)
