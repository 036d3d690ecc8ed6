"""Under accounts, only a router or an admin may set a policy."""

import pytest

import planbus
from planbus.app.registration import HostedRun
from planbus.client.submit import submit
from planbus.hosting.app import definition_of
from planbus.hosting.loading import load_app
from planbus.hosting.roles import Roles, host
from planbus_schemas.errors import NotGranted
from planbus_schemas.messages import Submit
from support.secured import APP, secured

ALLOW = {"rules": [{"review": "allow"}]}


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    with secured(tmp_path_factory.mktemp("accounts")) as it:
        yield it


@pytest.fixture
async def router(place):
    async with place.login("router", host(Roles(router="service"), None, None)):
        yield


async def test_only_an_admin_applies_a_policy_and_an_observer_reads_its_history(place, router):
    async with place.login("admin", planbus.connect()) as admin:
        for policy in {"repairs": 1}, None:
            await admin._bus.policies.set(None, policy, by="ada", source="test")
    for user in "client", "approver", "planner", "payer", "agent":
        async with place.login(user, planbus.connect()) as client:
            for owner in None, "bank":
                with pytest.raises(NotGranted, match="router or admin"):
                    await client._bus.policies.set(owner, ALLOW, by=user, source="test")
    async with place.login("observer", planbus.connect()) as observer:
        assert [each.policy async for each in observer._bus.policies.history(None)] == [None, {"repairs": 1}]


async def test_a_client_cannot_bring_a_policy_even_where_there_is_none(place, router):
    async with place.login("client", planbus.connect()) as client:
        run = await submit(client._bus, Submit(goal="pay", app="bank", policy=ALLOW), None)
        error = (await run.result(30)).error
    assert error.code == "invalid_submission" and "Under accounts" in error.message


async def test_a_command_that_hosts_an_app_says_which_role_it_needs(place, router):
    roles = Roles(
        app=definition_of(load_app(APP)), executor=True, router="guest", command=HostedRun("r", "id")
    )
    with pytest.raises(NotGranted, match="takes the admin role"):
        async with place.login("payer", host(roles, None, None)):
            pass
