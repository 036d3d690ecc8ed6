"""What a run's page says of how the run went, and what it lets a user do to the run."""

import re
from urllib.parse import quote, urlencode

import pytest
from playwright.sync_api import expect

from console.browser.controls import button
from console.harness import at, step
from console.tenants import signed_in, unique


def test_a_cancel_that_comes_after_the_end_says_that_nothing_was_undone(page, visit, api):
    question = api.asked(run := api.start(step("pay", "send", undo={"tool": "echo"})))
    visit("run", id=run)
    button(page, "Cancel…").click()
    api.post(f"{question}/approve", 204)
    api.until(run, "succeeded")
    button(page, "Cancel the run").click()
    expect(page.locator("#lasting")).to_contain_text(
        "had already succeeded, so nothing was cancelled or undone"
    )
    expect(page.locator("#toast")).to_be_empty()


def test_a_cancel_in_time_is_put_down_to_a_person_throughout(page, visit, api):
    api.asked(run := api.start(step("pay", "send")))
    visit("run", id=run)
    button(page, "Cancel…").click()
    button(page, "Cancel the run").click()
    expect(page.locator("#toast")).to_have_text(f"Run {run} is cancelled.")
    expect(page.locator(".alert .tag")).to_have_text("a person")
    expect(page.locator("aside .problem strong")).to_have_text("It was stopped by a person")
    expect(page.locator("aside")).not_to_contain_text("router")


@pytest.mark.parametrize(
    ("faulty", "who"),
    [
        (step("a", "fail", {"text": "no"}), "an executor"),
        (step("a", "echo", {"valeu": 1}), "the submitted plan"),
        (step("a", "echo", {"value": 1}, expect={"type": "string"}), "the submitted plan"),
        ({"id": "a", "wait": {"fact": "never/written", "timeout": 0.1}}, "whoever writes the fact"),
    ],
)
def test_the_banner_the_summary_and_the_explanation_blame_the_same_party(page, visit, api, faulty, who):
    api.until(run := api.start(faulty), "failed")
    visit("run", id=run)
    expect(page.locator(".alert .tag")).to_have_text(who)
    expect(page.locator("aside .problem strong")).to_have_text(f"The failure lay with {who}")
    expect(page.locator("main")).not_to_contain_text("planner layer")
    page.get_by_role("link", name="Why?").click()
    expect(page.locator(".finding h2").first).to_have_text(f"The failure lay with {who}")


def test_a_revised_step_has_each_version_s_calls_under_its_own_arguments(page, visit, api):
    first = step("try", "fail", {"text": "the first text"})
    api.asked(run := api.start(first, goal="the second text"))
    visit("run", id=run, step="try")
    now, before = page.locator("aside > .part"), page.get_by_role("region", name="In version 1")
    expect(now.locator(".named")).to_contain_text("the second text")
    expect(now.locator(".attempts .id")).to_have_text(["shaky", "shaky"])
    expect(before.locator(".named")).to_contain_text("the first text")
    expect(before.locator(".attempts .id")).to_have_text(["fail"])


def test_a_rejected_plan_is_shown_and_can_be_corrected(page, visit, api):
    api.until(run := api.start(step("a", "echo", {"valeu": 41}), answer="${a}"), "failed")
    visit("run", id=run)
    expect(page.locator("pre", has_text="valeu")).to_be_visible()
    expect(page.locator(".alert .says")).to_have_text(re.compile(r'Did you mean "value"\?$'))
    expect(button(page, "Retry…")).to_have_count(0)
    button(page, "Correct the plan…").click()
    plan = page.locator("dialog").get_by_role("textbox", name=re.compile("^Plan"))
    plan.fill(plan.input_value().replace("valeu", "value"))
    button(page, "Start").click()
    expect(page.locator("section", has_text="Answer").locator("pre")).to_have_text("41")


def test_a_rejected_plan_keeps_its_secrets(page, visit, api):
    steps = step("a", "login", {"password": "hunter2-written"}), step("b", "login", {"pw": "${input.pw}"})
    misnamed = step("c", "login", {"pw": "hunter2-misnamed"}), step("d", "signin", {"pw": "hunter2-both"})
    api.until(run := api.start(*steps, *misnamed, input={"pw": "hunter2-given"}), "failed")
    visit("run", id=run)
    expect(page.locator("pre", has_text="tool: login")).to_contain_text("***")
    expect(page.locator("main")).not_to_contain_text("hunter2")


def test_zoom_belongs_to_one_run(page, visit, api):
    first, second = (api.start(step("a", "echo"), goal=goal) for goal in ("the first", "the second"))
    visit("run", id=first)
    page.get_by_role("button", name="Zoom out").click()
    expect(page.locator(".sheet")).to_have_css("zoom", "0.85")
    visit("run", id=second)
    expect(page.get_by_role("heading", name="the second")).to_be_visible()
    expect(page.locator(".sheet")).to_have_css("zoom", "1")


def test_a_run_names_its_tenant_and_leads_to_its_thread(page, visit, api):
    thread, tenant = unique("chat"), unique("acme")
    body = {"app": "desk", "text": "child: hello", "principal": {"tenant": tenant}}
    visit("run", id=api.post(f"v1/threads/{thread}/messages", 202, **body)["run_id"])
    expect(page.locator(".meta")).to_contain_text(f"tenant {tenant}")
    to_thread = page.locator(".meta").get_by_role("link", name=thread, exact=True)
    expect(to_thread).to_have_attribute("href", f"#/thread?id={quote(thread)}")


def test_a_failed_run_is_retried_once_and_then_deleted(page, visit, api):
    api.until(run := api.start(step("a", "echo"), step("b", "fail", {"text": "no"}, after=["a"])), "failed")
    visit("run", id=run)
    button(page, "Retry…").click()
    button(page, "Retry the run").click()
    expect(page.locator(".title .tag")).to_have_text("Retry")
    expect(page.get_by_role("link", name="a, succeeded, reused")).to_be_visible()
    page.locator(".meta").get_by_role("link", name=run, exact=True).click()
    expect(page.locator(".meta")).to_contain_text(f"retried as {api.get(at(run))['retried_as']}")
    expect(button(page, "Retry…")).to_have_count(0)
    button(page, "Delete…").click()
    button(page, "Delete the run").click()
    expect(page.get_by_role("heading", name="Runs")).to_be_visible()
    visit("run", id=run)
    expect(page.locator("main")).to_contain_text("was deleted")


def test_a_user_is_offered_no_fork_of_a_namesakes_run_in_another_tenant(stranger, api):
    api.until(run := api.start(step("a", "echo"), principal={"user": "ada", "tenant": "acme"}), "succeeded")
    user = signed_in(api, "ada", "client")
    assert "another principal" in user.post(f"{at(run)}/fork", 403)
    stranger.goto(f"{api.link}#token={user.token}")
    expect(stranger.get_by_role("heading", name="Runs")).to_be_visible()
    stranger.goto(f"{api.link}#/run?{urlencode({'id': run})}")
    expect(button(stranger, "New run like this…")).to_be_visible()
    expect(button(stranger, "Fork…")).to_have_count(0)


@pytest.mark.parametrize(("role", "offered"), [("client", []), ("admin", ["Retry…", "Delete…"])])
def test_only_an_admin_is_offered_retry_and_delete(stranger, api, role, offered):
    user = signed_in(api, "ada", role, tenant=unique("acme"))
    user.until(run := user.start(step("a", "fail", {"text": "no"})), "failed")
    stranger.goto(f"{api.link}#token={user.token}")
    expect(stranger.get_by_role("heading", name="Runs")).to_be_visible()
    stranger.goto(f"{api.link}#/run?{urlencode({'id': run})}")
    expect(button(stranger, "Fork…")).to_be_visible()
    expect(stranger.get_by_role("button", name=re.compile("Retry|Delete"))).to_have_text(offered)
