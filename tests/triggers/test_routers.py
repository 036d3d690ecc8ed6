"""Triggers on a real server."""

import asyncio
import os
from datetime import UTC, datetime
from urllib.parse import urlsplit

import pytest

import planbus
from planbus.triggers import control
from planbus.triggers.chains import MAX_CHAIN
from planbus_bus.stores.triggers import TriggerStates
from planbus_schemas.errors import BadInput, PlanbusError
from support.limited import limited  # noqa: F401
from support.services import eventually
from support.triggered import answers, hourly_just_past, publish, rewind, router, service, shop, state_of

DAY = 86_400


async def test_what_came_before_fires_nothing_and_what_comes_in_an_outage_fires_later(client, docs):
    app = shop(stock={"fact": "stock/*", "when": {"maximum": 5}}, intake={"subject": f"{docs}.*"})
    await client.world.put("stock/early", 1)
    await client._bus.connection.publish(f"{docs}.new", b"early")
    async with service(app):
        pass
    await client.world.put_many({"stock/tea": 4, "stock/rice": 9, "price/tea": 1})
    await client._bus.connection.publish(f"{docs}.new", b"late")
    async with app.serve(), router():
        assert await answers(client, 2, "name") == ["intake", "stock"]
        found = [(await client.run(run.run_id).result()).answer for run in await client.runs()]
    assert {each.get("key") or each["data"] for each in found} == {"stock/tea", "late"}


async def test_after_a_day_of_downtime_the_latest_time_fires_once(client):
    cron, last = hourly_just_past()
    async with service(shop(tick={"cron": cron})):
        await rewind(client, "tick", DAY)
        async with router(), router():
            assert await answers(client, 1, "time") == [datetime.fromtimestamp(last, UTC).isoformat()]
            state = await state_of(client, "tick", lambda state: not state.pending)
    assert (state.position, len(state.skips)) == (last, 1)


@pytest.mark.parametrize(("step", "skipped"), [({"delay": 3600}, True), ({"tool": "wire"}, False)])
async def test_a_time_is_skipped_for_a_run_at_work_and_not_for_one_that_waits(client, step, skipped):
    plan = {"steps": [{"id": "a", "tool": "pay", **step}], "answer": "done"}
    app = shop(tick={"cron": hourly_just_past()[0], "plan": plan})
    app.tool(name="wire")(lambda: None)
    async with service(app, router=True):
        trigger = (await _declared(client))["shop:tick"]
        first = client.run(await control.fire(client._bus, trigger, {}))
        wanted = "running" if skipped else "waiting"
        await eventually(lambda: _has_status(first, wanted))
        await rewind(client, "tick", 600)
        state = await state_of(client, "tick", lambda state: state.skips or state.last.run_id != first.id)
    assert [first.id in each.reason for each in state.skips] == [True] * skipped
    assert (state.last.run_id == first.id) == skipped


async def _declared(client):
    await client._bus.registry.refresh()
    return client._bus.registry.all_triggers()


async def _has_status(run, status):
    return (await run.status()).status == status


async def test_a_router_that_fails_between_submitting_and_recording_repeats_no_run(client, docs, monkeypatch):
    cron, swap, failed = hourly_just_past()[0], TriggerStates.swap, set()

    async def swap_but_fail_once(self, key, state, version):
        if state.last and not state.pending and key not in failed:
            failed.add(key)
            await eventually(lambda: _has_status(client.run(state.last.run_id), "succeeded"))
            raise PlanbusError("It dies here.")
        return await swap(self, key, state, version)

    monkeypatch.setattr("planbus.router.triggers._RETRY_SECONDS", 0)
    monkeypatch.setattr(TriggerStates, "swap", swap_but_fail_once)
    app = shop(stock={"fact": "a"}, intake={"subject": docs}, tick={"cron": cron})
    async with service(app, router=True):
        await asyncio.gather(client.world.put("a", 1), publish(client, docs, 1), rewind(client, "tick", 600))
        for name in "stock", "intake", "tick":
            await state_of(client, name, lambda state: state.last and not state.pending)
        assert await answers(client, 3, "name") == ["intake", "stock", "tick"]
    assert len(failed) == 3 and await client._bus.dead_letters.newest(10) == []


async def test_unusable_messages_are_set_aside_and_block_nothing(limited):  # noqa: F811
    limited(top="max_payload: 4MB")
    async with service(shop(intake={"subject": "docs.>"}), router=True), planbus.connect() as client:
        await publish(client, "docs.new", b"\xff", b"x" * (3 << 20), b"y" * (1 << 20), b"{broken")
        await publish(client, "docs.größer.${x}", 7)
        assert await answers(client, 3, "data") == [7, "y" * (1 << 20), "{broken"]
        state = await state_of(client, "intake", lambda state: len(state.skips) == 2)
        aside = await client._bus.dead_letters.newest(10)
    assert [(each.subject, each.size) for each in aside] == [("docs.new", 3 << 20), ("docs.new", 1)]
    assert aside[1].reason == f'Trigger "shop:intake" did not fire. {state.skips[0].reason}'


async def test_no_header_and_no_byte_of_a_subject_misleads_a_trigger(client, docs):
    """A stream that republishes adds headers that have the names of those in the server's own replies."""
    headers = {"Nats-Sequence": "5", "Nats-Subject": "other", "Status": "404"}
    async with service(shop(intake={"subject": f"{docs}.>"})):
        for number in range(3):
            await client._bus.js.store(f"{docs}.new", b"%d" % number, headers)
        address = urlsplit(os.environ["NATS_URL"])
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        writer.write(b'CONNECT {"verbose":false}\r\nPUB %s.\xff 1\r\n3\r\nPING\r\n' % docs.encode())
        await reader.readuntil(b"PONG")
        writer.close()
        await publish(client, f"{docs}.new", 4)
        async with router():
            assert await answers(client, 5, "data") == [0, 1, 2, 3, 4]
            assert (await answers(client, 5, "subject"))[:4] == [f"{docs}.new"] * 4


async def test_a_large_fact_arrives_whole_and_a_runs_own_key_fires_nothing(client):
    async with service(shop(stock={"fact": "*"}), router=True):
        await client.run("someone").world.put("a", 1)
        await client.world.put("a", value := "é" * (1 << 20))
        assert await answers(client, 1, "value") == [value]


async def test_a_chain_stops_and_says_where(client):
    step = {"id": "a", "tool": "bump", "args": {"key": "n", "value": "${input.trigger.value}"}}
    async with service(shop(loop={"fact": "n", "plan": {"steps": [step], "answer": "done"}}), router=True):
        await client.world.put("n", 0)
        state = await state_of(client, "loop", lambda state: state.skips)
        assert (len(await client.runs()), (await client.world.get("n")).value) == (MAX_CHAIN, MAX_CHAIN)
    [aside] = await client._bus.dead_letters.newest(10)
    assert state.last.run_id in aside.reason


async def test_messages_are_purged_once_read_though_another_trigger_is_paused(client, docs):
    bus = client._bus

    async def holds(count):
        return (await bus.js.api(f"STREAM.INFO.{bus.subjects.stream('trigger')}"))["state"][
            "messages"
        ] == count

    async with service(shop(a={"subject": f"{docs}.a"}, b={"subject": f"{docs}.b"}), router=True):
        await control.pause(bus, "shop:a", "ada")
        await publish(client, f"{docs}.a", 1)
        await publish(client, f"{docs}.b", 2, 3)
        await eventually(lambda: holds(1))
        assert await answers(client, 2, "data") == [2, 3]
        await control.resume(bus, "shop:a")
        await eventually(lambda: holds(0))
        assert await answers(client, 3, "data") == [1, 2, 3]


async def test_triggers_may_share_a_subject_or_lie_within_anothers(client, docs):
    app = shop(a={"subject": f"{docs}.new"}, b={"subject": f"{docs}.new"}, wide={"subject": f"{docs}.>"})
    async with service(app, router=True):
        await publish(client, f"{docs}.new", 1)
        await publish(client, f"{docs}.old.x", 2)
        assert await answers(client, 4, "name") == ["a", "b", "wide", "wide"]


async def make_stream(client, docs, **config):
    await client._bus.js.api(f"STREAM.CREATE.{docs}", {"name": docs, "subjects": [f"{docs}.*"], **config})


async def test_a_users_stream_is_read_and_left_as_it_is(client, docs):
    await make_stream(client, docs, max_msgs=3)
    await publish(client, f"{docs}.new", "early")
    async with service(shop(intake={"subject": f"{docs}.new"})):
        await publish(client, f"{docs}.new", "dropped", 1, 2)
        await publish(client, f"{docs}.old", 3)
        async with router():
            assert await answers(client, 2, "data") == [1, 2]
            [skip] = (await state_of(client, "intake", lambda state: state.skips)).skips
            assert skip.reason == f"The stream {docs} dropped messages up to 2 unread."
            assert (await client._bus.js.api(f"STREAM.INFO.{docs}"))["state"]["messages"] == 3


@pytest.mark.parametrize(
    ("config", "tail", "words"),
    [({"retention": "workqueue"}, "new", "removes or renames its messages"), ({}, ">", "only a part")],
)
async def test_a_stream_that_cannot_be_read_safely_is_refused(client, docs, config, tail, words):
    await make_stream(client, docs, **config)
    with pytest.raises(BadInput, match=f'^Trigger "intake": the stream {docs} .*{words}'):
        async with service(shop(intake={"subject": f"{docs}.{tail}"})):
            pass
    assert await _declared(client) == {}


async def test_subjects_that_no_stream_can_hold_together_are_refused(client, docs, monkeypatch):
    async with service(shop(a={"subject": f"{docs}.*.c"})):
        with pytest.raises(BadInput, match=r'^Trigger "b": its subject overlaps'):
            async with service(shop(b={"subject": f"{docs}.b.*"}), file="other.py"):
                pass
        assert list(await _declared(client)) == ["shop:a"]
        monkeypatch.setenv("PLANBUS_NAMESPACE", f"{docs}-2")
        with pytest.raises(BadInput, match=f'a trigger of namespace "{docs}" has that subject'):
            async with service(shop(a={"subject": f"{docs}.b.c"})):
                pass


async def test_an_account_that_allows_no_further_stream_is_named(limited):  # noqa: F811
    limited(account="max_streams: 10")
    with pytest.raises(BadInput, match=r'^Trigger "intake": no stream can keep its messages.*maximum number'):
        async with service(shop(intake={"subject": "docs"})):
            pass


async def test_an_account_that_requires_max_bytes_keeps_messages_too(limited):  # noqa: F811
    limited(account="max_file: 200MB, max_bytes_required: true")
    async with service(shop(intake={"subject": "docs"}), router=True), planbus.connect() as client:
        await publish(client, "docs", 1)
        assert await answers(client, 1, "data") == [1]
