"""`wait` and `prompt` on a real server, with real processes."""

import asyncio

import pytest

import planbus
from planbus_bus.stores.watches import Watch
from support.model_server import ModelServer
from support.servers import Server
from support.services import Services, events, eventually, plan, step

CLOSED = {"const": "closed"}


def waits(name, key=None, **fields):
    wait = {"id": "w", "wait": {"fact": key or name, "until": CLOSED, **fields}}
    return plan(wait, step("then", "read", name=name, after=["w"]), answer="${w}")


async def until_waiting(*runs):
    async def all_wait():
        return all([(await run.status()).status == "waiting" for run in runs])

    await eventually(all_wait)


async def watches(client):
    bus = client._bus
    return [
        each async for each in bus.js.read(bus.subjects.stream("claim"), f"{bus.subjects.root}.claim.watch.>")
    ]


@pytest.mark.slow
async def test_a_fact_wakes_a_wait_once_whenever_it_is_written_through_a_restart_of_everything(
    tmp_path, monkeypatch
):
    server, services = Server(tmp_path), Services(tmp_path)
    monkeypatch.setenv("NATS_URL", server.url)
    try:
        services.start(executors=1)
        async with planbus.connect() as client:
            names = ["during", "while-down", "came-and-went", "beats-the-timer"]
            runs = {
                name: await client.submit(plan=waits(name, timeout=2 if "timer" in name else 600))
                for name in names
            }
            await until_waiting(*runs.values())
            services.kill_all()
            await client.world.put("before", "closed")
            runs["before"] = await client.submit(plan=waits("before"))
            for name in names[1:]:
                await client.world.put(name, "closed")
            await client.world.put("came-and-went", "archived")
            server.kill()
            await asyncio.sleep(2)
            server.start()
            services.start(routers=2)
            await client.world.put("during", "closed")

            async def race(name, pause):
                runs[name] = await client.submit(plan=waits(name))
                await asyncio.sleep(pause)
                await client.world.put(name, "closed")

            for number in range(40):
                await race(f"at-the-start-{number}", number / 2000)
            for run in runs.values():
                assert (await run.result(60)).answer == "closed"
                assert [each.step for each in await events(run, "step_succeeded")] == ["w", "then"]

            async def none_is_left():
                return not await watches(client)

            await eventually(none_is_left)
    finally:
        services.kill_all()
        server.kill()


async def test_a_write_reaches_only_its_own_waits_and_a_key_can_be_waited_for_again(services, client):
    services.start(executors=0)
    twice = plan(
        {"id": "a", "wait": {"fact": "k", "timeout": 0}, "optional": True},
        {"id": "gate", "wait": {"fact": "gate"}, "after": ["a"]},
        {"id": "b", "wait": {"fact": "k"}, "after": ["gate"]},
        answer="${b}",
    )
    run, other = await client.submit(plan=twice), await client.submit(plan=twice)
    await until_waiting(run, other)
    assert len(await watches(client)) == 2
    looks, bus = [], client._bus

    async def note(message):
        looks.append(message.subject)

    await bus.connection.subscribe(f"{bus.subjects.root}.inbox.>", note)
    await run.world.put("gate", 1)

    async def waits_again():
        report = await run.status()
        return report.status == "waiting" and report.steps["b"].waits_for

    await eventually(waits_again)
    await client.world.put("k", "at last")
    assert (await run.result(30)).answer == "at last"
    assert looks and not [each for each in looks if other.id in each]


async def test_a_late_removal_spares_a_newer_watch(client):
    bus = client._bus
    await bus.store_all([bus.watches.message(Watch(1, "k", "r", "0" * 32, "r", 1))])
    await bus.watches.remove("r", ["k"], 1)
    assert len(await watches(client)) == 1
    await bus.watches.remove("r", ["k"], 2)
    assert await watches(client) == []


@pytest.mark.slow
async def test_a_planner_service_answers_prompts_within_the_policys_rate(services, client):
    with ModelServer(then=lambda request: request.body["messages"][-1]["content"].upper()) as model:
        policy = {"fill_model": model.name, "rules": [{"tool": "@prompt", "rate": 50}]}
        services.start(executors=0, planners=1, policy=policy, env={"WITH_PLANNER": "1"})
        ask = {"id": "p", "for_each": [1, 2, 3], "prompt": "say ${item}"}
        outcome = await (await client.submit(plan=plan(ask, answer="${p}"))).result(60)
    assert outcome.answer == ["SAY 1", "SAY 2", "SAY 3"]
    assert (await client._bus.claims.get("rate", "default:@fill", "50.0"))[1]
