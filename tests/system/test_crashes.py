"""Processes that die, freeze or are told to go, with routers and executors each in their own."""

import asyncio
import shutil
import signal

import pytest

import planbus
from planbus_bus.transport.consumer_api import LEASE_SECONDS
from support.servers import Server
from support.services import Services, asked, events, eventually, plan, step


def chain(names):
    steps = [
        step(name, "charge", after=names[:i][-1:], name=name, gated=i == 1) for i, name in enumerate(names)
    ]
    return plan(*steps, answer=[f"${{{name}}}" for name in names])


async def started(services, name, times=1):
    return await eventually(lambda: len(found := services.entries("start", name=name)) >= times and found)


@pytest.mark.slow
async def test_killing_one_of_two_routers_loses_nothing_and_repeats_nothing(services, client):
    doomed, *_ = services.start(routers=2, executors=2)
    # Enough runs that the doomed router has some of them.
    steps = [
        step(f"s{i}", "charge", after=[f"s{i - 1}"] * bool(i), name=f"${{input.n}}-{i}", seconds=0.02)
        for i in range(12)
    ]
    runs = [await client.submit(plan=plan(*steps, answer="${s11}"), input={"n": n}) for n in range(24)]
    await eventually(lambda: len(services.entries("end")) > 40)
    doomed.kill()
    assert [(await run.result(30)).answer for run in runs] == [f"{n}-11" for n in range(24)]
    names = [entry["name"] for entry in services.entries("start")]
    assert sorted(names) == sorted(f"{n}-{i}" for n in range(24) for i in range(12))


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["read", "upsert"])
async def test_an_idempotent_call_whose_executor_dies_is_retried_with_the_same_key(services, client, tool):
    services.start(routers=2, executors=2)
    run = await client.submit(plan=plan(step("a", tool, name="a", gated=True), answer="${a}"))
    [first] = await started(services, "a")
    services.by_pid(first["pid"]).kill()
    _, second = await started(services, "a", 2)
    services.open_gate("a")
    assert (await run.result(30)).answer == "a"
    assert second["key"] == first["key"] and second["pid"] != first["pid"]
    assert len(services.entries("start")) == 2


@pytest.mark.slow
async def test_any_other_call_whose_executor_dies_is_an_unknown_outcome_and_is_not_rerun(services, client):
    services.start(executors=2)
    run = await client.submit(
        plan=plan(step("a", "charge", name="a", gated=True), step("b", "read", name="${a}!"), answer="${b}")
    )
    [first] = await started(services, "a")
    services.by_pid(first["pid"]).kill()
    [question] = await asked(run)
    report = await run.status()
    assert (question.kind, report.status, report.steps["a"].status) == (
        "unknown_outcome",
        "waiting",
        "unknown",
    )
    await run.answer(question, {"outcome": "succeeded", "value": "seen by hand"})
    assert (await run.result(30)).answer == "seen by hand!"
    assert len(services.entries("start", name="a")) == 1


@pytest.mark.slow
async def test_the_late_result_of_a_frozen_executor_resolves_its_unknown_outcome(services, client):
    services.start(executors=2)
    run = await client.submit(plan=plan(step("a", "charge", name="a", gated=True), answer="${a}"))
    [first] = await started(services, "a")
    frozen = services.by_pid(first["pid"])
    frozen.send_signal(signal.SIGSTOP)
    await asked(run)
    services.open_gate("a")
    frozen.send_signal(signal.SIGCONT)
    assert (await run.result(30)).answer == "a"
    assert len(services.entries("start")) == 1
    assert (await run.status()).questions == []


@pytest.mark.slow
async def test_a_router_resumed_after_a_pause_writes_nothing_stale_and_drops_no_result(services, client):
    [frozen, _] = services.start()
    gated = [
        step(name, "charge", after=after, name=name, gated=True) for name, after in (("a", []), ("b", ["a"]))
    ]
    run = await client.submit(plan=plan(*gated, step("c", "charge", after=["b"], name="c"), answer="${c}"))
    await started(services, "a")
    frozen.send_signal(signal.SIGSTOP)
    [stand_in] = services.start(executors=0)
    services.open_gate("a")
    await started(services, "b")
    stand_in.kill()
    # Its cache does not know b, whose result is the next thing that it gets.
    frozen.send_signal(signal.SIGCONT)
    services.open_gate("b")
    assert (await run.result(30)).answer == "c"
    assert [entry["name"] for entry in services.entries("start")] == ["a", "b", "c"]
    for kind in "dispatched", "step_succeeded":
        assert [event.step for event in await events(run, kind)] == ["a", "b", "c"]


@pytest.mark.slow
async def test_sigterm_takes_no_new_work_keeps_the_lease_and_finishes_the_step_once(services, client):
    _, leaving = services.start()
    run = await client.submit(plan=plan(step("a", "charge", name="a", seconds=4.5), answer="${a}"))
    await started(services, "a")
    leaving.terminate()
    # This one would be handed the call, and report it lost, if the lease lapsed.
    [staying] = services.start(routers=0)
    others = await client.submit(plan=plan(step("b", "charge", for_each=list("uvwxyz"), name="${item}")))
    assert (await others.result(30)).status == "succeeded"
    assert (await run.result(30)).answer == "a"
    assert leaving.wait(30) == 0
    assert {e["name"]: e["pid"] for e in services.entries("start")} == {"a": leaving.pid} | dict.fromkeys(
        "uvwxyz", staying.pid
    )
    assert len(services.entries("start")) == 7
    assert await events(run, "outcome_unknown") == []


@pytest.mark.slow
async def test_calls_that_outlast_their_lease_run_once_even_if_they_block_the_loop(services, client):
    """Three at once, to share the wait: a read and a write for five leases, and a blocking async tool."""
    _, *executors = services.start(executors=2)
    run = await client.submit(
        plan=plan(
            step("r", "read", name="r", seconds=15),
            step("w", "charge", name="w", seconds=15),
            step("b", "blocking", name="b", seconds=8),
        )
    )
    assert (await run.result(60)).status == "succeeded"
    assert sorted(entry["name"] for entry in services.entries("start")) == ["b", "r", "w"]
    assert {report.attempts for report in (await run.status()).steps.values()} == {1}
    assert await events(run, "outcome_unknown") == []
    logs = "".join(executor.log.read_text() for executor in executors)
    assert logs.count('async tool "blocking" is blocking the event loop') == 1


@pytest.mark.slow
async def test_every_run_ends_though_a_router_dies_for_good_and_the_server_restarts_in_the_takeover(
    tmp_path, monkeypatch
):
    server, services = Server(tmp_path), Services(tmp_path)
    monkeypatch.setenv("NATS_URL", server.url)
    try:
        doomed, _ = services.start()
        async with planbus.connect() as client:
            chains = [[f"r{n}s{i}" for i in range(5)] for n in range(10)]
            runs = [await client.submit(plan=chain(names)) for names in chains]
            await eventually(lambda: len(services.entries("start")) == 2 * len(runs))
            services.start(executors=0)
            # It dies with results in its hands, and the server dies before their leases lapse.
            doomed.send_signal(signal.SIGSTOP)
            for names in chains:
                services.open_gate(names[1])
            await eventually(lambda: len(services.entries("end")) >= 2 * len(runs))
            doomed.kill()
            server.kill()
            server.start()
            assert [(await run.result(40)).answer for run in runs] == chains
        starts = sorted(entry["name"] for entry in services.entries("start"))
        assert starts == [name for names in chains for name in names]
    finally:
        services.kill_all()
        server.kill()


@pytest.mark.slow
async def test_a_lease_that_lapses_in_an_outage_does_not_make_a_running_call_lost(tmp_path, monkeypatch):
    server, services = Server(tmp_path), Services(tmp_path)
    monkeypatch.setenv("NATS_URL", server.url)
    try:
        services.start(executors=2, policy={"on_unknown": "retry"})
        async with planbus.connect() as client:
            names = list("abcdefgh")
            run = await client.submit(
                plan=plan(step("a", "charge", for_each=names, name="${item}", seconds=9))
            )
            await eventually(lambda: len(services.entries("start")) == len(names))
            server.kill()
            await asyncio.sleep(LEASE_SECONDS + 0.5)
            server.start()
            assert (await run.result(40)).status == "succeeded"
        assert sorted(entry["name"] for entry in services.entries("start")) == names
    finally:
        services.kill_all()
        server.kill()


@pytest.mark.slow
async def test_services_carry_on_with_a_server_that_comes_back_empty(tmp_path, monkeypatch):
    server, services = Server(tmp_path), Services(tmp_path)
    monkeypatch.setenv("NATS_URL", server.url)
    try:
        services.start(policy={"rules": [{"tool": "charge", "review": "deny"}]})
        server.kill()
        shutil.rmtree(tmp_path / "store")
        server.start()
        async with planbus.connect() as client:
            await eventually(client.tools)
            run = await client.submit(plan=plan(step("a", "add", a=1), step("b", "charge", name="${a}!")))
            assert (await run.result(40)).error.code == "denied"
    finally:
        services.kill_all()
        server.kill()
