import asyncio
import contextlib
import os
import signal
import sys

import pytest

from planbus import App
from planbus.hosting.app import definition_of
from planbus.hosting.lifespan import lifespan_context
from planbus.hosting.loading import specs_of
from planbus_schemas.errors import BadInput
from support.calls import eventually, one_step, outcome_of, question_of, serving
from support.fake_mcp import READ, WRITE, FakeServer, Step, alive, state, takes, tool


def shell(script, **entry):
    app = App()
    app.mcp({"s": {"command": "sh", "args": ["-c", script], **entry}})
    return app


@pytest.mark.parametrize(
    ("script", "entry", "words"),
    [
        ("", {"command": "no-such-server"}, ['there is no command "no-such-server"']),
        ("echo bad key $KEY >&2; exit 3", {}, ["exited with status 3", "stderr ended with:\n  bad key ***"]),
        ("echo Usage: run; kill -9 $$", {}, ["killed by signal 9", 'stdout had "Usage: run"']),
        ("yes junk", {}, ["over 10,000 lines and no message", 'stdout had "junk"']),
        ("cat >/dev/null", {"startupTimeout": 0.2}, ["no list of tools in 0.2 s", "startupTimeout"]),
    ],
)
async def test_a_server_that_does_not_start_is_explained(script, entry, words):
    with pytest.raises(BadInput, match='MCP server "s" did not start') as raised:
        await specs_of(definition_of(shell(script, env={"KEY": "hunter22"}, **entry)))
    assert all(word in str(raised.value) for word in words), raised.value


async def test_a_banner_and_a_server_that_dies_of_the_newer_protocol_are_borne(tmp_path, caplog):
    entry = FakeServer(tmp_path, tool("echo")).entry
    (tmp_path / "brittle").touch()
    app = shell(f"echo Welcome; printf Loading; exec {entry['command']} {' '.join(entry['args'])}")
    assert [spec.name for spec in await specs_of(definition_of(app))] == ["s.echo"]
    assert 'printed "Welcome" on stdout' in caplog.text


async def test_a_server_that_dies_idle_is_started_again_with_growing_pauses(tmp_path, caplog):
    fake = FakeServer(tmp_path, tool("echo"))
    async with lifespan_context(definition_of(fake.app)):
        (tmp_path / "broken").touch()
        os.kill(fake.noted("started")[0]["pid"], signal.SIGKILL)
        await eventually(lambda: "again in 0.4 s" in caplog.text)
        assert "killed by signal 9" in caplog.text
        assert "the disk is full" in caplog.text
        (tmp_path / "broken").unlink()
        assert (await Step(fake.app, "s.echo", {"a": 1}).call()).value == {"a": 1}
    assert not any(alive(entry["pid"]) for entry in fake.noted("started"))


async def test_an_idempotent_call_that_loses_its_server_is_repeated_with_the_same_key(tmp_path, nats):
    fake = FakeServer(tmp_path, tool("die", WRITE | {"idempotentHint": True}))
    async with serving(fake.app) as client:
        assert (await outcome_of(client, "s.die", {"a": 1})).answer == {"a": 1}
    first, second = fake.noted("call")
    assert first["key"] == second["key"]
    assert first["pid"] != second["pid"]


async def test_any_other_call_that_loses_its_server_has_an_unknown_outcome(tmp_path, nats, caplog):
    fake = FakeServer(tmp_path, tool("die", WRITE), tool("echo", READ), env={"API_TOKEN": "hunter22"})
    async with serving(fake.app) as client:
        question = await question_of(await client.submit(plan=one_step("s.die")))
        assert question.kind == "unknown_outcome"
        assert "exited with status 7" in question.text
        assert "out of memory, with ***" in question.text
        assert (await outcome_of(client, "s.echo")).status == "succeeded"
    assert [entry["tool"] for entry in fake.noted("call")] == ["die", "echo"]
    assert "hunter22" not in caplog.text


async def test_a_server_that_hangs_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr("planbus.mcp.process._GRACE_SECONDS", 0.05)
    fake = FakeServer(tmp_path, tool("slow", READ), tool("echo", READ))
    async with lifespan_context(definition_of(fake.app)):
        call = asyncio.create_task(Step(fake.app, "s.slow").call())
        await eventually(lambda: fake.noted("call"))
        os.kill(pid := fake.noted("started")[0]["pid"], signal.SIGSTOP)
        await eventually(lambda: state(pid).startswith("T"))
        definition_of(fake.app).servers[0].settings.startupTimeout = 0.5
        call.cancel()
        await eventually(lambda: len(fake.noted("started")) > 1)
        definition_of(fake.app).servers[0].settings.startupTimeout = 30
        assert (await Step(fake.app, "s.echo").call()).value == {}
        assert not alive(pid)


async def test_leaving_ends_a_server_though_the_sdk_swallows_the_cancellation(tmp_path, monkeypatch):
    listing = asyncio.Event()

    async def tools(connection):
        listing.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return []

    fake = FakeServer(tmp_path, tool("announce", READ), startupTimeout=600)
    async with asyncio.timeout(60), lifespan_context(definition_of(fake.app)):
        monkeypatch.setattr("planbus.mcp.connection.Connection.tools", tools)
        await Step(fake.app, "s.announce").call()
        await listing.wait()
    [started] = fake.noted("started")
    assert not alive(started["pid"])


async def test_progress_is_passed_on(tmp_path):
    fake = FakeServer(tmp_path, tool("slow", READ))
    async with lifespan_context(definition_of(fake.app)):
        call = asyncio.create_task((step := Step(fake.app, "s.slow")).call())
        assert await eventually(lambda: step.host.reports) == [("a quarter", 1, 4)]
        call.cancel()


async def test_approval_timeouts_and_cancels_apply_and_reach_the_server(tmp_path, nats):
    fake = FakeServer(
        tmp_path,
        tool("drop"),
        tool("slow", READ),
        tool("slow_2", READ),
        overrides={"slow_2": {"timeout": 0.3}},
    )
    async with serving(fake.app, policy={"retries": {"attempts": 1}}) as client:
        run = await client.submit(plan=one_step("s.drop"))
        question = await question_of(run)
        assert (question.kind, fake.noted("call")) == ("approval", [])
        await run.approve(question)
        assert (await run.result(60)).status == "succeeded"

        run = await client.submit(plan=one_step("s.slow"))
        await eventually(lambda: len(fake.noted("call")) == 2)
        await run.cancel()
        await eventually(lambda: fake.noted("cancelled"))
        assert (await outcome_of(client, "s.slow_2")).error.code == "timeout"


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_changes_to_the_list_reach_the_registry_and_the_pools(tmp_path, nats, era):
    kept = tool("announce", READ)
    pay = tool("pay", inputSchema=takes(usd={}))
    fake = FakeServer(tmp_path, kept, tool("old"), tool("edit", READ), pay, era=era)
    grant = {"tools": {"s.*": {}, "s.pay": {"args": {"properties": {"usd": {"maximum": 5}}}}}}
    async with serving(fake.app, grant=grant) as client:

        async def effects():
            return {spec.name: spec.effect for spec in await client.tools()}

        async def settled():
            return "s.old" not in await effects()

        assert (await effects())["s.old"] == "irreversible"
        edit = tool("edit", WRITE, inputSchema=takes(n={"type": "integer"}))
        fake.list(kept, edit, tool("pay", inputSchema=takes(dollars={})), tool("new", READ))
        await outcome_of(client, "s.announce")
        await eventually(settled)
        assert await effects() == {
            "s.announce": "read",
            "s.edit": "write",
            "s.pay": "irreversible",
            "s.new": "read",
        }
        assert (await outcome_of(client, "s.new", {"a": 1})).answer == {"a": 1}
        assert (await outcome_of(client, "s.edit", {"n": 1})).answer == {"n": 1}
        # The grant's bound no longer fits the tool, so the tool is no longer served.
        roster = client._bus.roster()
        await roster.start()
        await eventually(lambda: any(agent.refuses == ["default:s.pay"] for agent in roster.alive()))
        await roster.stop()


async def test_no_process_outlives_a_planbus_that_is_killed(tmp_path):
    deaf = f"trap '' TERM; sleep 100 & echo $$ $! > {tmp_path}/next; mv {tmp_path}/next {tmp_path}/pids; wait"
    program = f"""
import asyncio, pathlib
from planbus.mcp.config import parse_servers
from planbus.mcp.process import ServerProcess
async def main():
    entry = dict(command="sh", args=["-c", {deaf!r}])
    (config,) = parse_servers(dict(s=entry), "", pathlib.Path(), {{}})
    await ServerProcess(config, print).start({{"PATH": {os.defpath!r}}})
    await asyncio.sleep(100)
asyncio.run(main())
"""
    host = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
    try:
        await eventually((tmp_path / "pids").exists)
        pids = (tmp_path / "pids").read_text().split()
        assert [alive(pid) for pid in pids] == [True, True]
    finally:
        host.kill()
        await host.wait()
    await eventually(lambda: not any(map(alive, pids)))
