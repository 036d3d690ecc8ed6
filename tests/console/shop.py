"""A console in a namespace of its own, since policies, pauses and triggers are the whole namespace's."""

from pathlib import Path

import pytest

from console.harness import served
from console.tenants import on_bus, unique
from planbus_schemas.triggers import RunTrigger, Source
from support.servers import until


@pytest.fixture(scope="module")
def api(server, tmp_path_factory):
    app = Path(__file__).with_name("operated.py")
    with served(server, tmp_path_factory.mktemp("shop"), "--app", app) as api:
        until(lambda: [each["status"] for each in api.get("v1/triggers")["triggers"]] == ["active"] * 3)
        yield api


def stray_trigger(api, **source):
    """A trigger that no running service declares. Returns its `APP:NAME` once a router has looked at it."""
    plan = {"steps": [{"id": "tell", "tool": "echo", "args": {"value": 1}}], "answer": "${tell}"}
    trigger = RunTrigger(app="shop", name=unique("stray"), source=Source(**source), plan=plan)
    on_bus(api.place, lambda bus: bus.registry.change_triggers("shop", {trigger.name: trigger}))
    until(lambda: listed(api, trigger.name)["status"] != "new")
    return trigger.key


def listed(api, name):
    return next((each for each in api.get("v1/triggers")["triggers"] if each["name"] == name), None)


def set_policy(api, app, policy, by, source="planbus policy apply prod.yaml"):
    return on_bus(api.place, lambda bus: bus.policies.set(app, policy, by=by, source=source)).version


def put(api, key, value):
    api.request("put", "v1/world/fact", 200, params={"key": key}, json=value)
