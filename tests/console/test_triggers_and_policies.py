"""Triggers, policies and the notice of pauses, over HTTP."""

import pytest

from console import shop
from console.shop import listed, put, set_policy, stray_trigger
from console.tenants import signed_in, unique
from support.servers import until

pytestmark = pytest.mark.slow

api = shop.api


def test_a_paused_trigger_names_who_paused_it_and_may_discard_what_came(api):
    signed_in(api, "ada", "admin").post("v1/triggers/restock/pause", 204)
    assert [listed(api, "restock")[it] for it in ("status", "paused_by")] == ["paused", "ada"]
    put(api, "stock/bolts", 1)
    api.post("v1/triggers/shop:restock/resume", 204, discard=True)
    assert "was discarded" in listed(api, "restock")["skips"][-1]["reason"]
    put(api, "stock/nuts", 2)
    run = until(lambda: listed(api, "restock")["last"])["run_id"]
    assert api.until(run, "succeeded")["answer"]["key"] == "stock/nuts"


def test_firing_again_with_one_id_starts_one_run(api):
    runs = [api.post("v1/triggers/digest/fire", 202, id=id)["run_id"] for id in ("a", "a", "b")]
    for run in runs:
        api.until(run, "succeeded")
    assert runs[0] == runs[1] != runs[2]
    assert len(api.get("v1/runs", text="shop:digest")["runs"]) == 2
    run = api.post("v1/triggers/intake/fire", 202, data=None)["run_id"]
    assert api.until(run, "succeeded")["answer"]["data"] is None


def test_what_cannot_be_fired_is_refused_with_the_fix(api):
    assert "Give `key` alone" in api.post("v1/triggers/restock/fire", 400)
    assert "Leave out `data`" in api.post("v1/triggers/digest/fire", 400, data=1)
    assert "no fact" in api.post("v1/triggers/restock/fire", 400, key="stock/none")
    assert 'Did you mean "digest"' in api.post("v1/triggers/digets/fire", 404)
    for id in "a b", "a\n", "":
        assert "id" in api.post("v1/triggers/digest/fire", 400, id=id)
    narrow = signed_in(api, "eve", "admin", read=["other/*"])
    assert "may not read" in narrow.post("v1/triggers/restock/fire", 403, key="stock/nuts")


def test_only_a_trigger_that_no_service_declares_is_removed(api):
    assert "A running service declares" in api.request("delete", "v1/triggers/digest", 400).text
    key = stray_trigger(api, cron="0 8 29 2 *")
    api.request("delete", f"v1/triggers/{key}", 204)
    assert listed(api, key.partition(":")[2]) is None
    assert listed(api, "digest")["status"] == "active"


def test_a_policys_versions_come_in_pages_with_what_changed(api):
    app = unique("app")
    assert api.get("page/policies", app=app)["chosen"] is None
    for days in range(1, 23):
        set_policy(api, app, {"retention": days * 86_400}, f"user{days}")
    set_policy(api, app, None, "ada")
    first = api.get("page/policies", app=app)
    rest = api.get("page/policies", app=app, before=first["next"], version=2)
    assert [each["version"] for each in first["versions"] + rest["versions"]] == list(range(23, 0, -1))
    assert (app in first["apps"], rest["next"], rest["latest"]) == (True, None, 23)
    assert (first["chosen"]["version"]["cleared"], first["chosen"]["changes"]) == (
        True,
        ["-retention: 1900800"],
    )
    assert rest["chosen"]["changes"] == ["-retention: 86400", "+retention: 172800"]
    assert rest["chosen"]["version"]["by"] == "user2"
    assert api.get("page/policies", app=app, version=1)["chosen"]["changes"] is None
    assert "no version 24" in api.get("page/policies", 404, app=app, version=24)


def test_a_confined_token_is_told_of_its_apps_pauses_but_not_by_whom_or_why(api):
    tenant, elsewhere = (
        signed_in(api, "t", "client", tenant="acme"),
        signed_in(api, "e", "client", apps=("x",)),
    )
    api.post("v1/pauses", name="refund", by="ada", reason="globex is abusing it")
    told = [
        [(it["name"], it["by"], it.get("reason")) for it in each.get("page/deployment")["pauses"]]
        for each in (api, tenant, elsewhere)
    ]
    api.request("delete", "v1/pauses", 204, params={"name": "refund"})
    assert told == [
        [("shop:refund", "ada", "globex is abusing it")],
        [("shop:refund", "an operator", None)],
        [],
    ]
    assert api.get("page/deployment")["pauses"] == []
