"""A webhook's token writes its own keys, and can do nothing else."""

import pytest

from console.harness import step
from console.tenants import signed_in, unique
from planbus.cli.tokens.actions import identity_of
from planbus.console.openapi import ROUTES
from planbus_schemas.errors import BadInput


def test_only_the_routes_that_write_a_fact_take_the_role():
    assert {each.operation_id for each in ROUTES if "webhook" in each.access.roles} == {
        "put_fact",
        "post_fact",
    }


def test_it_writes_only_its_keys_whether_shared_or_a_runs_own(api):
    tenant = unique("acme")
    run = (user := signed_in(api, "ann", "client", tenant=tenant)).start(step("pay", "send"))
    user.asked(run)
    bank = signed_in(api, "bank", "webhook", tenant=tenant, write=[f"{tenant}/paid/*"])
    for scope in {}, {"run": run}:
        key = {"key": f"{tenant}/paid/17", **scope}
        bank.request("post", "v1/world/fact", 200, params=key, json=40)
        assert api.get("v1/world/fact", **key)["value"] == 40
        bank.request("get", "v1/world/fact", 403, params=key)
        refusal = bank.request("post", "v1/world/fact", 403, params={"key": "price", **scope}, json=0)
        assert f'Keys that it may write: "{tenant}/paid/*"' in refusal.json()["error"]["message"]
    bank.request("get", "v1/runs", 403)
    assert bank.http.post(f"{api.link}mcp/desk", json={}).status_code == 403


@pytest.mark.parametrize(
    ("role", "write", "fix"),
    [("webhook", None, "--write 'payments/"), ("observer", ["paid/*"], "needs the role webhook")],
)
def test_a_token_whose_role_and_keys_disagree_is_not_made(role, write, fix):
    unset = dict.fromkeys(["tenant", "apps", "read", "principal"])
    with pytest.raises(BadInput, match=fix):
        identity_of("bank", roles=[role], write=write, goals_only=False, days=1, **unset)
