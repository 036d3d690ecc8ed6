"""Every filter finds the runs of the release's store, and those of a restored backup."""

import pytest

import planbus
from planbus.admin.backups.transfer import restore
from planbus_bus.bus import open_bus
from stores.recordings import Recorded, recorded
from stores.test_recorded import put_back, url  # noqa: F401
from support.billing import ids


@pytest.mark.parametrize("way", ["as it was", "upgraded", "from its backup"])
async def test_each_filter_agrees_with_the_logs(url, way):  # noqa: F811
    store = Recorded(recorded()[0])
    if way == "from its backup":
        async with open_bus(None, None, name="test", retry_timeout=20, restoring=True) as bus:
            await restore(bus, store.backup(), final=True)
    else:
        await put_back(url, store)
    async with planbus.connect() as client:
        bus, order = client._bus, ids(await client.runs())
        if way == "upgraded":
            await bus.upgrade_store()
        old = await bus.js.last(bus.subjects.stream("run"), f"{bus.subjects.of('run')}.*")
        assert bool(old) == (way == "as it was")
        runs = await client.runs()
        assert ids(runs) == order and set(order) == set(store.seen["runs"])
        reports = [await client.run(run.run_id).status() for run in runs if run.started_at]

        async def check(wanted, **filters):
            found = [run.run_id for run in await client.runs(**filters) if run.started_at]
            assert found and sorted(found) == sorted(each.run_id for each in reports if wanted(each))

        failed = next(each for each in reports if each.status == "failed")
        someone = next(each.principal for each in reports if each.principal)
        starts = {run.run_id: run.started_at for run in runs}
        middle = starts[reports[len(reports) // 2].run_id]
        await check(lambda each: each.principal == someone, principal=someone)
        await check(lambda each: each.app == failed.app, app=failed.app)
        for status in "failed", "cancelled", "succeeded", "waiting":
            await check(lambda each, status=status: each.status == status, status=status)
        await check(lambda each: each.error and each.error.code == failed.error.code, error=failed.error.code)
        await check(lambda each: starts[each.run_id] >= middle, since=middle)
        await check(lambda each: starts[each.run_id] < middle, until=middle)
        await check(
            lambda each: any(s.tool == "charge" and s.attempts and not s.reused for s in each.steps.values()),
            tool="charge",
        )
