"""What a run within a caller's reach must not tell it, or let it do."""

import json
from itertools import takewhile

import pytest

from console.harness import APP, at, step
from console.tenants import on_bus, signed_in, unique
from planbus.client.submission import make_submission
from planbus.client.submit import submit
from planbus.policy.files import load_policy
from support.servers import until

PAY = step("pay", "send", {"value": 5})


def streamed(caller, run, route, last):
    """The text of a run's stream, up to an event of the kind `last`."""
    with caller.events(f"{at(run)}/{route}") as events:
        texts = (json.dumps(data) for _, data in events)
        return "".join(takewhile(lambda text: f'"kind": "{last}"' not in text, texts))


@pytest.mark.parametrize("route", ["events", "stream"])
def test_a_runs_events_name_no_other_tenants_run_and_have_no_fact_that_is_not_given(api, route):
    acme, shared, hidden, marker = map(unique, ("acme", "shared", "hidden", "marker"))
    theirs = api.start(step("note", "note", {"key": shared, "value": 1}), principal={"tenant": "globex"})
    trace = api.until(theirs, "succeeded")["trace_id"]
    api.request("put", "v1/world/fact", 200, params={"key": hidden}, json=marker)
    assumes = {shared: {"const": 1}, hidden: {"type": "string"}}
    run = api.start(step("echo", "echo", assumes=assumes), principal={"tenant": acme})
    ada = signed_in(api, "ada", "observer", tenant=acme, read=[shared])
    whole, shown = (streamed(each, run, route, "run_ended") for each in (api, ada))
    assert [each for each in (theirs, trace, marker) if each in whole] == [theirs, trace, marker]
    assert [each for each in (theirs, trace, marker) if each in shown] == []
    assert f'"key": "{shared}", "value": 1' in shown


def test_a_broken_assumption_names_no_other_tenants_run(api):
    acme, shared = unique("acme"), unique("shared")
    theirs = api.start(step("note", "note", {"key": shared, "value": 1}), principal={"tenant": "globex"})
    api.until(theirs, "succeeded")
    ada = signed_in(api, "ada", "client", tenant=acme, read=[shared])
    ada.asked(run := ada.start(step("echo", "echo", assumes={shared: {"const": 2}}), goal="child: a"))
    for caller, is_named in (api, True), (ada, False):
        versions = json.dumps(caller.get(f"{at(run, 'page')}/versions"))
        for text in versions, streamed(caller, run, "events", "question_asked"):
            assert '"change"' in text and (theirs in text) is is_named


def test_a_tenant_is_not_shown_the_policy_that_came_with_its_run(api):
    acme, cause = unique("acme"), api.start(step("echo", "echo"))
    new = make_submission(None, {"steps": [PAY]}, None, "desk", {"tenant": acme}, None, None)
    new.policy, new.caused_by = load_policy(APP.with_name("policy.yaml")).as_data(), cause
    api.asked(run := on_bus(api.place, lambda bus: submit(bus, new, None)).id)
    for caller, is_shown in (api, True), (signed_in(api, "ada", "observer", tenant=acme), False):
        text = streamed(caller, run, "events", "question_asked")
        assert ("self_approval" in text, cause in text) == (is_shown, is_shown)


def test_a_token_of_some_apps_is_not_shown_the_steps_of_another_apps_child_run(api):
    run = api.start({"id": "pass_on", "app": "desk", "goal": "child: a"}, app=(app := unique("shop")))
    api.asked(run)

    def drawn(caller):
        return {bar["run_id"] for bar in caller.get(f"{at(run, 'page')}/waterfall")["bars"]} - {None}

    until(lambda: len(drawn(api)) == 2)
    shop = signed_in(api, "ada", "observer", apps=(app,))
    assert drawn(shop) == {run}
    shop.get(f"{at(run)}/explanation", 200)


def test_a_token_for_goals_only_cannot_make_up_a_result_or_the_fact_that_a_run_waits_for(api):
    acme = unique("acme")
    guest = signed_in(api, "guest", "client", tenant=acme, goals_only=True, write=[f"{acme}/*"])
    run = api.start(step("crash", "crash"), principal=guest.get("v1/me")["principal"])

    def unknown():
        for each in api.get(at(run))["questions"]:
            if each["kind"] == "unknown_outcome":
                return f"{at(run)}/questions/{each['id']}"
            api.post(f"{at(run)}/questions/{each['id']}/approve")

    question = until(unknown)
    for value in "retry", {"outcome": "succeeded", "value": 1}:
        assert "unknown outcome" in guest.post(f"{question}/answer", 403, value=value)
    guest.request("put", "v1/world/fact", 403, params={"key": "payment", "run": run}, json="paid")
    guest.request("put", "v1/world/fact", 200, params={"key": f"{acme}/note", "run": run}, json=1)
    guest.get("v1/world/fact", 404, key="payment", run=run)
    signed_in(api, "ada", "approver", tenant=acme, goals_only=True).post(
        f"{question}/answer", 204, value="failed"
    )
