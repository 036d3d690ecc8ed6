"""An approver corrects a call, sees what changes, and sends nothing else."""

import json

import pytest
from playwright.sync_api import expect

from console import till
from console.browser.controls import button
from console.harness import at, served, step
from support.servers import until

PASSWORD, KEY = "hunter2-hunter2", "key-0123456789-key"


@pytest.fixture(scope="module")
def api(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("till")
    (policy := folder / "policy.json").write_text(json.dumps(till.POLICY))
    with served(server, folder, "--app", till.__file__, "--policy", policy) as api:
        yield api


@pytest.fixture
def correct(page, visit, api):
    def correct(asking):
        api.asked(run := api.start(asking, app="till", answer="${pay}"))
        visit("inbox", run=run, question="q1")
        button(page, "Correct the arguments…").click()
        return run

    return correct


def change(page, name, text):
    page.get_by_label(f"Change {name}").check()
    page.get_by_label(f"New value of {name}").fill(text)


DIRECT, IN_A_CHILD = step("pay", "refund", {"usd": 120}), {"id": "pay", "app": "till", "goal": "120"}
either_run = pytest.mark.parametrize("asking", [DIRECT, IN_A_CHILD], ids=["direct", "child"])


def test_only_what_is_shown_as_changed_is_sent(page, api, correct):
    run = correct(step("pay", "refund", {"usd": 120, "note": "a\r\nb"}))
    page.get_by_label("Change note").check()
    expect(button(page, "Approve")).to_be_visible()
    change(page, "usd", "80")
    page.get_by_label("Change to").check()
    page.get_by_label("credit").check()
    expect(page.locator(".changes dd")).to_have_text(["120 → 80", '"card" → "credit"'])
    page.get_by_label("Change to").uncheck()
    with page.expect_request("**/approve") as request:
        button(page, "Approve as corrected").click()
    assert request.value.post_data_json["args"] == {"usd": 80}
    assert api.until(run, "succeeded")["answer"] == {"usd": 80, "to": "card", "note": "a\r\nb"}
    expect(page.locator(".closing")).to_have_text("Corrected and approved by consoleusd120 → 80")


def test_an_unfinished_correction_does_not_hold_back_a_denial(page, api, correct):
    run = correct(DIRECT)
    change(page, "usd", "")
    button(page, "Deny").click()
    assert api.until(run, "failed")["steps"]["pay"]["error"]["code"] == "denied"


def test_a_correction_that_does_not_fit_keeps_the_edit(page, api, correct):
    run = correct(DIRECT)
    page.get_by_label("Change usd").check()
    button(page, "Write JSON instead").click()
    page.get_by_label("New value of usd").fill('"eighty"')
    button(page, "Approve as corrected").click()
    expect(page.get_by_role("alert")).to_contain_text("do not fit")
    expect(page.get_by_label("New value of usd")).to_have_value('"eighty"')
    assert [each["id"] for each in api.get(at(run))["questions"]] == ["q1"]


@either_run
def test_a_correction_that_the_policy_denies_goes_on_to_the_new_question(page, api, correct, asking):
    run = correct(asking)
    change(page, "usd", "20000")
    page.get_by_label("Reason").fill("as agreed")
    button(page, "Approve as corrected").click()
    expect(page.locator(".closing")).to_contain_text("did not countthe policy denies the corrected call")
    page.get_by_role("link", name="It is asked about again, as q2").click()
    expect(page.locator("article .problem")).to_contain_text("Asked again: the approval by console")
    expect(page.get_by_label("New value of usd")).to_have_value("20000")
    expect(page.get_by_label("Reason")).to_have_value("as agreed")
    page.get_by_label("New value of usd").fill("200")
    button(page, "Approve as corrected").click()
    assert api.until(run, "succeeded")["answer"]["usd"] == 200


@either_run
def test_a_correction_that_others_must_approve_is_shown_as_one(page, api, correct, asking):
    run = correct(asking)
    change(page, "usd", "2000")
    button(page, "Approve as corrected").click()
    page.get_by_role("link", name="It is asked about again, as q2").click()
    expect(page.locator("article .problem")).to_have_text(
        "Corrected by console, and asked againusd120 → 2000"
    )
    expect(page.locator(".entry")).to_contain_text("corrected")
    expect(page.locator("article .fields")).to_contain_text("Approversfinance")
    expect(button(page, "Approve")).to_be_visible()
    api.post(f"{at(run)}/questions/q2/approve", by="finance")
    assert api.until(run, "succeeded")["answer"]["usd"] == 2000


CONNECT = step(
    "pay",
    "connect",
    {"host": "a", "login": {"user": "ann", "password": PASSWORD}, "key": KEY, "url": f"/?key={KEY}"},
)


def test_stars_are_never_sent_in_place_of_a_secret(page, api, correct):
    run, posts = correct(CONNECT), []
    page.on("request", lambda it: it.method == "POST" and posts.append(it.post_data))
    change(page, "url", "/v2?key=***")
    button(page, "Approve as corrected").click()
    expect(page.get_by_role("alert")).to_contain_text("url holds a secret")
    page.get_by_label("Change url").uncheck()

    page.get_by_label("Change login").check()
    page.get_by_role("textbox", name="User").fill("bob")
    button(page, "Approve as corrected").click()
    expect(page.get_by_role("alert")).to_contain_text("login holds a secret")
    assert posts == []
    page.get_by_role("textbox", name="Password").fill("a-new-one")
    expect(page.locator(".changes ins")).to_have_text('{"user": "bob", "password": "***"}')
    button(page, "Approve as corrected").click()
    answer = api.until(run, "succeeded")["answer"]
    assert answer == {"host": "a", "user": "bob", "sizes": [9, len(KEY), len(KEY) + 6]}
    expect(page.locator(".closing ins")).to_have_text('{"user": "bob", "password": "***"}')
    assert "***" not in posts[0]
    assert "a-new-one" not in page.evaluate("JSON.stringify([{...localStorage}, {...sessionStorage}])")


def test_the_server_refuses_stars_only_where_it_showed_them(api):
    question = api.asked(run := api.start(CONNECT, app="till", answer="${pay}"))
    [shown] = until(lambda: [it for it in api.get("v1/questions")["questions"] if it["run_id"] == run])
    for name in "login", "key", "url":
        refusal = api.post(f"{question}/approve", 400, args={name: shown["args"][name]})
        assert "in place of a secret" in refusal
    api.post(f"{question}/approve", 204, args={"host": "***"})
    assert api.until(run, "succeeded")["answer"]["host"] == "***"
