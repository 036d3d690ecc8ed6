"""Budgets over time, with a real server: across routers, through their deaths, and in `planbus usage`."""

import asyncio
import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from planbus import App, Context, Plan, Step
from planbus.admin.backups.archive import reading
from planbus.admin.backups.transfer import back_up, restore
from planbus.client.usage import read_usage
from planbus.router import accounting
from planbus_bus.bus import open_bus
from planbus_schemas.budgets import RunUsage, Spending, Use
from support.services import eventually, plan, step

APP = Path(__file__).parents[1] / "support" / "spending_app.py"
ACME = {"tenant": "acme"}


def monthly(**amounts):
    """A month's end is the one that a test is least likely to meet."""
    return {"budgets": [{"per": "tenant", "window": "month", **amounts}]}


def buying(usd, estimate=None, seconds=0):
    return plan(
        step("a", "buy", usd=usd, seconds=seconds) | ({"estimate": {"usd": estimate}} if estimate else {})
    )


def shop(name="default"):
    app = App(name)

    @app.tool(effect="write")
    async def buy(usd: float, ctx: Context, seconds: float = 0) -> float:
        await asyncio.sleep(seconds)
        ctx.spend(usd=usd)
        return usd

    return app


async def outcome(client, usd, principal=ACME, **more):
    return await (await client.submit(plan=buying(usd, usd), principal=principal, **more)).result(30)


async def settled(client, tenant="acme"):
    """The tenant's budget, once nothing of it is reserved."""

    async def released():
        [budget] = (await read_usage(client._bus, tenant=tenant)).budgets
        return not budget.reserved and budget

    return await eventually(released)


@pytest.mark.slow
@pytest.mark.parametrize(("estimate", "most"), [(0.25, 10), (None, 10), (0.2, 12.5)])
async def test_200_runs_on_two_routers_of_which_one_is_killed_keep_to_the_budget(
    services, client, estimate, most
):
    """With too low an estimate, one round of 50 calls may each cost 0.05 more than was reserved."""
    routers = services.start(routers=2, policy=monthly(usd=10), app=APP)[:2]
    submitting = asyncio.gather(
        *(client.submit(plan=buying(0.25, estimate, 0.3), principal=ACME) for _ in range(200))
    )
    await eventually(lambda: len(services.entries("buy")) >= 5)
    routers[0].kill()
    other = await outcome(client, 1, {"tenant": "globex"})
    outcomes = [await run.result(90) for run in await submitting]
    spent = sum(each["usd"] for each in services.entries("buy", tenant="acme"))
    print(f"estimate {estimate}: spent {spent} of 10")
    assert 10 <= spent <= most
    bought = round(spent / 0.25)
    codes = Counter(each.error and each.error.code for each in outcomes)
    assert (codes, other.status) == ({None: bought, "budget_exceeded": 200 - bought}, "succeeded")
    assert (await settled(client)).used == spent


@pytest.mark.slow
async def test_usage_shows_spending_that_outlasts_its_runs_and_a_restore(client, tmp_path):
    async with shop().serve(policy=monthly(usd=1)):
        first = await outcome(client, 0.75)
        await outcome(client, 0.5, {"tenant": "globex\x1b[2J"})
        await client.run(first.run_id).delete()
        await eventually(lambda: is_deleted(client, first.run_id))
        refused = await outcome(client, 0.5)
    assert "$0.75 used" in refused.error.message
    command = [sys.executable, "-m", "planbus"]
    table, data, explained = [
        (await asyncio.to_thread(subprocess.run, [*command, *more], capture_output=True, text=True)).stdout
        for more in (["usage"], ["usage", "--tenant", "acme", "--json"], ["explain", refused.run_id])
    ]
    rows = [line.split() for line in table.splitlines()]
    assert ["acme", "default", "(tools)", "$0.75", "0"] in rows and ["total", "$1.25", "0"] in rows
    assert "\x1b" not in table and "globex" not in data
    assert [(each["limit"], each["used"]) for each in json.loads(data)["budgets"]] == [(1, 0.75)]
    assert "budgets[0].usd" in explained and "router" in explained
    await back_up(client._bus, tmp_path / "backup")
    async with open_bus(None, f"{client._bus.namespace}-2", name="test", retry_timeout=30) as bus:
        with reading(tmp_path / "backup") as archive:
            await restore(bus, archive)
        assert [each.usd for each in (await read_usage(bus, tenant="acme")).spending] == [0.75]


async def is_deleted(client, run_id):
    head = (await client._bus.log.heads([run_id])).get(run_id)
    return head is None or head.deleted


async def test_spending_is_recorded_with_no_budget_and_a_free_run_stores_nothing(client):
    async with shop().serve():
        await outcome(client, 0)
        await outcome(client, 0.5)
        usage = await eventually(lambda: spending_of(client))
    assert [(each.tenant, each.usd) for each in usage] == [("acme", 0.5)]
    assert len([each async for each in client._bus.usage.read(0)]) == 1
    assert (await read_usage(client._bus, until=time.time() - 120, since="1d")).spending == []


async def spending_of(client):
    return (await read_usage(client._bus)).spending


async def test_a_reservation_that_no_run_stands_behind_is_released(client, monkeypatch):
    monkeypatch.setattr(accounting, "_AUDIT_SECONDS", 0.2)
    now = time.time()
    spending = (Spending(int(now), Use(0.25)),)
    left = RunUsage(
        at=now, records=1, tenant="acme", spending=spending, reserved=Use(0.75), run_id="never-stored"
    )
    await client._bus.usage.swap("0" * 16, left, 0)
    async with shop().serve(policy=monthly(usd=1)):
        assert (await outcome(client, 0.75)).status == "succeeded"
        assert (await settled(client)).used == 1


@pytest.mark.slow
async def test_a_cancelled_run_does_not_reserve_for_ever_for_a_call_whose_executor_died(services, client):
    _, executor = services.start(policy=monthly(usd=1) | {"unavailable_after": 3}, app=APP)
    run = await client.submit(plan=buying(1, 1, 60), principal=ACME)
    await eventually(lambda: services.entries("buy"))
    executor.kill()
    await run.cancel()
    assert (await run.result(30)).status == "cancelled"
    assert (await settled(client)).used == 0


async def test_a_child_runs_spending_counts_once_and_under_its_own_app(client):
    child = shop("child")
    child.planner(lambda state: Plan([Step("a", "buy", {"usd": 0.5})], answer="bought"))
    async with child.serve(), App("parent").serve(policy=monthly(usd=5, runs=5)):
        steps = [{"id": "c", "app": "child", "goal": "Buy one"}]
        run = await client.submit(plan=plan(*steps), app="parent", principal=ACME)
        assert (await run.result(30)).status == "succeeded"
        await eventually(lambda: spending_of(client))
        usage = await read_usage(client._bus, tenant="acme")
    assert [(each.app, each.usd) for each in usage.spending] == [("child", 0.5)]
    assert {each.unit: each.used for each in usage.budgets} == {"usd": 0.5, "runs": 1}


async def test_old_entries_are_removed_and_no_others(client):
    usage = client._bus.usage
    for number in range(9):
        await usage.swap(f"n{number}", RunUsage(at=100.0 * number), 0)
        await client._bus.claims.swap("other", str(number), value=1, version=0)
    await usage.remove_before(450)
    assert [nonce async for _, nonce, _ in usage.read(0)] == ["n5", "n6", "n7", "n8"]
    assert (await client._bus.claims.get("other", "0"))[1] == 1
