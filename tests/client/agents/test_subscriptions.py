import asyncio

import pytest

import planbus
from planbus_bus.messaging import feeds
from support.parts import stored
from support.services import eventually

ODD = ["a.b", "a", "*", ">", "a b\r\nPUB x 0", "é" * 100, "A", "%41"]


async def take(subscription, count=1):
    return [await asyncio.wait_for(anext(subscription), 30) for _ in range(count)]


async def consumers(client):
    bus = client._bus
    infos = [await bus.js.api(f"STREAM.INFO.{bus.subjects.stream(area)}") for area in ("log", "topic")]
    return sum(info["state"]["consumer_count"] for info in infos)


async def test_events_come_by_kind_or_by_run_with_their_trace_and_leave_no_consumer(client, echo):
    large = "x" * 300_000
    async with client.subscribe(kinds="step_succeeded") as steps:
        first, second = await echo(1), await echo(large)
        seen = [(e.run_id, e.trace_id, e.data.value) for e in await take(steps, 2)]
    assert seen == [(first.run_id, first.trace_id, 1), (second.run_id, second.trace_id, large)]
    whole = [event async for event in client.subscribe(run=first.run_id)]
    assert (whole[0].kind, whole[-1].kind) == ("run_started", "run_ended")
    assert {event.run_id for event in whole} == {first.run_id}
    assert len({event.id for event in whole}) == len(whole)
    assert await consumers(client) == 0


async def test_a_durable_subscription_gets_what_it_was_away_for_and_what_it_crashed_on(client, echo):
    def audit():
        return client.subscribe(kinds=["run_ended"], durable="audit 1.*")

    await echo(0)
    async with audit():
        pass
    for n in 1, 2, 3:
        await echo(n)
    with pytest.raises(KeyError):
        async with audit() as events:
            assert [event.data.answer for event in await take(events, 2)] == [1, 2]
            raise KeyError
    for expected in 2, 3:
        async with audit() as events:
            assert (await take(events))[0].data.answer == expected


@pytest.mark.slow
async def test_what_a_killed_subscriber_held_comes_again(client):
    async with planbus.connect() as doomed:
        held = await doomed.subscribe("t", durable="d").__aenter__()
        await client.broadcast("t", 1)
        await take(held)
    async with client.subscribe("t", durable="d") as notices:
        assert (await take(notices))[0].body == 1


async def test_observers_that_stall_or_crash_take_no_work_and_hold_up_no_run(client, echo, monkeypatch):
    monkeypatch.setattr(feeds, "MAX_BUFFERED", 3)

    async def crash():
        async for _ in client.subscribe(durable="crashes"):
            raise KeyError

    crashing = asyncio.create_task(crash())
    await eventually(client.subscriptions)
    # Neither is read until all the runs have ended.
    async with client.subscribe(kinds="run_ended") as live, client.subscribe(durable="stalls") as durable:
        assert [(await echo(n)).answer for n in range(5)] == [0, 1, 2, 3, 4]
        await eventually(lambda: live.missed == 7)
        assert [event.data.answer for event in await take(live, 2)] == [3, 4]
        assert (await take(durable))[0].kind == "run_started"
    with pytest.raises(KeyError):
        await crashing


@pytest.mark.parametrize("sharing", [{"group": "g.1"}, {"durable": "g.1"}])
async def test_a_group_shares_the_notices_and_takes_none_from_others(client, sharing):
    got = {"one": [], "two": [], "alone": []}

    async def read(subscription, name):
        async for notice in subscription:
            got[name].append(notice.body)

    async with (
        client.subscribe("t", **sharing) as one,
        client.subscribe("t", **sharing) as two,
        client.subscribe("t") as alone,
    ):
        readers = [asyncio.create_task(read(*pair)) for pair in zip((one, two, alone), got, strict=True)]
        for n in range(40):
            await client.broadcast("t", n)
        await eventually(lambda: sum(map(len, got.values())) >= 80)
        for reader in readers:
            reader.cancel()
    assert sorted(got["one"] + got["two"]) == got["alone"] == list(range(40))
    assert got["one"] and got["two"]


@pytest.mark.parametrize("durable", [None, "d"])
async def test_a_topic_is_any_text_and_matches_only_itself(client, durable):
    wanted = ODD[2:7]
    async with client.subscribe(*wanted, durable=durable) as notices:
        for topic in ODD:
            await client.broadcast(topic, {"on": topic}, trace_id="ab" * 16)
        await client.broadcast("*", "last")
        *heard, last = sorted(await take(notices, 6), key=lambda notice: notice.body == "last")
    assert last.body == "last"
    assert {notice.topic for notice in heard} == {notice.body["on"] for notice in heard} == set(wanted)
    assert {(notice.sender, notice.trace_id) for notice in heard} == {("ann", "ab" * 16)}


async def test_notices_are_stored_only_for_durable_subscriptions_which_can_be_listed_and_removed(client):
    await client.broadcast("t", "for nobody")
    async with client.subscribe("t", durable="Mine"):
        pass
    await client.broadcast("t", "kept")
    assert len(await stored(client._bus, "topic")) == 1
    assert [(each.name, each.topics, each.backlog) for each in await client.subscriptions()] == [
        ("Mine", ["t"], 1)
    ]
    with pytest.raises(planbus.PlanbusError, match="is to topic 't', not to events of all runs"):
        await client.subscribe(durable="Mine").__aenter__()
    with pytest.raises(planbus.PlanbusError, match="has been removed"):
        async for _ in client.subscribe("t", durable="Mine"):
            await client.unsubscribe("Mine")
    assert await consumers(client) == 0 and await stored(client._bus, "topic") == []


async def test_a_mistake_is_reported_at_once(client):
    for words, mistake in {
        'Did you mean "run_ended"': lambda: client.subscribe(kinds="run_endd"),
        "for the events of runs": lambda: client.subscribe("t", run="r"),
        "cannot be a topic": lambda: client.subscribe(["t"]),
        "already a group": lambda: client.subscribe(durable="d", group="g"),
        "no run": lambda: client.subscribe(run="r").__aenter__(),
        "1 to 200 bytes": lambda: client.broadcast("\ud800"),
        "not JSON": lambda: client.broadcast("t", object()),
        "send its key": lambda: client.broadcast("t", "x" * 300_000),
        "no trace id": lambda: client.broadcast("t", trace_id="x"),
        "no durable subscription": lambda: client.unsubscribe("d"),
    }.items():
        with pytest.raises(planbus.PlanbusError, match=words):
            await mistake()
