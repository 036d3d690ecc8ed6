import asyncio
import contextlib
import time

import pytest

from planbus.common.threads import run_loop
from planbus_bus.bus import open_bus
from planbus_bus.encoding.blobs import BlobMissing, Blobs
from planbus_bus.stores.runlog import UnreadableLog
from planbus_bus.subjects import token
from planbus_bus.transport.address import Address
from planbus_bus.transport.jetstream import Outgoing
from planbus_bus.transport.replies import NoReply
from planbus_schemas.codes import RunStatus
from planbus_schemas.errors import Unreachable
from planbus_schemas.events import Record, TimerSet
from planbus_schemas.messages import Envelope, Tick
from planbus_schemas.tools import ToolSpec
from support.parts import a_bus, envelope, pulling, stored
from support.servers import Server
from support.services import eventually


@pytest.fixture
async def bus(nats):
    async with a_bus() as bus:
        yield bus


async def test_a_read_of_many_subjects_is_repeated_if_its_reply_is_lost(bus, monkeypatch):
    monkeypatch.setattr("planbus_bus.transport.api.TIMEOUT_SECONDS", 0.2)
    publish, sent = bus.js.connection.publish, []

    async def lose_the_first(subject, data, *more):
        sent.append(is_read := b"multi_last" in data)
        return (is_read and sent.count(True) == 1) or await publish(subject, data, *more)

    monkeypatch.setattr(bus.js.connection, "publish", lose_the_first)
    async with asyncio.timeout(20):
        assert await bus.js.last_of_each(bus.subjects.stream("log"), [f"{bus.subjects.root}.log.none"]) == []
    assert sent.count(True) == 2


def record(commit, v=1):
    return Record(
        v=v, commit=commit, run_id="r", trace_id="t", at=0, status=RunStatus.RUNNING, events=[TimerSet(at=1)]
    )


async def commits(bus):
    return [each and each.commit async for _, each in bus.log.read("r")]


def lose_next_reply(bus, monkeypatch):
    request = bus.connection.request

    async def once(*args):
        monkeypatch.setattr(bus.connection, "request", request)
        await request(*args)
        raise NoReply

    monkeypatch.setattr(bus.connection, "request", once)


async def test_of_racing_appends_exactly_one_wins(bus):
    results = await asyncio.gather(*(bus.log.append(record(f"c{i}"), 0) for i in range(20)))
    [winner] = [i for i, seq in enumerate(results) if seq]
    assert await commits(bus) == [f"c{winner}"]


async def test_an_append_whose_ack_is_lost_is_recognised_and_stored_once(bus, monkeypatch):
    lose_next_reply(bus, monkeypatch)
    assert await bus.log.append(record("mine"), 0) == 1
    assert await commits(bus) == ["mine"]


async def test_observers_receive_only_committed_records(bus):
    received = []

    async def receive(message):
        received.append(message.data)

    await bus.connection.subscribe(bus.subjects.of("events", "r"), receive)
    seq = await bus.log.append(record("first"), 0)
    assert await bus.log.append(record("stale"), 0) is None
    await bus.log.append(record("second"), seq)
    await eventually(lambda: received and b"second" in received[-1])
    assert len(received) == 2


async def test_a_long_log_is_read_past_malformed_messages_and_leaves_no_consumer(bus):
    seq = 0
    for n in range(1200):
        seq = await bus.log.append(record(str(n)), seq)
    await bus.js.store(bus.subjects.of("log", "r"), b'{"stream":"x","seq":1}')
    assert await commits(bus) == [*map(str, range(1200)), None]
    assert (await bus.js.api(f"STREAM.INFO.{bus.subjects.stream('log')}"))["state"]["consumer_count"] == 0


async def test_a_record_of_a_newer_format_is_never_skipped(bus):
    await bus.log.append(record("future", v=2), 0)
    with pytest.raises(UnreadableLog, match="Upgrade planbus"):
        await commits(bus)


async def test_a_call_is_either_started_or_withdrawn_never_both(bus):
    for n in range(20):
        competitors = [bus.claims.start("p", "r", str(n), 1, 1), bus.claims.withdraw("p", "r", str(n))]
        results = await asyncio.gather(*(competitors if n % 2 else competitors[::-1]))
        competitor, withdrawn = results if n % 2 else results[::-1]
        assert (competitor is None) != withdrawn


async def test_a_claim_whose_ack_is_lost_is_still_ours(bus, monkeypatch):
    lose_next_reply(bus, monkeypatch)
    assert await bus.claims.start("p", "r", "c", 1, 1) is None
    assert (await bus.claims.start("p", "r", "c", 1, 2)).delivery == 1


async def test_racing_writers_of_a_blob_leave_one_copy_and_damage_is_noticed(bus):
    data = bytes(range(256)) * 8000
    writers = [Blobs(bus.js, bus.subjects) for _ in range(4)]
    [blob] = set(await asyncio.gather(*(writer.put("r", data) for writer in writers)))
    assert await writers[0].get("r", blob) == data
    chunks = await stored(bus, "blob")
    assert sum(len(chunk.data) for chunk in chunks) == len(data)
    await bus.js.api(f"STREAM.PURGE.{bus.subjects.stream('blob')}", {"filter": chunks[1].subject})
    with pytest.raises(BlobMissing):
        await bus.blobs.get("r", blob)


async def test_timers_fire_in_order_and_never_early(bus):
    now = time.time()
    for name, at in (("late", now + 0.6), ("soon", now + 0.3)):
        await bus.js.store(*bus.timers.message("r", name, at, await bus.codec.encode(envelope(Tick(at=at)))))
    async with pulling(bus.timers.due) as take:
        for at in (now + 0.3, now + 0.6):
            fired = await bus.codec.decode((await take()).data, Envelope)
            assert fired.payload.at == at <= time.time() + 0.001


async def test_the_registry_outlives_its_writer_and_unregisters_on_request(bus):
    specs = [ToolSpec(name=name) for name in ("a.b", "a_b", "A_b", "x/y")]
    async with a_bus() as writer:
        await writer.registry.register(specs)
    await bus.registry.refresh()
    assert list(bus.registry.pools.values()) == specs
    assert len({bus.subjects.consumer(spec.pool).lower() for spec in specs}) == 4
    await bus.registry.unregister(["default:a.b"])
    await bus.registry.refresh()
    assert list(bus.registry.pools.values()) == specs[1:]


@pytest.mark.slow
async def test_a_deleted_consumer_is_recreated(bus):
    async with pulling(lambda deliver: bus.calls.queue("p", 1, deliver)) as take:
        await bus.js.api(f"CONSUMER.DELETE.{bus.subjects.stream('call')}.{bus.subjects.consumer('p')}")
        await bus.js.store(bus.subjects.of("call", "p"), b"work")
        assert (await take()).data == b"work"


async def test_a_connection_that_the_server_closes_for_good_comes_back_subscribed(bus):
    received = asyncio.Event()
    await bus.notifications.signal("ping", received.set)
    first = bus.connection._client
    await bus.connection.publish("x" * 5000)
    await eventually(lambda: bus.connection._client is not first and bus.connection.up)
    await bus.connection.publish("ping")
    await asyncio.wait_for(received.wait(), 30)


def test_writes_that_meet_a_reset_socket_are_retried_on_the_services_own_loop(nats):
    async def main():
        async with a_bus() as bus:
            client = bus.connection._client
            # As after a reset: the flusher has died of it, and the reader has not noticed yet.
            client._flusher_task.cancel()
            await asyncio.sleep(0)
            client._transport._io_writer.transport.abort()
            await asyncio.sleep(0)
            assert await bus.log.append(record("mine"), 0) == 1

    run_loop(main())


async def test_closing_ends_a_reconnect_that_swallows_its_cancellation(bus, monkeypatch):
    dialling = asyncio.Event()

    async def dial():
        with contextlib.suppress(asyncio.CancelledError):
            if not dialling.is_set():
                dialling.set()
                await asyncio.Event().wait()
        return False

    monkeypatch.setattr(bus.connection, "_dial", dial)
    await bus.connection._client.close()
    await dialling.wait()
    await bus.connection.close()
    await eventually(bus.connection._reconnecting.done, 10)


@pytest.mark.parametrize(
    ("flags", "credentials", "words"),
    [(["-n", "plain"], "", "without JetStream"), (["--auth", "right"], "s3cret@", "refused the credentials")],
)
async def test_an_unfit_server_is_named_without_its_secret(tmp_path, flags, credentials, words):
    server = Server(tmp_path, *flags)
    try:
        with pytest.raises(Unreachable, match=words) as caught:
            async with open_bus(
                server.url.replace("//", f"//{credentials}"), None, name="test", retry_timeout=1
            ):
                pass
    finally:
        server.kill()
    assert "s3cret" not in str(caught.value)


def test_an_address_hides_its_credentials():
    assert str(Address("nats://u:p@ss@a:1,nats://tok@b:2", "t")) == "nats://a:1,nats://b:2"


def test_any_text_is_one_literal_token_and_none_collide():
    texts = ["", "%", "a.b", "a%2Eb", "*", ">", "a b", "a\r\nb", "é", "x" * 5000, "x" * 5001]
    tokens = [token(text) for text in texts]
    assert len(set(tokens)) == len(texts)
    assert not any(set(each) & set(".*> \r\n") or not 0 < len(each) < 2500 for each in tokens)


@pytest.mark.parametrize(("count", "size"), [(0, 1), (3, 1), (5, 40_000), (1030, 1)])
async def test_a_read_is_whole_however_many_replies_it_takes(bus, count, size):
    stream, root = bus.subjects.stream("claim"), bus.subjects.of("claim.test")
    messages = [Outgoing(f"{root}.{n % 2}.{n}", b"x" * size) for n in range(2 * count)]
    await bus.js.store_in_order(messages)
    wanted = [each.subject for each in messages[::2]]
    for read in bus.js.read, bus.js.read_sparse:
        found = [each async for each in read(stream, f"{root}.0.*")]
        assert [each.subject for each in found] == wanted
        for skipped in {1, count} if count else ():
            rest = read(stream, f"{root}.0.*", found[skipped - 1].seq)
            assert [each.subject async for each in rest] == wanted[skipped:]


async def test_a_read_goes_on_when_a_direct_reply_is_cut_short_or_lost(bus, monkeypatch):
    stream, root = bus.subjects.stream("claim"), bus.subjects.of("claim.test")
    await bus.js.store_in_order([Outgoing(f"{root}.{n}", b"%d" % n) for n in range(4)])
    query = bus.js.direct.query
    for kept in 0, 1:

        async def cut_short(*args, kept=kept):
            return (await query(*args))[0][:kept], {}

        monkeypatch.setattr(bus.js.direct, "query", cut_short)
        for read in bus.js.read, bus.js.read_sparse:
            assert [each.data async for each in read(stream, f"{root}.*")] == [b"0", b"1", b"2", b"3"]
