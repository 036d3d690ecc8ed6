"""Triggers with each role held to the rights that `planbus accounts` gives it."""

import asyncio
import json
import re
from contextlib import AsyncExitStack

import nats
import pytest

import planbus
from cli.harness import planbus as command
from planbus.admin.accounts import read_users
from planbus.hosting.app import definition_of
from planbus.hosting.roles import Roles, host
from planbus_schemas.errors import BadInput, NotGranted
from support.secured import secured
from support.services import eventually
from support.triggered import answers, router, shop

USERS = {
    "router": {"role": "router"},
    "admin": {"role": "admin"},
    "planner": {"role": "planner", "to": "shop", "triggers": True},
    "other": {"role": "planner", "to": "shop"},
    "worker": {"role": "executor", "tools": ["shop:pay", "shop:bump"]},
    "web": {"role": "client"},
    "observer": {"role": "observer"},
    "scanner": {"role": "publisher", "subjects": ["docs.*"]},
}
APP = definition_of(shop(intake={"subject": "docs.>"}, stock={"fact": "stock/*"}))


@pytest.fixture
def place(tmp_path):
    with secured(tmp_path, USERS) as it:
        yield it


def violations(place):
    logs = "".join(log.read_text() for log in place.folder.glob("*.log"))
    return set(re.findall(r'Violation.*Subject "(.*?)"', logs))


@pytest.mark.slow
async def test_a_planner_declares_a_publisher_fires_and_only_an_admin_steers(place, tmp_path):
    async with AsyncExitStack() as stack:

        async def enter(user, manager):
            return await stack.enter_async_context(place.login(user, manager))

        async def as_user(user, *arguments, code=0):
            return await asyncio.to_thread(command, *arguments, code=code, **place.env(user))

        await enter("router", router())
        await enter("worker", host(Roles(app=APP, executor=True), None, None))
        web = await enter("web", planbus.connect())
        await web._bus.registry.refresh()
        assert web._bus.registry.triggers == {}
        await enter("planner", host(Roles(app=APP, planner=True), None, None))

        seed = (place.keys / "scanner.nk").read_text().strip()
        scanner = await nats.connect(place.url("scanner"), nkeys_seed_str=seed, error_cb=_ignore)
        stack.push_async_callback(scanner.close)
        await scanner.publish("docs.new", b"1")
        assert b'"seq"' in (await scanner.request("docs.old", b"2", timeout=20)).data
        await web.world.put("stock/tea", 1)
        assert await answers(web, 3, "name") == ["intake", "intake", "stock"]

        listed = json.loads((await as_user("observer", "triggers", "--json")).stdout)
        assert [each["status"] for each in listed] == ["active", "active"]
        await as_user("observer", "backup", str(tmp_path / "a.backup"))
        await as_user("admin", "triggers", "pause", "intake")
        assert violations(place) == set()

        assert "router or admin" in (await as_user("web", "triggers", "resume", "intake", code=2)).stderr
        forbidden = {"docs.a.b", "planbus.default.inbox.submit.client.r", "$JS.API.STREAM.NAMES"}
        for subject in forbidden:
            await scanner.publish(subject, b"{}")
        await eventually(lambda: violations(place) == forbidden)
        with pytest.raises(NotGranted, match="`triggers: true`"):
            await enter(
                "other", host(Roles(app=definition_of(shop(x={"fact": "a"})), planner=True), None, None)
            )


async def _ignore(error):
    pass


async def test_a_planner_hears_why_a_router_cannot_set_its_trigger_up(place):
    async with place.login("router", router()), place.login("admin", planbus.connect()) as admin:
        config = {"name": "jobs", "subjects": ["docs.>"], "retention": "workqueue"}
        await admin._bus.js.api("STREAM.CREATE.jobs", config)
        with pytest.raises(BadInput, match=r'^Trigger "intake": the stream jobs'):
            async with place.login("planner", host(Roles(app=APP, planner=True), None, None)):
                pass


@pytest.mark.parametrize(
    ("users", "words"),
    [
        ({"a": {"role": "executor", "app": "app.py"}}, "has triggers, which start runs, as no executor may"),
        (
            {name: {"role": "planner", "app": "app.py"} for name in "ab"},
            'both "a" and "b" declare the triggers',
        ),
        ({"a": {"role": "executor", "tools": "x", "triggers": True}}, "`triggers` is for the role planner"),
        ({"a": {"role": "publisher"}}, "a publisher needs `subjects`"),
        ({"a": {"role": "publisher", "subjects": "$JS.API.>"}}, "is reserved"),
        ({"a": {"role": "publisher", "subjects": ["a.*", "a.b"]}}, "overlap"),
    ],
)
async def test_a_description_that_would_not_work_is_refused(tmp_path, users, words):
    (tmp_path / "app.py").write_text("from support.triggered import shop\napp = shop(a={'fact': 'a'})\n")
    (path := tmp_path / "users.json").write_text(json.dumps({"users": users}))
    with pytest.raises(BadInput, match=re.escape(words)):
        await read_users(path)
