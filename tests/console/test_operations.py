"""The routes that act on many runs, and those of an operator."""

import pytest

from console.harness import at, step
from console.tenants import signed_in, unique
from support.servers import until

PAY, FAIL = step("pay", "send"), step("a", "fail", {"text": "no"})


@pytest.fixture
def acme():
    return unique("acme")


@pytest.fixture
def boss(api, acme):
    return signed_in(api, "boss", "admin", tenant=acme)


@pytest.fixture
def ada(api, acme):
    return signed_in(api, "ada", "client", "approver", tenant=acme)


def ids(items):
    return [each["run_id"] for each in items]


def failed(caller, **fields):
    caller.until(run := caller.start(FAIL, goal="x", **fields), "failed")
    until(lambda: run in ids(caller.get("v1/runs", status="failed")["runs"]))
    return run


def test_a_tenants_admin_retries_its_failures_once_and_for_those_who_asked(api, boss, ada, acme):
    own, others = failed(ada), failed(api, principal={"tenant": unique("globex")})
    wide = failed(api, principal={"tenant": acme})
    assert "every run" in boss.post("v1/bulk/retry", 400)
    assert ids(boss.post("v1/bulk/retry", 200, since="1h", dry_run=True)["done"]) == [own]
    assert ada.get(at(own))["retried_as"] is None
    result = boss.post("v1/bulk/retry", 200, since="1h")
    assert (ids(result["done"]), ids(result["skipped"])) == ([own], [wide])
    retry = ada.get(at(own))["retried_as"]
    assert retry == result["done"][0]["retried_as"] == boss.post(f"{at(own)}/retry", 202)["retried_as"]
    ada.until(retry, "failed")
    assert ada.get(at(retry, "page"))["principal"]["value"] == {"tenant": acme, "user": "ada"}
    assert boss.post("v1/bulk/retry", 200, since="1h")["done"] == []
    assert "keys" in boss.post(f"{at(wide)}/retry", 403)
    assert [api.get(at(each))["retried_as"] for each in (wide, others)] == [None, None]


def test_runs_are_cancelled_and_deleted_by_a_filter(api, boss, ada):
    api.asked(others := api.start(PAY))
    runs = [ada.start(PAY) for _ in range(3)]
    [ada.asked(each) for each in runs]
    assert "still active" in boss.request("delete", at(runs[0]), 409).text
    assert sorted(ids(ada.post("v1/bulk/cancel", 200, app="desk", reason="enough")["done"])) == sorted(runs)
    assert all("ada" in ada.until(each, "cancelled")["error"]["message"] for each in runs)
    boss.request("delete", at(runs[0]), 204)
    until(lambda: len(ada.get("v1/runs")["runs"]) == 2)
    assert len(boss.post("v1/bulk/delete", 200, app="desk", dry_run=True)["done"]) == 2
    assert len(boss.post("v1/bulk/delete", 200, app="desk")["done"]) == 2
    until(lambda: not ada.get("v1/runs")["runs"])
    assert api.get(at(others))["status"] == "waiting"


def test_of_many_approvals_each_is_judged_alone(api, ada):
    runs = [ada.start(PAY), ada.start(step("pay", "wire", {"usd": 5})), api.start(PAY), ada.start(PAY)]
    questions = [{"run_id": run, "question": api.asked(run).rpartition("/")[2]} for run in runs]
    for _ in range(2):
        result = ada.post("v1/bulk/approve", 200, questions=questions[:3])
        assert (ids(result["done"]), ids(result["failed"])) == (runs[:1], runs[1:3])
    assert ids(ada.post("v1/bulk/deny", 200, questions=questions[1:2])["done"]) == runs[1:2]
    ada.until(runs[0], "succeeded")
    ada.post(f"{at(runs[1])}/cancel", 202)
    assert [api.get(at(each))["status"] for each in runs[2:]] == ["waiting", "waiting"]


def test_a_tool_is_paused_and_resumed_in_a_verified_name(api, ada):
    root = signed_in(api, "root", "admin")
    try:
        assert root.post("v1/pauses", 200, name="issue", reason="a leak")["by"] == "root"
        run = ada.start(step("a", "issue"))
        until(lambda: any(it["paused"] and it["waiting"] for it in api.get("v1/agents")["pools"]))
        assert [each["name"] for each in api.get("v1/pauses")["pauses"]] == ["desk:issue"]
        until(lambda: "a leak" in str(api.get(f"{at(run)}/explanation")))
        told = str(ada.get(f"{at(run)}/explanation"))
        assert "paused" in told and "a leak" not in told
    finally:
        root.request("delete", "v1/pauses", 204, params={"name": "issue"})
    api.until(run, "succeeded")


def test_a_tenant_is_erased_and_keys_are_purged(api, ada, acme):
    ada.until(run := ada.start(step("a", "echo")), "succeeded")
    for key in f"{acme}/a", f"{acme}-b":
        api.request("put", "v1/world/fact", 200, params={"key": key}, json=1)
    narrow = signed_in(api, "root", "admin", write=[f"{acme}/a"])
    order = {"principal": {"tenant": acme}, "keys": [f"{acme}/"]}
    narrow.post("v1/erasures", 403, **order)
    narrow.request("post", "v1/world/purge", 403, params={"prefix": f"{acme}/a"})
    assert (
        api.post("v1/erasures", 202, dry_run=True, **order)["runs"]
        == [run]
        == ids(ada.get("v1/runs")["runs"])
    )
    assert (
        api.post("v1/erasures", 202, **order).items() >= {"runs": [run], "purged_keys": 1, "left": {}}.items()
    )
    ada.get(at(run), 404)
    assert api.request("post", "v1/world/purge", 200, params={"prefix": acme}).json() == {"keys": 1}
    api.get("v1/world/history", 404, key=f"{acme}-b")


def test_usage_is_the_tenants_own(api, ada, acme):
    for caller in ada, signed_in(api, "gus", "client", tenant=unique("globex")):
        caller.until(caller.start(step("a", "shaky", {"text": "x"})), "succeeded")
        until(lambda it=caller: it.get("v1/usage")["spending"])
    own = ada.get("v1/usage")["spending"]
    assert [(each["tenant"], each["app"]) for each in own] == [(acme, "desk")] and own[0]["usd"] >= 0.25
    assert len(api.get("v1/usage")["spending"]) > 1
    assert signed_in(api, "sam", "observer", apps=("shop",)).get("v1/usage")["spending"] == []
