"""A paused tool or app starts nothing, and its runs wait for as long as it takes."""

import asyncio
import json
import subprocess
import sys
import time

import pytest

from planbus import App, BadInput, connect
from planbus_schemas import events as e
from planbus_schemas.codes import Code
from planbus_schemas.intents import Answer
from support import story
from support.direct_calls import STREAK, chain, unhurried  # noqa: F401
from support.queues import submit_calls, until_waiting
from support.services import events, eventually, plan, step

DAY = 86_400


def paused_story(pool, until, *steps, **options):
    s = story.Story(*steps, policy={"retries": {"attempts": 1}}, **options)
    s.environment.absent.add(pool)
    s.environment.paused_until[pool] = until
    return s


def test_a_call_that_is_overdue_in_a_pause_is_made_again_as_the_same_attempt():
    s = paused_story("default:write", DAY, story.step("a", "write"))
    for _ in range(2):
        while not s.run.calls.withdrawing:
            s.wait(30)
        assert s.last(e.Withdrawing).why == "overdue"
        s.withdrawals_finish()
    assert [call.attempt for call in s.calls("a")] == [1, 1, 1]
    assert len({call.idempotency_key for call in s.calls("a")}) == 1
    s.returns("a")
    assert s.report.status == "succeeded"


def test_a_call_that_expired_in_a_pause_is_made_again_with_its_approval_and_only_once():
    s = paused_story("default:send", 100, story.step("a", "send"))
    s.approve("a")
    s.wait(110)
    s.fails("a", Code.UNAVAILABLE, retry_after=0)
    assert ([call.attempt for call in s.calls("a")], s.asking) == ([1, 1], [])
    s.fails("a", Code.UNAVAILABLE, retry_after=0)
    assert s.report.status == "failed"


@pytest.mark.parametrize("withdrawn", [True, False])
def test_a_settle_that_expires_in_a_pause_is_asked_again(withdrawn):
    s = story.Story(story.step("a", "charge"), policy={"on_unknown": "fail"})
    s.is_lost("a")
    s.environment.paused_until["default:charge"] = DAY
    s.wait(100)
    while withdrawn and not s.run.calls.withdrawing:
        s.wait(30)
    s.withdrawals_finish() if withdrawn else s.fails("a", Code.UNAVAILABLE)
    assert [call.settle for call in s.calls("a")] == [False, True, True]
    s.returns("a")
    assert s.report.status == "succeeded"


def test_the_wait_for_an_executor_begins_when_the_pause_ends():
    s = paused_story("default:write", 100, story.step("a", "write"))
    s.wait(129)
    assert not s.run.calls.withdrawing
    s.wait(2)
    assert s.last(e.Withdrawing).why == "unserved"


def test_a_request_to_a_paused_planner_neither_fails_nor_is_repeated():
    s = paused_story("default:@planner", DAY, planner=True)
    s.wait(4000)
    assert len(s.all(e.Consulted)) == 1
    s.decides(Answer("done"))
    assert s.ending == ("succeeded", "done")


async def test_running_calls_finish_and_no_other_starts_until_it_is_resumed(client, app):
    async with app.serve(concurrency=2):
        early = await submit_calls(client, "a", 6)
        await eventually(lambda: len(app.started) == 2)
        await client.pause("work")
        late = await submit_calls(client, "a", 1)
        app.allow()
        await until_waiting(client, 5)
        # Another tool goes on.
        assert (await (await client.submit(plan=chain("add", 3))).result(30)).answer == 3
        started = app.started.count("a")
        assert await client.resume("default:work") and not await client.resume("work")
        assert [(await run.result(30)).answer for run in (early, late)] == [[1] * 6, [1]]
    assert started == 2


@pytest.mark.usefixtures("unhurried")
async def test_a_paused_app_gets_no_direct_call_and_no_goal(client, app):
    async with app.serve():
        await (await client.submit(plan=chain("add", STREAK + 1))).result(30)
        await client.pause("default")
        app.started.clear()
        runs = [
            await client.submit(plan=plan(step("a", "add", n=1), answer="${a}")),
            await client.submit("hi"),
        ]
        for pool in "default:add", "default:@planner":
            await until_waiting(client, 1, pool)
        assert not app.started
        with pytest.raises(BadInput, match=r'Resume "default:\*"'):
            await client.resume("add")
        await client.resume("default")
        assert [(await run.result(30)).answer for run in runs] == [2, "hi"]


@pytest.mark.usefixtures("unhurried")
async def test_a_pause_stops_a_chain_of_direct_calls_before_any_router_has_read_it(client, app, monkeypatch):
    async def unread(_):
        await asyncio.Event().wait()

    steps = [step(f"s{i}", "work", name=f"{i}", gated=not i, after=[f"s{i - 1}"] * i) for i in range(2)]
    async with app.serve():
        await (await submit_calls(client, "warm", STREAK, gated=False)).result(30)
        app.started.clear()
        run = await client.submit(plan=plan(*steps))
        await eventually(lambda: app.started)
        monkeypatch.setattr("planbus.router.service.Router._refresh", unread)
        await client.pause("work")
        app.allow()
        await until_waiting(client, 1, "default:work")
        assert app.started == ["0"]
        await client.resume("work")
        assert (await run.result(30)).status == "succeeded"


async def test_a_name_must_mean_one_tool_or_app(client, app):
    (twin := App("work")).tool(name="add", effect="read")(lambda: 1)
    async with app.serve(), twin.serve():
        for name, error in [
            ("wrok", 'Did you mean "work"'),
            ("add", "default:add or work:add"),
            ("work", r"default:work or work:\*"),
            (None, "as text"),
        ]:
            with pytest.raises(BadInput, match=error):
                await client.pause(name)
        with pytest.raises(BadInput, match="one line of up to 200"):
            await client.pause("work:*", reason="x" * 201)


async def planbus(*arguments):
    command = [sys.executable, "-m", "planbus", *map(str, arguments)]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
async def test_a_pause_outlasts_every_deadline_all_processes_and_a_restore(
    services, client, tmp_path, monkeypatch
):
    policy = {"unavailable_after": 1, "queue_seconds": 2, "retries": {"attempts": 1}}
    _, executor = services.start(policy=policy)
    assert "Paused default:charge" in await planbus(
        "pause", "charge", "--by", "ann", "--reason", "bank is down"
    )
    run = await submit_calls(client, "a", 3, tool="charge")
    await until_waiting(client, 3, "default:charge")
    executor.kill()
    expiry = max(call.not_after for call in await events(run, "dispatched"))
    await eventually(lambda: time.time() > expiry)
    explained = " ".join((await planbus("explain", run.id)).split())
    assert (
        'It waits for the tool "default:charge", which is paused.' in explained
        and "bank is down" in explained
    )
    assert [tool["name"] for tool in json.loads(await planbus("tools", "--json")) if tool["paused"]] == [
        "charge"
    ]
    assert [line.split()[2:] for line in (await planbus("agents")).splitlines() if "paused" in line] == [
        ["3", "0", "paused"]
    ]
    services.kill_all()
    await planbus("backup", tmp_path / "backup")
    monkeypatch.setenv("PLANBUS_NAMESPACE", f"{client._bus.namespace}-restored")
    await planbus("restore", tmp_path / "backup", "--final")
    services.start()
    [pause] = json.loads(await planbus("pause", "--json"))
    assert (pause["name"], pause["by"], services.entries()) == ("default:charge", "ann", [])
    assert await planbus("resume", "charge") == "Resumed default:charge.\n"
    assert json.loads(await planbus("wait", run.id, "--json"))["answer"] == ["a"] * 3
    assert len(services.entries("start")) == 3
    async with connect() as restored:
        assert len(await events(restored.run(run.id), "withdrawn")) >= 3
