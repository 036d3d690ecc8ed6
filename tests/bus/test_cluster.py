"""The bus on a cluster. Elections are slow, so they are tested by `make chaos`."""

import asyncio
import logging
import socket

import pytest

import planbus
from planbus_bus.bus import open_bus
from planbus_bus.messaging import claim_probe
from planbus_bus.provisioning.streams import ensure_streams
from planbus_bus.subjects import Subjects
from planbus_bus.transport.address import Address
from planbus_bus.transport.api import Refused
from planbus_bus.transport.connection import Connection
from planbus_bus.transport.jetstream import JetStream
from planbus_schemas.errors import BadInput, Unreachable
from support.cluster import Cluster
from support.parts import a_bus
from support.services import eventually


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
async def bus(cluster):
    async with open_bus(cluster.url, "shared", name="test", retry_timeout=60) as bus:
        yield bus


async def replicas(bus):
    names = (await bus.js.api("STREAM.NAMES", {"subject": f"{bus.subjects.root}.>"}))["streams"]
    return {(await bus.js.api(f"STREAM.INFO.{name}"))["config"]["num_replicas"] for name in names}


async def test_racing_clients_make_one_namespace_of_three_replicas_whichever_urls_are_dead(cluster):
    async def count(url):
        async with planbus.connect(
            f"nats://127.0.0.1:{deaf.getsockname()[1]},{url}", namespace="shared"
        ) as client:
            await client.world.update("n", lambda n: n + 1, default=0)
            return await replicas(client._bus)

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert await asyncio.gather(*(count(node.url) for node in cluster.nodes)) == [{3}] * 3
    async with planbus.connect(cluster.url, namespace="shared") as client:
        assert [fact.value for fact in await client.world.history("n")] == [1, 2, 3]


async def test_a_router_warns_of_single_replicas_and_adds_more_only_on_request(cluster, monkeypatch, caplog):
    monkeypatch.setenv("PLANBUS_REPLICAS", "1")
    async with planbus.connect(cluster.url, namespace="old") as client:
        await client.world.put("kept", 1)
        for chosen, expected in ("", 1), ("3", 3), ("1", 3):
            monkeypatch.setenv("PLANBUS_REPLICAS", chosen)
            caplog.clear()
            with caplog.at_level(logging.WARNING, "planbus.bus"):
                async with planbus.App().serve(cluster.url, namespace="old"):
                    assert await replicas(client._bus) == {expected}
            assert ("PLANBUS_REPLICAS=3" in caplog.text) == (not chosen)
        assert (await client.world.get("kept")).value == 1


async def test_the_wait_for_the_nodes_to_create_a_stream_is_bounded(bus, monkeypatch):
    request, asks = bus.connection.request, []
    monkeypatch.setattr(bus.connection, "request", lambda *args: asks.append(args[0]) or request(*args))
    asking = asyncio.create_task(bus.js.last_seq("late"))
    await eventually(lambda: asks.count("$JS.API.STREAM.INFO.late") > 1 or asking.done())
    await bus.js.api("STREAM.CREATE.late", {"name": "late"})
    assert await asking == 0
    monkeypatch.setattr("planbus_bus.transport.api._NO_STREAM_TRIES", 2)
    with pytest.raises(Refused, match="stream not found"):
        await bus.js.last_seq("never")


async def test_too_few_nodes_are_waited_for_and_then_named(bus, monkeypatch):
    monkeypatch.setenv("PLANBUS_REPLICAS", "5")
    with pytest.raises(Unreachable, match="has no 5 nodes"):
        await ensure_streams(JetStream(bus.connection, 0.1), Subjects("five"))


@pytest.mark.parametrize(("text", "words"), [("3", "in no cluster"), ("0", "1 to 5"), ("three", "1 to 5")])
async def test_an_impossible_number_of_replicas_is_refused(nats, monkeypatch, text, words):
    monkeypatch.setenv("PLANBUS_REPLICAS", text)
    with pytest.raises(BadInput, match=words):
        async with a_bus():
            pass


async def test_a_snapshot_is_complete_though_replicas_lag_or_are_silent(cluster, monkeypatch):
    async with planbus.connect(cluster.url, namespace="shared") as client:
        behind = (await client.world.put("lag/a", "old")).revision
        await client.world.put_many({"lag/a": "new", "lag/b": "new"})
        direct, answers = client._bus.js.direct.query, []

        async def from_any_replica(stream, query, timeout):
            answer = answers.pop(0) if answers and "multi_last" in query else "current"
            if answer == "silent":
                return [], {}
            return await direct(stream, query | ({"up_to_seq": behind} if answer == "lags" else {}), timeout)

        monkeypatch.setattr(client._bus.js.direct, "query", from_any_replica)
        answers += ["lags", "silent", "lags"]
        assert [fact.value for fact in await client.world.list("lag/")] == ["new", "new"]
        answers += ["lags"]
        assert (await client.world.get_many(["lag/b"]))["lag/b"].value == "new"
        assert not answers


async def test_a_write_that_a_deposed_leader_refuses_and_the_new_one_commits_is_applied_once(
    cluster, monkeypatch
):
    async with planbus.connect(cluster.url, namespace="shared") as client:
        js, facts = client._bus.js, client._bus.facts
        swap_all, in_flight = js.swap_all, []

        async def refuse(writes):
            in_flight.append(writes)
            monkeypatch.setattr(js, "swap_all", swap_all)

        monkeypatch.setattr(js, "swap_all", refuse)
        monkeypatch.setattr(facts, "back_off", lambda _: swap_all(in_flight.pop()))
        await client.world.update("once", lambda n: n + 1, default=0)
        assert [fact.value for fact in await client.world.history("once")] == [1]


async def test_an_executor_that_is_failing_over_keeps_its_calls(cluster, bus, monkeypatch):
    monkeypatch.setattr(claim_probe, "_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(claim_probe, "_FAIL_OVER_SECONDS", {"gone": 60, "silent": 60})
    request, asks = bus.connection.request, []
    monkeypatch.setattr(bus.connection, "request", lambda *args: asks.append(args) or request(*args))
    asking = asyncio.create_task(bus.claim_probe.ask("mover", "call"))
    await eventually(lambda: len(asks) > 1 or asking.done())
    async with open_bus(cluster.url, "shared", name="test", retry_timeout=60) as mover:
        await mover.claim_probe.answer("mover", lambda call: True)
        assert await asking == "held"
    monkeypatch.setattr(claim_probe, "_FAIL_OVER_SECONDS", {"gone": 0.1, "silent": 60})
    assert await bus.claim_probe.ask("mover", "call") == "gone"


async def test_a_process_that_was_given_one_node_fails_over_to_the_others(cluster):
    connection = Connection(Address(cluster.nodes[0].url), "test")
    await connection.open()
    try:
        back = connection.next_reconnect()
        await connection.fail_over(0)
        await back
        assert connection._client.connected_url.port in [node.port for node in cluster.nodes[1:]]
    finally:
        await connection.close()


async def test_a_read_is_whole_though_a_replica_says_that_it_has_no_more(bus, monkeypatch):
    stream, root = bus.subjects.stream("claim"), bus.subjects.of("claim.test")
    seqs = [await bus.js.store(f"{root}.{n}", b"x") for n in range(3)]
    query = bus.js.direct.query

    async def lagging(*args):
        found = [each for each in (await query(*args))[0] if each.seq < seqs[-1]]
        return found, {"Status": "204", "Nats-Num-Pending": "0"}

    monkeypatch.setattr(bus.js.direct, "query", lagging)
    for read in bus.js.read, bus.js.read_sparse:
        assert [each.seq async for each in read(stream, f"{root}.*")] == seqs
