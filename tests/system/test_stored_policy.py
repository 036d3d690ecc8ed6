"""A policy has an owner: the namespace or an app. No router has one of its own."""

import asyncio

import pytest

from planbus import App
from planbus.admin.backups.archive import reading
from planbus.admin.backups.transfer import back_up, restore
from planbus.client.submit import submit
from planbus.hosting.app import definition_of
from planbus.hosting.roles import Roles, host
from planbus.policy.files import load_policy
from planbus.policy.store import APPLY
from planbus_bus.bus import open_bus
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Submit
from support.parts import a_bus
from support.services import plan, step

DENY, ALLOW = {"rules": [{"tool": "drop", "review": "deny"}]}, {"rules": [{"review": "allow"}]}
DROP = plan(step("a", "drop"))


def dropper(name="default"):
    app = App(name)
    app.tool(name="drop", effect="write")(lambda: "dropped")
    return app


def router(policy=None):
    return host(Roles(router="service", policy=policy and load_policy(policy)), None, None)


def up(policy=None):
    policy = policy and load_policy(policy)
    roles = Roles(app=definition_of(dropper()), executor=True, router="service", policy=policy, service=True)
    return host(roles, None, None)


async def result_of(client, app="default", policy=None):
    outcome = await (await submit(client._bus, Submit(app=app, plan=DROP, policy=policy), None)).result(30)
    return outcome.error.code if outcome.error else outcome.answer


@pytest.fixture(autouse=True)
def unfrozen(monkeypatch):
    monkeypatch.setattr("planbus.hosting.roles._tune_gc", lambda: None)


async def test_the_namespaces_policy_outlives_its_router_and_changes_at_once(client):
    async with router(DENY):
        pass
    async with router(), dropper().serve():
        assert await result_of(client) == "denied"
        await client._bus.policies.set(None, ALLOW, by="ada", source="test")
        assert await result_of(client) == "done"


async def test_another_policy_is_refused_where_the_namespace_has_one_that_differs(client):
    async with router(DENY), dropper().serve(policy=DENY):
        with pytest.raises(BadInput, match="namespace has a policy, and this one differs"):
            async with App("scratch").serve(policy={"retention": 2}):
                pass
        assert await result_of(client, policy=ALLOW) == "invalid_submission"
        assert await result_of(client, policy=DENY) == await result_of(client) == "denied"
        assert "scratch" not in client._bus.registry.policies


async def test_an_apps_policy_governs_its_runs_only_whichever_router_has_them(client):
    async with router(), dropper("strict").serve(policy=DENY), dropper("lax").serve():
        assert [await result_of(client, app) for app in ("strict", "lax")] == ["denied", "done"]
        assert await result_of(client, "strict", ALLOW) == "invalid_submission"
        assert await result_of(client, "lax", DENY) == "denied"


async def test_an_apps_policy_holds_while_it_is_down_and_beside_a_replica_with_none(client):
    async with dropper().serve(policy=DENY), dropper().serve():
        assert await result_of(client) == "denied"
    async with router():
        assert await result_of(client) == "denied"


async def test_an_edited_policy_holds_after_a_restart_and_a_forgotten_flag_loses_none(client, caplog):
    for policy, wanted in (ALLOW, "done"), (DENY, "denied"), (None, "denied"):
        async with up(policy):
            assert await result_of(client) == wanted
    assert "policy clear --to default" in caplog.text


def program(file, policy, app=None):
    roles = Roles(
        app=definition_of(app or dropper()),
        file=file,
        executor=True,
        router="guest",
        policy=load_policy(policy),
    )
    return host(roles, None, None)


async def test_a_program_never_replaces_the_policy_that_a_service_set(client):
    async with up(DENY):
        pass
    async with dropper().serve(policy=DENY):
        pass
    with pytest.raises(BadInput, match="policy clear --to default"):
        async with dropper().serve(policy=ALLOW):
            pass
    assert [(each.policy, each.lasts) async for each in client._bus.policies.history("default")] == [
        (DENY, True)
    ]


async def test_a_running_programs_policy_is_replaced_only_by_its_next_release(client):
    async with program("/srv/1/main.py", DENY):
        for file, app in ("/srv/1/other.py", dropper()), ("/home/main.py", App()):
            with pytest.raises(BadInput, match=r"main\.py is running with"):
                async with program(file, ALLOW, app):
                    pass
        assert await result_of(client) == "denied"
        async with program("/srv/2/main.py", ALLOW):
            assert await result_of(client) == "done"


async def test_a_program_is_known_by_the_file_that_serves_it(client):
    async with dropper().serve(policy=DENY):
        assert (await client._bus.policies.get("default")).owner.file == "test_stored_policy.py"


async def test_a_routers_file_replaces_an_applied_policy_only_once_it_is_edited(client, caplog):
    async def restarted_with(policy):
        async with router(policy):
            return (await client._bus.policies.get(None)).policy

    await restarted_with(ALLOW)
    await client._bus.policies.set(None, DENY, by="ada", source=f"{APPLY} hot.yaml")
    assert await restarted_with(ALLOW) == DENY
    assert "hot.yaml" in caplog.text
    assert await restarted_with(DENY) == DENY
    assert await restarted_with(ALLOW) == ALLOW


async def test_a_tool_that_came_later_keeps_no_router_from_restarting(client, caplog):
    policy = {"rules": [{"tool": "drops", "review": "deny"}]}
    async with router(policy), dropper().serve(), router(policy):
        assert 'Did you mean "drop"' in caplog.text


async def test_competitors_each_get_a_version_and_the_same_policy_again_gets_none(client):
    async def apply(number):
        async with a_bus() as bus:
            return (await bus.policies.set(None, {"repairs": number}, by="ada", source="test")).version

    versions = await asyncio.gather(*map(apply, range(6)))
    history = [each async for each in client._bus.policies.history(None)]
    assert [each.version for each in history] == sorted(versions, reverse=True) == [6, 5, 4, 3, 2, 1]
    assert [history[6 - version].policy["repairs"] for version in versions] == list(range(6))
    assert await apply(history[0].policy["repairs"]) == 6


async def test_a_policy_that_a_competitor_replaces_at_once_is_not_stored_again(client, monkeypatch):
    bus, swap = client._bus, client._bus.registry.swap_policy

    async def overtaken(*arguments):
        monkeypatch.setattr(bus.registry, "swap_policy", swap)
        await swap(*arguments)
        async with a_bus() as other:
            await other.policies.set(None, DENY, by="bob", source="test")

    monkeypatch.setattr(bus.registry, "swap_policy", overtaken)
    assert (await bus.policies.set(None, ALLOW, by="ada", source="test")).version == 1
    assert [each.policy async for each in bus.policies.history(None)] == [DENY, ALLOW]


async def test_a_backup_has_the_policies_and_their_history(client, tmp_path):
    bus = client._bus
    for number in range(6):
        await bus.policies.set(None, {"repairs": number}, by="ada", source="test")
    await bus.policies.set("shop", DENY, by="ada", source="test")
    await back_up(bus, tmp_path / "backup")
    async with open_bus(
        None, f"{bus.subjects.namespace}-2", name="test", retry_timeout=20, restoring=True
    ) as new:
        with reading(tmp_path / "backup") as archive:
            await restore(new, archive)
        for owner, count in (None, 6), ("shop", 1):
            history = [each async for each in new.policies.history(owner)]
            assert len(history) == count and history == [each async for each in bus.policies.history(owner)]
