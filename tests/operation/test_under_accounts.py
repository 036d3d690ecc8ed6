"""Retention and a storage limit, with each role held to the rights that `planbus accounts` gives it."""

import asyncio
import os
import re
from contextlib import AsyncExitStack

import pytest

import planbus
from planbus import StorageFull
from planbus.hosting.app import definition_of
from planbus.hosting.roles import Roles, host
from planbus.policy.policy import Policy
from planbus_schemas.errors import NotGranted
from support.depot import LARGE, chain, fill_up, question_of, subjects_in, wind_on
from support.secured import secured
from support.services import eventually

TOOLS = ["echo", "large", "charge", "hold", "wait", "wire", "scribble"]
USERS = {
    "router": {"role": "router"},
    "admin": {"role": "admin"},
    "worker": {"role": "executor", "tools": TOOLS},
    "web": {"role": ["client", "approver"], "world": "none"},
}


@pytest.fixture
def place(tmp_path):
    with secured(tmp_path, USERS, storage=(12 if os.environ.get("PLANBUS_TEST_CLUSTER") else 4) << 20) as it:
        yield it


@pytest.fixture
async def start(place, app):
    async with AsyncExitStack() as stack:

        async def enter(user, manager):
            return await stack.enter_async_context(place.login(user, manager))

        async def start():
            await enter("router", router())
            await enter("worker", host(Roles(app=definition_of(app), executor=True), None, None))
            return [await enter(user, planbus.connect()) for user in ("web", "admin")]

        yield start
        app.gate.set()


def router(**policy):
    return host(Roles(router="service", policy=Policy.parse(policy)), None, None)


def violations(place):
    logs = "".join(log.read_text() for log in place.folder.glob("*.log"))
    return set(re.findall(r'Violation.*Subject "(.*?)"', logs))


@pytest.mark.slow
async def test_retention_removes_what_every_role_stored(place, start, monkeypatch):
    web, admin = await start()
    await admin.world.put("shared", LARGE)
    parked = await web.submit(plan=chain("wire w"), run_id="stay")
    run = await web.submit(plan=chain("scribble", "large", "charge c"), input={"pad": LARGE}, run_id="go")
    assert (await run.result(30)).answer == "c"

    async def nothing_else():
        await asyncio.sleep(0.3)
        return not [each for each in await subjects_in(admin._bus) if "go" in each.split(".")]

    wind_on(monkeypatch, 7200)
    async with place.login("router", router(retention=1)):
        await eventually(nothing_else, 100)
    wind_on(monkeypatch, -7200)
    assert (await admin.world.get("shared")).value == LARGE
    await parked.approve()
    assert (await parked.result(30)).answer == "w"
    assert violations(place) == set()


@pytest.mark.slow
async def test_a_client_is_refused_early_and_an_admin_frees_storage(place, start, app):
    web, admin = await start()
    await eventually(lambda: admin._bus.js.last("planbus_default_CLAIM", "planbus.default.claim.room"))
    old = await web.submit(plan=chain("large", "echo e"), run_id="old")
    await old.result(30)
    held, runs = await web.submit(plan=chain("hold h", "charge c")), []
    await eventually(lambda: app.did)
    with pytest.raises(StorageFull, match=r"of [34]\.\d MiB are used.*Nothing was submitted"):
        for _ in range(50):
            runs.append(await web.submit(plan=chain("wire w"), input={"pad": "p" * 200_000}))
            await question_of(runs[-1], "approval")
    await fill_up(admin)
    app.gate.set()
    with pytest.raises(StorageFull):
        await runs[0].approve()
    with pytest.raises(NotGranted, match="admin"):
        await old.delete()
    await admin.run("old").delete()
    assert (await held.result(30)).answer == "c"
    await runs[0].approve()
    assert (await runs[0].result(30)).answer == "w"
    assert app.did == ["h", "c", "w"]
    assert violations(place) == {"planbus.default.inbox.delete.client.old"}
