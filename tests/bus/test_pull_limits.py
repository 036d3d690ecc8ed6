"""Pull consumers under the limits of a server, an account or a consumer, and on a slow link."""

# ruff: noqa: F811
import asyncio
import json
from contextlib import asynccontextmanager

import pytest

import planbus
from planbus_bus.bus import open_bus
from planbus_bus.transport.consumer import PullConsumer, Receiver
from planbus_bus.transport.consumer_api import consumer_config, ensure_consumer
from planbus_schemas.errors import PlanbusError
from support.calls import eventually
from support.limited import limited  # noqa: F401
from support.parts import a_bus, pulling


def a_service_bus(url=None):
    return open_bus(url, None, name="test", retry_timeout=None)


async def put(bus, pool, data=b"x"):
    return await bus.js.store(bus.subjects.queue(pool), data)


async def info(bus, pool):
    return await bus.js.api(f"CONSUMER.INFO.{bus.subjects.stream('call')}.{pool}")


async def make_by_hand(bus, pool, **settings):
    config = consumer_config(pool, bus.subjects.queue(pool), **settings)
    await ensure_consumer(bus.js, bus.subjects.stream("call"), config)


@pytest.mark.parametrize(
    "limits",
    [{"server": "max_request_batch: 3"}, {"server": "max_ack_pending: 5"}, {"account": "max_ack_pending: 5"}],
    ids=str,
)
async def test_a_wide_run_ends_under_a_limit(limited, limits):
    limited(**limits)
    app = planbus.App()

    @app.tool(effect="write")
    async def echo(n: int) -> int:
        return n

    step = {"id": "a", "tool": "echo", "for_each": list(range(40)), "args": {"n": "${item}"}}
    policy = {"rules": [{"tool": "echo", "concurrency": 20}]}
    async with app.serve(policy=policy), planbus.connect() as client:
        run = await client.submit(plan={"steps": [step], "answer": "${a}"})
        assert (await run.result(30)).answer == list(range(40))


@pytest.mark.parametrize(
    "settings", [{"max_batch": 2}, {"max_expires": 10**8}, {"max_bytes": 500}, {"max_waiting": 1}], ids=str
)
async def test_a_consumers_own_bounds_on_pulls_are_kept_and_obeyed(nats, settings):
    async with a_bus() as bus:
        await make_by_hand(bus, "p", **settings)
        await bus.calls.limit("p", 50)
        assert (settings | {"max_ack_pending": 50}).items() <= (await info(bus, "p"))["config"].items()
        sent = [await put(bus, "p", b"x" * 100 * size) for size in range(10)]
        async with pulling(lambda deliver: bus.calls.queue("p", 32, deliver)) as take:
            assert [((got := await take()).num_delivered, got.seq) for _ in sent] == [
                (1, seq) for seq in sent
            ]


async def test_a_message_that_is_larger_than_a_pull_comes_as_a_first_delivery(nats):
    async with a_bus() as bus, pulling(lambda deliver: bus.calls.queue("p", 8, deliver)) as take:
        sent = [await put(bus, "p", b"x" * size) for size in (200_000, 200_000, 900_000, 1, 900_000)]
        assert [((got := await take()).num_delivered, got.seq) for _ in sent] == [(1, seq) for seq in sent]


async def test_a_message_that_comes_again_while_it_is_held_is_not_delivered_twice(nats):
    async with a_bus() as bus, pulling(lambda deliver: bus.calls.queue("p", 8, deliver)) as take:
        await put(bus, "p", b"first")
        held = await take()
        await bus.connection.request(held._reply, b"-NAK")
        while (await info(bus, "p"))["delivered"]["consumer_seq"] < 2:
            pass
        await put(bus, "p", b"second")
        assert (await take()).data == b"second"
        await held.ack()


async def test_a_paused_consumer_is_sent_nothing_and_the_others_continue(nats):
    async with a_bus() as bus:
        queues = []

        def make(deliver):
            queues.extend(bus.calls.queue(pool, 8, deliver) for pool in "pq")
            return queues

        async with pulling(make) as take:
            await queues[0].pause()
            await put(bus, "p")
            await put(bus, "q")
            assert (await take()).subject == bus.subjects.queue("q")
        async with pulling(lambda deliver: bus.calls.queue("p", 8, deliver)) as take:
            assert (await take()).num_delivered == 1


async def test_two_queues_on_one_consumer_each_get_what_they_pulled(nats):
    async with (
        a_bus() as bus,
        pulling(lambda deliver: bus.calls.queue("p", 1, deliver)) as take,
        pulling(lambda deliver: bus.calls.queue("p", 1, deliver)) as take_other,
    ):
        assert {await put(bus, "p"), await put(bus, "p")} == {
            (await each()).seq for each in (take, take_other)
        }


@pytest.mark.slow
async def test_a_lack_of_consumers_is_named_once_and_work_goes_on_once_the_limit_is_raised(limited, caplog):
    limited(account="max_consumers: 8")
    pools = "jklmnopqrs"
    async with a_service_bus() as bus, a_bus() as client:
        await put(bus, "s")
        async with pulling(lambda deliver: [bus.calls.queue(pool, 1, deliver) for pool in pools]) as take:
            [problem] = await eventually(bus.connection.problems.current)
            assert '"r" and others: JetStream says "maximum consumers limit reached"' in problem
            assert "Raise max_consumers" in problem
            with pytest.raises(PlanbusError, match="Raise max_consumers"):
                await client.calls.queue("t", 1, print).start()
            limited(account="max_consumers: 10")
            assert (await take()).subject == bus.subjects.queue("s")
            await eventually(lambda: not bus.connection.problems.current())
    assert caplog.messages == [problem]


@pytest.mark.slow
async def test_a_refused_pull_is_reported_with_the_servers_description(nats):
    async with a_service_bus() as bus:
        await make_by_hand(bus, "p", deliver_subject="elsewhere", max_waiting=0)
        await put(bus, "p")
        async with pulling(lambda deliver: bus.calls.queue("p", 1, deliver)) as take:
            [problem] = await eventually(bus.connection.problems.current)
            assert "409 Consumer is push based" in problem
            await bus.js.api(f"CONSUMER.DELETE.{bus.subjects.stream('call')}.p")
            assert (await take()).data == b"x"
            await eventually(lambda: not bus.connection.problems.current())


async def test_a_limit_that_is_set_later_is_learned_with_no_warning(nats, caplog):
    async with a_service_bus() as bus, pulling(lambda deliver: bus.calls.queue("p", 32, deliver)) as take:
        stream, config = bus.subjects.stream("call"), (await info(bus, "p"))["config"] | {"max_batch": 2}
        await bus.js.api(f"CONSUMER.CREATE.{stream}.p", {"stream_name": stream, "config": config})
        for _ in range(40):
            await put(bus, "p")
            await (await take()).ack()
    assert not caplog.messages


@asynccontextmanager
async def slow_link(url, bytes_a_second):
    """Yields a URL, and a list of the sizes of what has come down from the server."""
    passed, pumps = [], []

    async def pump(reader, writer, slow):
        try:
            while data := await reader.read(16 << 10):
                if slow:
                    passed.append(len(data))
                    await asyncio.sleep(len(data) / bytes_a_second)
                writer.write(data)
        finally:
            writer.close()

    async def link(reader, writer):
        answers, server = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        pumps.extend(map(asyncio.create_task, (pump(reader, server, False), pump(answers, writer, True))))

    async with await asyncio.start_server(link, "127.0.0.1", 0) as listener:
        try:
            yield f"nats://127.0.0.1:{listener.sockets[0].getsockname()[1]}", passed
        finally:
            for each in pumps:
                each.cancel()


@pytest.mark.slow
async def test_a_backlog_that_outlasts_a_lease_on_the_link_is_sent_about_once(nats):
    pools, count, size = "pqrs", 12, 250_000
    async with a_bus() as sender, slow_link(nats, 1_500_000) as (url, passed), a_service_bus(url) as bus:
        sent = {await put(sender, pool, b"x" * size) for pool in pools for _ in range(count)}
        receiver, stream = Receiver(bus.connection), bus.subjects.stream("call")
        configs = [consumer_config(pool, bus.subjects.queue(pool)) for pool in pools]
        async with pulling(
            lambda to: [PullConsumer(bus.js, stream, c, 512, to, receiver) for c in configs]
        ) as take:
            got = []
            while set(got) != sent:
                got.append((delivery := await take()).seq)
                await delivery.ack()
            await bus.connection.request(f"$JS.API.STREAM.INFO.{stream}", timeout=30)
    assert sum(passed) < 1.15 * size * len(sent)


async def test_among_many_queues_an_idle_one_asks_for_one_message_until_it_has_work(nats, monkeypatch):
    monkeypatch.setattr("planbus_bus.transport.consumer._MANY_CONSUMERS", 0)
    async with a_bus() as bus:
        pulls = []

        async def note(message):
            pulls.append(json.loads(message.data))

        await bus.connection.subscribe(f"$JS.API.CONSUMER.MSG.NEXT.{bus.subjects.stream('call')}.p", note)
        async with pulling(lambda deliver: bus.calls.queue("p", 8, deliver)) as take:
            sent = [await put(bus, "p") for _ in range(8)]
            assert [(await take()).seq for _ in sent] == sent
            await eventually(lambda: len(pulls) > 1)
    assert [(pull["batch"], pull["expires"] / 1e9) for pull in pulls[:2]] == [(1, 8), (7, 2.5)]


async def test_pulls_grow_for_small_messages_and_shrink_for_large_ones(nats, monkeypatch):
    monkeypatch.setattr("planbus_bus.transport.consumer._LATE_SECONDS", 60)
    async with a_bus() as bus:
        sizes = []

        async def note(message):
            sizes.append(json.loads(message.data)["max_bytes"] >> 10)

        await bus.connection.subscribe(f"$JS.API.CONSUMER.MSG.NEXT.{bus.subjects.stream('call')}.p", note)
        for size in [10_000] * 40 + [300_000] * 3:
            await put(bus, "p", b"x" * size)
        async with pulling(lambda deliver: bus.calls.queue("p", 512, deliver)):
            await eventually(lambda: len(sizes) > 2)
    assert sizes[:3] == [320, 640, 320]
