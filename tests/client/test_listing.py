"""The filters of `client.runs`, and the index behind them."""

import time
from datetime import UTC, date, datetime, timedelta

import pytest
from msgspec.structs import replace

from planbus import BadInput
from planbus.client.filters import run_filter, timestamp
from planbus.client.listing import newest
from planbus_bus.stores import indexes
from planbus_bus.stores.run_entries import Selection
from planbus_schemas.codes import RunStatus
from planbus_schemas.outcomes import Summary
from support.billing import LOOKUP, ORDER, asking, billing, ended, ids, refund
from support.services import eventually


async def entries(client):
    bus = client._bus
    return [each.subject async for each in bus.js.read(bus.subjects.stream("run"), bus.subjects.under("run"))]


async def test_each_filter_finds_its_runs(client):
    async with billing().serve(), billing("other").serve():
        await ended(client, "early", ORDER, 42)
        middle = time.time()
        await ended(client, "fine", LOOKUP, principal={"tenant": "42", "user": "ann"})
        await ended(client, "theirs", ORDER, "globex", app="other")
        await (stopped := await asking(client, "stopped", refund(1), 42)).cancel()
        await stopped.result(30)
        await asking(client, "parked", refund(1), "globex")
    await client.submit(plan=LOOKUP, run_id="queued", principal={"tenant": 42})

    async def found(**filters):
        return ids(await client.runs(**filters))

    assert await found(principal={"tenant": 42}) == ["queued", "stopped", "fine", "early"]
    assert await found(principal={"tenant": "42"}, status="failed") == ["early"]
    assert await found(principal={"user": "ann"}) == ["fine"]
    assert await found(principal={"user": "ann", "tenant": "globex"}) == []
    assert await found(app="other") == ["theirs"]
    assert await found(status="waiting") == ["parked"]
    assert await found(status="cancelled") == await found(error="cancelled") == ["stopped"]
    assert await found(error="tool_error") == ["theirs", "early"]
    assert await found(error="tool_error", status="succeeded") == []
    assert await found(until=middle) == ["early"]
    assert await found(since=middle, status="failed") == ["theirs"]
    assert await found(since=datetime.now() + timedelta(hours=1)) == []
    assert await found(tool="charge") == ["theirs", "early"]
    assert await found(tool="other:charge") == ["theirs"]
    assert await found(tool="refund") == []
    assert await found(since="1h", limit=2) == ["queued", "parked"]
    early = (await client.runs())[-1]
    assert (early.principal, early.status, early.error) == ({"tenant": 42}, "failed", "tool_error")


async def test_a_success_has_one_entry_a_failure_two_and_a_deleted_run_none(client):
    async with billing().serve():
        fine = await ended(client, "fine", LOOKUP)
        assert len(await entries(client)) == 1
        bad = await ended(client, "bad", ORDER)
        assert len(await entries(client)) == 3
        await fine.delete()
        await bad.delete()

        async def is_empty():
            return not await entries(client)

        await eventually(is_empty)


async def test_a_principal_that_is_too_large_for_the_index_is_still_matched(client):
    principal = {"tenant": "a.b *" * 100, "claims": "x" * 400_000, "user": "ann"}
    run = await client.submit(plan=ORDER, principal=principal)
    assert ids(await client.runs(principal={"claims": principal["claims"]})) == [run.id]
    async with billing().serve():
        await run.result(30)
    [listed] = await client.runs(principal={"tenant": principal["tenant"], "user": "ann"}, status="failed")
    assert listed.principal == principal


async def test_the_server_leaves_out_other_tenants_outcomes_and_earlier_times(client, monkeypatch):
    monkeypatch.setattr(indexes, "_MAX_ROUTER_SKEW", 0)
    bus = client._bus

    async def store(numbers):
        runs = [
            Summary(
                run_id=f"r{n}",
                trace_id="",
                app="default",
                goal=None,
                started_at=time.time(),
                principal={"tenant": n % 2},
                status=RunStatus.FAILED if n % 3 == 0 else RunStatus.PLANNING,
            )
            for n in numbers
        ]
        await bus.store_all([bus.indexes.run_message(run) for run in runs])

    await store(range(300))
    since = time.time()
    await store(range(300, 1500))
    pages = bus.indexes.newest_runs(None, Selection(tenant="1", status=RunStatus.FAILED), since)
    assert [run.run_id async for page in pages for _, run in page] == [f"r{n}" for n in range(1497, 300, -6)]


async def test_a_position_continues_a_filtered_listing(client):
    async with billing().serve():
        for n in range(4):
            await ended(client, f"r{n}", ORDER, n % 2)
    where = run_filter(principal={"tenant": 1}, status="failed")
    first, second = [entry async for entry in newest(client._bus, 0, where=where)]
    assert [entry async for entry in newest(client._bus, 0, first.position, where=where)] == [second]
    assert ids([first.summary, second.summary]) == ["r3", "r1"]


def test_times_as_people_type_them():
    midnight = datetime.combine(date.today(), datetime.min.time())
    for ago, seconds in ("12h", 43_200), ("1h30m", 5400), ("1.5d", 129_600), (timedelta(minutes=2), 120):
        assert timestamp("since", ago) == pytest.approx(time.time() - seconds, abs=30)
    exact = {
        "today": midnight,
        "yesterday 18:00": midnight - timedelta(hours=6),
        "2026-03-05": datetime(2026, 3, 5),
        date(2026, 3, 5): datetime(2026, 3, 5),
        "2026-03-05 18:30": datetime(2026, 3, 5, 18, 30),
        "2026-03-05T18:30Z": datetime(2026, 3, 5, 18, 30, tzinfo=UTC),
        "2026-03-05T18:30:00+02:00": datetime(2026, 3, 5, 16, 30, tzinfo=UTC),
        "1772735400": datetime(2026, 3, 5, 18, 30, tzinfo=UTC),
    }
    assert {text: timestamp("since", text) for text in exact} == {k: v.timestamp() for k, v in exact.items()}


@pytest.mark.parametrize(
    ("filters", "said"),
    [
        *(({"since": when}, "is not a time") for when in ("", "12", 12, "last night", "3/4/2026", "-1h")),
        ({"until": float("nan")}, "is not a time"),
        ({"since": "1h", "until": "2h"}, "is not before"),
        *(({"principal": each}, "empty") for each in ({}, {"tenant": ""}, {"tenant": None})),
        ({"principal": "acme"}, "must be a mapping"),
        ({"status": "faild"}, 'Did you mean "failed"'),
        ({"error": "*"}, "is not an error code"),
        ({"app": ">"}, "cannot be an app name"),
        ({"tool": ""}, "cannot be a tool name"),
    ],
)
def test_a_bad_filter_is_refused(filters, said):
    with pytest.raises(BadInput, match=said):
        run_filter(**filters)


@pytest.mark.parametrize("index", ["current", "of format 1"])
async def test_a_failure_counts_at_the_time_that_it_failed(client, monkeypatch, index):
    monkeypatch.setattr(indexes, "_MAX_ROUTER_SKEW", 0)
    bus, subject = client._bus, client._bus.subjects.of("run", "a")
    async with billing().serve():
        run = await asking(client, "a", refund(1))
        if index == "of format 1":
            await bus.js.store(subject, bus.indexes.run_message((await client.runs())[0]).data)
        dusk = time.time()
        await run.deny()
        await run.result(30)
    if index == "of format 1":
        await bus.js.purge(bus.subjects.stream("run"), f"{subject}.>")
    dawn = time.time()

    async def found(**filters):
        return ids(await client.runs(**filters))

    assert await found(status="failed", since=dusk) == ["a"]
    assert ids((await client.retry(since=dusk, dry_run=True)).done) == ["a"]
    assert await found(status="failed", until=dusk) == await found(since=dusk) == []
    # As a late result does, this makes the log go on after the run has ended.
    seq, last = [each async for each in bus.log.read("a")][-1]
    assert await bus.log.append(replace(last, commit="late", at=dawn + 1, events=[]), seq)
    assert await found(error="denied", since=dusk, until=dawn) == ["a"]
    assert await found(status="failed", since=dawn) == []
