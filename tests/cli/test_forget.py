"""Before a tool is forgotten, the live runs that depend on it are named."""

import asyncio
import json
import logging

import pytest

import planbus
from cli import harness
from cli.harness import step
from planbus import App, ToolError
from planbus.client.dependents import dependents_of
from planbus.history.reader import History
from planbus.hosting.app import definition_of
from planbus.hosting.roles import Roles, host
from support.secured import secured
from support.services import asked, eventually

TOOLS = ["done", "later", "spare", "revert", "gate", "unused"]
POOLS = {f"default:{name}" for name in TOOLS}


def app_with(*names):
    app = App()
    for name in names:
        app.tool(name=name, effect="irreversible" if name == "gate" else "write")(lambda: None)
    return app


def plan(*steps):
    return {"steps": list(steps)}


async def parked(client, *steps):
    run = await client.submit(plan=plan(*steps))
    await asked(run)
    return run


async def uses(client, pools=POOLS):
    found = [each for pool in pools for each in await dependents_of(client._bus, [pool])]
    return {(each.run_id, each.pool.removeprefix("default:")): each.use for each in found}


async def test_unfinished_steps_fallbacks_and_undos_count_and_finished_work_does_not(client, monkeypatch):
    async with app_with(*TOOLS).serve():
        ended = await parked(client, step("g", "gate"), step("u", "unused", after=["g"]))
        await ended.cancel()
        await ended.result(30)
        run = await parked(
            client,
            step("d", "done", undo={"tool": "revert"}, fallbacks=[{"tool": "unused"}]),
            step("g", "gate", after=["d"]),
            step("l", "later", after=["g"], fallbacks=[{"tool": "spare"}]),
        )
        delayed = await client.submit(plan=plan(step("l", "later", delay=3600)))

        async def waits():
            return [each.status for each in (await delayed.status()).steps.values()] == ["delayed"]

        await eventually(waits)
    queued = await client.submit(plan=plan(step("q", "spare")))
    replayed, load = set(), History.load
    monkeypatch.setattr(History, "load", lambda log, run_id: replayed.add(run_id) or load(log, run_id))
    assert await uses(client) == {
        (run.id, "revert"): 'the undo of "d"',
        (run.id, "gate"): 'step "g"',
        (run.id, "later"): 'step "l"',
        (run.id, "spare"): 'a fallback of "l"',
        (delayed.id, "later"): 'step "l"',
        (queued.id, "spare"): 'step "q"',
    }
    assert replayed == {run.id, delayed.id}


async def test_a_failed_run_depends_on_the_undo_that_awaits_approval(client):
    app = app_with(*TOOLS)

    @app.tool(effect="read")
    def fail():
        raise ToolError("no")

    async with app.serve(policy={"rules": [{"tool": "gate", "review": "ask"}]}):
        run = await parked(client, step("d", "done", undo={"tool": "gate"}), step("f", "fail", after=["d"]))
    assert await uses(client) == {(run.id, "gate"): 'the undo of "d"'}


@pytest.mark.slow
async def test_a_deploy_that_drops_a_tool_names_the_runs(client, caplog):
    async with app_with(*TOOLS).serve():
        run = await parked(client, step("g", "gate"), step("l", "later", after=["g"]))
    with caplog.at_level(logging.WARNING):
        async with app_with("gate").serve():
            assert [tool.name for tool in await client.tools()] == ["gate"]
    assert f'run {run.id} needs default:later for step "l"' in caplog.text


@pytest.fixture
def place(tmp_path):
    users = {"router": {"role": "router"}, "worker": {"role": "executor", "tools": TOOLS}}
    with secured(tmp_path, users | {"web": {"role": "client"}}) as place:
        yield place


@pytest.mark.slow
async def test_under_accounts_an_executor_says_that_it_cannot_check_and_a_client_can(place, caplog):
    def executor(*names):
        return host(Roles(app=definition_of(app_with(*names)), executor=True, file="app.py"), None, None)

    async with (
        place.login("router", host(Roles(router="service"), None, None)),
        place.login("web", planbus.connect()) as client,
    ):
        async with place.login("worker", executor(*TOOLS)):
            run = await parked(client, step("g", "gate"), step("l", "later", after=["g"]))
        assert await uses(client, ["default:later"]) == {(run.id, "later"): 'step "l"'}
        async with place.login("worker", executor("gate")):
            assert [tool.name for tool in await client.tools()] == ["gate"]
    assert "default:later" in caplog.text and "could not be checked" in caplog.text
    logs = [log.read_text() for log in place.folder.glob("*.log")]
    assert logs and not any("Violation" in text for text in logs)


@pytest.fixture
def depending(nats):
    async def main():
        async with planbus.connect() as client, app_with(*TOOLS).serve():
            return (await parked(client, step("g", "gate"), step("l", "later", after=["g"]))).id

    return asyncio.run(main())


@pytest.mark.slow
def test_the_command_refuses_without_force(depending):
    def registered():
        return {tool["name"] for tool in harness.report("tools")}

    refused = harness.planbus("tools", "--forget", "later", code=2).stderr
    assert f'run {depending} needs default:later for step "l"' in refused and "--force" in refused
    assert depending in harness.planbus("tools", "--forget", "default:*", code=2).stderr
    assert harness.report("tools", "--forget", "unused") == {"forgotten": "default:unused"}
    forced = harness.planbus("tools", "--forget", "later", "--force", "--json")
    assert depending in forced.stderr and json.loads(forced.stdout)["runs"] == [depending]
    assert registered() == set(TOOLS) - {"unused", "later"}


@pytest.mark.slow
def test_at_a_terminal_the_command_asks(depending, terminal):
    for answer, code, said in ("no", 2, "Nothing was forgotten"), ("yes", 0, "Forgot default:later"):
        asking = terminal("tools", "--forget", "later")
        asking.expect(depending)
        asking.expect("[yes/no]")
        asking.type(f"{answer}\n")
        assert said in asking.finish(code)
