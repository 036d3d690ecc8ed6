"""On accounts with the limits that hosted NATS sets."""

import asyncio
import contextlib
import itertools
import json
import math
import time
from types import SimpleNamespace

import pytest

import planbus
from planbus import PlanbusError, StorageFull
from planbus.admin.backups.archive import reading
from planbus.admin.backups.transfer import back_up, restore
from planbus.history.reader import History
from planbus.hosting.app import definition_of
from planbus.hosting.health import Health
from planbus.hosting.roles import Roles, host
from planbus.router.retention import tombstone_of
from planbus_bus.bus import open_bus
from planbus_bus.provisioning.store_format import mark_restoring
from planbus_schemas.errors import NotGranted
from support.cluster import Cluster
from support.depot import LARGE, chain, question_of, subjects_in
from support.hosted import Hosted, under_an_operator
from support.parts import stored
from support.secured import secured
from support.services import eventually

MIB = 1 << 20
SMALL = {"max_bytes_required": True, "max_file": 10 * MIB, "max_streams": 10, "max_consumers": 100}


@pytest.fixture
def account(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:

        def start(**limits):
            server = stack.enter_context(Hosted(tmp_path, **limits))
            monkeypatch.setenv("NATS_URL", server.url)
            return server

        yield start


async def configs(bus):
    """Of the namespace's streams, by area."""
    infos = [await bus.js.api(f"STREAM.INFO.{bus.subjects.stream(area)}") for area in bus.subjects.areas()]
    return dict(zip(bus.subjects.areas(), (info["config"] for info in infos), strict=True))


async def reserved(bus):
    return sum(config["max_bytes"] for config in (await configs(bus)).values())


async def fill(bus, area, sizes=(50_000, 500, 1)):
    """Gives the number of messages that were taken."""
    count = 0
    for size in sizes:
        with pytest.raises(StorageFull):
            for _ in range(2000):
                subject = bus.subjects.of(area, "ballast", "of", str(count))
                await bus.js.store(subject, b"x" * size)
                count += 1
    return count


async def test_runs_questions_and_dead_letters_are_kept_apart_in_ten_streams(account, app):
    account(**SMALL)
    async with app.serve(), planbus.connect() as client:
        bus = client._bus
        assert (await bus.js.api("INFO"))["streams"] == 10
        await bus.dead_letters.put("first", b"junk", "it is junk")
        runs = [await client.submit(plan=chain("scribble", f"wire {name}", "large")) for name in "ab"]
        for run in runs:
            await question_of(run, "approval")
        await eventually(lambda: counted(bus, 2))
        assert [entry.subject for entry in await bus.dead_letters.newest(1)] == ["first"]
        for run in runs:
            await run.approve()
            assert (await run.result(30)).answer == LARGE
        await eventually(lambda: counted(bus, 0))
        await runs[0].delete()

        async def is_unlisted():
            return [each.run_id for each in await client.runs()] == [runs[1].id]

        async def has_no_blobs():
            return not any(each.startswith(f"blob.{runs[0].id}") for each in await subjects_in(bus))

        await eventually(is_unlisted)
        # The tombstone unlists the run, and the purge follows it.
        await eventually(has_no_blobs)


async def counted(bus, questions):
    return await bus.indexes.count_questions() == questions


async def test_dead_letters_among_the_claims_are_bounded_and_expire(account, monkeypatch):
    monkeypatch.setattr("planbus_bus.stores.dead_letters._KEPT_WHEN_MERGED", 2)
    account(**SMALL)
    async with planbus.connect() as client:
        bus = client._bus
        await bus.claims.swap("kept", value=1, version=0)
        for name in "abc":
            await bus.dead_letters.put(name, b"junk", "it is junk")
        await bus.admission.measure()
        assert [entry.subject for entry in await bus.dead_letters.newest(10)] == ["c", "b"]
        assert (await bus.claims.get("kept"))[1] == 1
        last = f"$JS.API.DIRECT.GET.{bus.subjects.stream('aside')}.{(await stored(bus, 'aside'))[0].subject}"
        assert (await bus.connection.request(last)).headers["Nats-TTL"] == "168h"


async def test_a_backup_moves_a_waiting_run_into_a_small_account(account, app, nats, tmp_path):
    async with app.serve(), planbus.connect() as client:
        run = await client.submit(plan=chain("large", "wire w"))
        await question_of(run, "approval")
        await back_up(client._bus, tmp_path / "backup")
    account(**SMALL)
    async with open_bus(None, None, name="test", retry_timeout=10, restoring=True) as bus:
        # As after a restore that broke off, whose streams are made again.
        await mark_restoring(bus.js, bus.subjects, under_way=True)
        with reading(tmp_path / "backup") as archive:
            await restore(bus, archive, final=True)
    async with app.serve(), planbus.connect() as client:
        await client.run(run.id).approve()
        assert (await client.run(run.id).result(30)).answer == "w"


async def test_a_namespace_keeps_its_streams_when_the_limit_changes(account):
    server = account()
    async with planbus.connect(namespace="wide") as client:
        server.allow(max_streams=23)
        await eventually(lambda: allows(client._bus, "max_streams", 23))
    for namespace, streams in ("narrow", 10), ("wide", 13):
        async with planbus.connect(namespace=namespace) as client:
            assert len(await configs(client._bus)) == streams
            assert (await client._bus.js.api("INFO"))["streams"] == 23


async def allows(bus, name, value):
    return (await bus.js.api("INFO"))["limits"][name] == value


async def test_competitors_make_two_namespaces_that_have_half_of_the_storage_each(account):
    async def size(namespace):
        async with planbus.connect(namespace=namespace) as client:
            await client._bus.admission.measure()

    account(max_bytes_required=True, max_file=200 * MIB, max_streams=20)
    await asyncio.gather(*map(size, "aaabbb"))
    for namespace in "ab":
        async with planbus.connect(namespace=namespace) as client:
            assert 99 * MIB < await reserved(client._bus) <= 100 * MIB


async def test_no_stream_is_larger_than_the_account_allows(account):
    account(max_bytes_required=True, disk_max_stream_bytes=3 * MIB)
    async with planbus.connect() as client:
        assert {config["max_bytes"] for config in (await configs(client._bus)).values()} == {3 * MIB}


async def test_a_server_that_has_less_than_the_account_may_use_gives_what_it_has(account):
    account(server={"max_file_store": 500 * MIB}, max_bytes_required=True)
    async with planbus.connect() as client:
        sizes = {area: config["max_bytes"] for area, config in (await configs(client._bus)).items()}
        assert min(sizes["log"], sizes["blob"]) > 50 * MIB and min(sizes.values()) > MIB


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"max_streams": 9}, r"needs 10 streams, and the account allows 9 \(max_streams\)"),
        ({"max_consumers": 7}, "needs 8 consumers on a stream, and the account allows 7"),
        ({"max_file": 9 * MIB}, "needs 10.0 MiB for its streams, and the account allows 9.0 MiB"),
        ({"disk_max_stream_bytes": MIB // 2}, "streams of 1.0 MiB, and the account allows 512 KiB"),
    ],
)
async def test_too_small_an_account_is_refused_before_any_stream_is_made(account, tmp_path, limits, words):
    account(**SMALL | limits)
    with pytest.raises(PlanbusError, match=words):
        async with planbus.connect():
            pass
    assert not list(tmp_path.glob("store/**/planbus_*"))


async def test_a_service_names_the_limit_and_starts_once_it_is_raised(account, monkeypatch):
    monkeypatch.setattr("planbus_bus.provisioning.streams._OVER_LIMIT_SECONDS", 0.05)
    server, health = account(max_streams=4), Health()

    async def serve():
        waiting = {"retry_timeout": None, "connect_timeout": math.inf, "problems": health.problems}
        async with open_bus(None, None, name="test", **waiting) as bus:
            return bus.connection.problems.current()

    serving = asyncio.create_task(serve())
    await eventually(lambda: "needs 10 streams, and the account allows 4" in health.why_not_ready())
    server.allow(max_streams=10)
    assert await asyncio.wait_for(serving, 30) == []


@pytest.mark.parametrize("area", ["log", "blob", "claim", "world", "call", "registry", "request"])
async def test_a_full_stream_refuses_messages_and_drops_none(account, area):
    account(**SMALL)
    async with planbus.connect() as client:
        assert await fill(client._bus, area) == len(await stored(client._bus, area)) > 20


@pytest.mark.parametrize("area", ["log", "blob", "claim"])
async def test_one_full_stream_refuses_runs_until_the_account_grows(account, app, monkeypatch, area):
    monkeypatch.setattr("planbus_bus.stores.admission._FRESH_SECONDS", 0)
    server = account(**SMALL)
    async with planbus.connect() as client:
        bus = client._bus
        await fill(bus, area, [50_000])
        with pytest.raises(StorageFull, match=f"{bus.subjects.stream(area)} is too full.*of 1.0 MiB"):
            await client.submit(plan=chain("echo e"))
        assert await bus.admission.measure() > 0.9
        server.allow(**SMALL | {"max_file": 100 * MIB})
        await eventually(lambda: allows(bus, "max_storage", 100 * MIB))
        async with app.serve():
            await eventually(lambda: has_grown(bus))
            assert (await (await client.submit(plan=chain("charge c", "large"))).result(30)).answer == LARGE


@pytest.mark.slow
async def test_an_accepted_run_waits_at_a_full_log_and_goes_on_when_the_account_grows(account, app, caplog):
    server = account(**SMALL)
    async with app.serve(), planbus.connect() as client:
        run = await client.submit(plan=chain("hold h", "charge c"))
        await eventually(lambda: "h" in app.did)
        await fill(client._bus, "log")
        app.gate.set()
        await eventually(lambda: "work waits until storage is freed" in caplog.text)
        server.allow(**SMALL | {"max_file": 100 * MIB})
        assert (await run.result(30)).answer == "c"
    assert app.did == ["h", "c"]


async def has_grown(bus):
    return await reserved(bus) > 99 * MIB


async def test_an_operators_size_is_kept_and_counts_for_admission(account, monkeypatch):
    monkeypatch.setattr("planbus_bus.stores.admission._FRESH_SECONDS", 0)
    server = account()
    async with planbus.connect() as client:
        bus = client._bus
        config = (await configs(bus))["log"] | {"max_bytes": MIB, "discard": "new"}
        await bus.js.api(f"STREAM.UPDATE.{config['name']}", config)
        await fill(bus, "log", [50_000])
        server.allow(max_bytes_required=True)
        await eventually(lambda: allows(bus, "max_bytes_required", True))
        await bus.admission.measure()
        with pytest.raises(StorageFull, match="LOG is too full"):
            await client.submit(plan=chain("echo e"))


async def test_timers_wait_for_capacity_and_none_is_dropped(account):
    account(**SMALL)
    async with open_bus(None, None, name="test", retry_timeout=None) as bus:
        made, data = [], b"x" * 5000

        async def set_timers():
            for number in itertools.count():
                await bus.timers.wait_for_capacity(data)
                await bus.js.store(*bus.timers.message("r", str(number), time.time() + 3600, data))
                made.append(number)

        setting = asyncio.create_task(set_timers())
        await eventually(lambda: "TIMER is full" in "".join(bus.connection.problems.current()))
        count = len(made)
        assert len(await stored(bus, "timer")) == count > 100
        await bus.js.api(f"STREAM.PURGE.{bus.subjects.stream('timer')}")
        await eventually(lambda: len(made) > count)
        setting.cancel()


async def test_a_router_sets_no_timer_that_would_push_out_another(account, app):
    account(**SMALL)
    async with planbus.connect() as client:
        bus = client._bus
        run = await client.submit(plan=chain({"tool": "charge", "args": {"name": "d"}, "delay": 0.05}))
        await bus.js.store_all([bus.timers.message("r", str(n), 2e9, b"x" * 50_000) for n in range(19)])
        health = Health()
        async with host(
            Roles(router="service", bus_context=health.watch_bus, app=definition_of(app), executor=True),
            None,
            None,
        ):
            health.stage = None
            await eventually(lambda: "TIMER is full" in (health.why_not_ready() or ""))
            await bus.js.api(f"STREAM.PURGE.{bus.subjects.stream('timer')}")
            assert (await run.result(30)).answer == "d"


async def test_a_run_can_be_deleted_from_a_full_stream_of_claims(account, app, monkeypatch):
    account(**SMALL)
    async with planbus.connect() as client:
        bus = client._bus
        async with app.serve():
            run = await client.submit(plan=chain("charge a", "charge b", "charge c"))
            await run.result(30)
        await fill(bus, "claim")
        history = History(bus.log, run.id)
        await history.catch_up()
        monkeypatch.setattr(
            "planbus_bus.stores.purge.time", SimpleNamespace(time=lambda: time.time() + 86_400)
        )
        await bus.purger.delete(tombstone_of(history.run, "test", time.time()), history.seq)
        assert [each.run_id async for each in bus.purger.pending_purges()] == [run.id]


@pytest.fixture
def roles_in_a_small_account(tmp_path):
    def limit(keys):
        text = (path := keys / "accounts.conf").read_text()
        path.write_text(text.replace('"enabled"', json.dumps(SMALL)))

    users = {
        "router": {"role": "router"},
        "worker": {
            "role": "executor",
            "tools": ["echo", "large", "charge", "hold", "wait", "wire", "scribble"],
        },
        "web": {"role": ["client", "approver"]},
    }
    with secured(tmp_path, users, limit) as place:
        yield place


async def test_each_role_may_do_its_work_and_no_more_in_ten_streams(roles_in_a_small_account, app):
    place = roles_in_a_small_account
    async with (
        place.login("router", host(Roles(router="service"), None, None)),
        place.login("worker", host(Roles(app=definition_of(app), executor=True), None, None)),
        place.login("worker", open_bus(None, None, name="test", retry_timeout=10)) as worker,
        place.login("web", planbus.connect()) as web,
    ):
        run = await web.submit(plan=chain("scribble", "wire w"))
        async with contextlib.aclosing(web.questions()) as questions:
            await run.approve(await anext(questions))
        assert (await run.result(30)).answer == "w"
        await worker.dead_letters.put("junk", b"junk", "it is junk")
        assert web._bus.subjects.merged and len(await web._bus.dead_letters.newest(5)) == 1
        with pytest.raises(NotGranted):
            await stored(worker, "run")


def tier(streams, storage):
    return {"streams": streams, "disk_storage": storage * MIB, "consumer": 100, "max_bytes_required": True}


@pytest.mark.slow
async def test_a_cluster_with_tiers_gets_as_many_replicas_as_fit(tmp_path, monkeypatch, app):
    accounts = {
        "single": ({"tiered_limits": {"R1": tier(10, 50)}}, 1, 50),
        "few_replicated": ({"tiered_limits": {"R1": tier(20, 100), "R3": tier(2, 10)}}, 1, 50),
        "replicated": ({"tiered_limits": {"R1": tier(25, 500), "R3": tier(10, 100)}}, 3, 100),
        "only_replicated": ({"tiered_limits": {"R3": tier(10, 40)}}, 3, 40),
        "flat": (tier(10, 90), 3, 30),
    }
    config, credentials = under_an_operator(**{name: each[0] for name, each in accounts.items()})
    with Cluster(tmp_path, config=config) as cluster:
        for name, (_, replicas, size) in accounts.items():
            (tmp_path / name).write_text(credentials[name])
            monkeypatch.setenv("NATS_CREDS", str(tmp_path / name))
            async with app.serve(cluster.url), planbus.connect(cluster.url) as client:
                run = await client.submit(plan=chain(f"charge {name}", "large"))
                assert (await run.result(60)).answer == LARGE
                assert {each["num_replicas"] for each in (await configs(client._bus)).values()} == {replicas}
                assert (size - 1) * MIB < await reserved(client._bus) <= size * MIB
