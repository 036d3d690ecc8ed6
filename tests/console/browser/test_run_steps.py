"""Each kind and state of a step on a run's page, under a model planner that speaks HTTP."""

import json
import re

import pytest
from playwright.sync_api import expect

from console.harness import APP, at, served, step
from console.tenants import signed_in, unique
from support.model_server import ModelServer
from support.scripted import plan as planning
from support.servers import until

POLICY = {
    "rules": [{"tool": "polish", "concurrency": 1}],
    "budgets": [{"per": "tenant", "principal": {"tenant": "thrifty"}, "window": "month", "usd": 1}],
}


@pytest.fixture(scope="module")
def model():
    with ModelServer() as server:
        yield server


@pytest.fixture(scope="module")
def api(server, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workshop")
    (policy := folder / "policy.json").write_text(json.dumps(POLICY))
    flags = "--app", APP.with_name("workshop.py"), "--policy", policy
    flags += "--model", f"{model.name},price=1000/2000", "--fill-model", f"{model.named('small')},price=0/0"
    with served(server, folder, *flags) as api:
        yield api


@pytest.fixture
def start(api):
    """Starts a run, and cancels it after the test."""
    runs = []
    yield lambda *steps, **fields: runs.append(api.start(*steps, app="workshop", **fields)) or runs[-1]
    for run in runs:
        api.post(f"{at(run)}/cancel")


def node(page, name):
    return page.locator(".node", has=page.get_by_text(name, exact=True))


def detail(page, name):
    return page.locator(f"aside dt:text-is('{name}') + dd")


def part(scope, title):
    return scope.locator(f"section.part:has(> h3:text-is('{title}'))")


def tally(page, name):
    return page.get_by_role("group", name=name, exact=True).locator(".status")


def test_a_goal_from_the_page_is_planned_revised_priced_and_answered(page, api, model):
    def asking(name):
        return planning(step("ask", "quote", {"part": name}, why="to learn the price"))

    model.script = [asking("blot"), asking("bolt"), "A bolt costs 7."]
    asked = len(model.requests)
    expect(page.locator(".brand .tag")).to_be_visible()
    page.get_by_role("button", name="New run", exact=True).click()
    page.locator("dialog").get_by_role("textbox", name=re.compile("^Goal")).fill("What does a bolt cost?")
    page.get_by_role("button", name="Start", exact=True).click()
    expect(part(page, "Answer")).to_contain_text("A bolt costs 7.")
    assert len(model.requests) == asked + 3 and "What does a bolt cost?" in model.requests[asked].text
    # Three replies of 100 tokens in and 20 out, and the tool's 25 cents.
    expect(page.locator(".meta")).to_contain_text("$0.67 · 360 tokens")
    page.get_by_role("link", name="Explanation").click()
    expect(part(page, "Cost").locator("dt, .number")).to_have_text(
        ["planning", "$0.42 · 360 tokens", "ask", "$0.25"]
    )
    page.get_by_role("link", name="Versions").click()
    expect(page.locator(".entry strong")).to_have_text(["Version 2", "Version 1"])
    expect(part(page, "Why the planner was consulted")).to_contain_text("there is no blot")
    expect(page.locator(".hunk .line div", has_text="args")).to_have_text(
        ['args.part: "blot"', 'args.part: "bolt"']
    )


def test_a_cancelled_fan_out_with_undos_has_the_same_counts_everywhere(page, visit, api, start):
    undo = {"tool": "scrap", "args": {"number": "${item}"}}
    args = {"number": "${item}", "stops_at": 491}
    run = start(step("each", "build", args, for_each=list(range(1000)), concurrency=1, undo=undo))
    visit("run", id=run, step="each")
    expect(tally(page, "Items")).to_have_text(["491 succeeded", "1 running", "508 pending"])
    api.post(f"{at(run)}/cancel")
    api.until(run, "cancelled")
    counts = ["489 undone", "2 undo failed", "1 failed", "508 cancelled"]
    expect(tally(page, "Items")).to_have_text(counts)
    expect(tally(page, "Steps")).to_have_text(["1 undo failed"])
    expect(page.locator(".node")).to_have_accessible_name("each, undo failed, 491/1,000")
    page.get_by_role("link", name="2 undo failed").click()
    expect(page.locator(".items a")).to_have_text(["[3]it is welded on", "[4]it is welded on"])
    expect(page.locator(".items .icon.is-failed")).to_have_count(2)
    page.get_by_role("link", name="each[3], undo failed").click()
    detail(page, "Undo").get_by_role("link").click()
    expect(detail(page, "Undoes")).to_have_text("each[3]")
    expect(page.locator(".node[aria-current]")).to_have_count(1)
    page.get_by_role("link", name="Waterfall").click()
    rows = page.locator(".waterfall tbody tr")
    for count in ("1,000 items", *counts):
        expect(rows.filter(has_text="each: build")).to_contain_text(count)
    expect(rows.filter(has_text="read the world")).to_have_count(0)
    expect(rows.filter(has_text=re.compile(r"… 4\d\d more(?! undos)"))).to_contain_text(
        re.compile(r"\d undone")
    )


def test_a_call_in_a_queue_is_not_said_to_run(page, visit, start):
    visit("run", id=start(step("each", "polish", {"number": "${item}"}, for_each=list(range(600)))))
    # A run has at most 512 calls of a tool open, and only the one that reports progress is known to run.
    expect(tally(page, "Items")).to_have_text(["1 running", "511 queued or running", "88 queued"])
    page.get_by_role("link", name="Waterfall").click()
    expect(page.locator("tr", has_text="each: polish")).to_contain_text("88 queued")


def test_skipped_waiting_and_prompt_steps_say_what_they_are(page, visit, api, start, model):
    model.script, key = [{"urgent": False}], unique("desk/")
    schema = {"type": "object", "properties": {"urgent": {"type": "boolean"}}, "required": ["urgent"]}
    run = start(
        {"id": "judge", "prompt": "Is this urgent? ${input.text}", "expect": schema},
        step("alarm", "echo", when={"${judge.urgent}": {"const": True}}),
        {"id": "closed", "wait": {"fact": "${input.key}", "until": {"const": "shut"}, "timeout": 9000}},
        input={"text": "The tap drips.", "key": key},
    )
    visit("run", id=run)
    expect(tally(page, "Steps")).to_have_text(["1 succeeded", "1 waiting", "1 skipped"])
    expect(node(page, "judge")).to_contain_text("prompt: Is this urgent?")
    expect(node(page, "alarm").locator(".when, .state")).to_have_text(["when", "skipped"])
    expect(node(page, "closed")).to_contain_text(f"wait: {key}")

    node(page, "judge").click()
    expect(part(page, "Prompt")).to_contain_text("Is this urgent? The tap drips.")
    expect(part(page, "Attempts")).to_contain_text("120 tokens")
    node(page, "alarm").click()
    expect(detail(page, "When")).to_have_text("${judge.urgent} is true")
    expect(detail(page, "Skipped")).to_contain_text("${judge.urgent} does not fit")
    node(page, "closed").click()
    expect(detail(page, "Waits for")).to_have_text(f"the fact {key}")
    expect(detail(page, "Since")).to_contain_text(re.compile(r"\d:\d\d.*(just now|ago)"))
    expect(detail(page, "Until")).to_contain_text("(in 2h)")
    expect(part(page, "Its value must fit")).to_contain_text('"shut"')

    page.get_by_role("link", name="List", exact=True).click()
    expect(page.locator("table.plan tbody tr")).to_contain_text(
        [
            "prompt: Is this urgent?",
            re.compile(r"Skipped, as .* When \$\{judge.urgent\} is true"),
            re.compile(rf"Waits for the fact {key} \(began .*, times out in 2h\)"),
        ]
    )
    api.request("put", "v1/world/fact", 200, params={"key": key}, json="shut")
    expect(part(page, "Result")).to_contain_text("shut")
    expect(detail(page, "Waits for")).to_have_count(0)


def test_a_paused_step_says_so_and_a_tenant_is_not_told_why(page, visit, api, start):
    user = signed_in(api, "ada", "observer", tenant=(tenant := unique("acme")))
    api.post("v1/pauses", name="workshop:quote", by="olga", reason="globex floods it")
    try:
        run = start(step("ask", "quote", {"part": "bolt"}), principal={"tenant": tenant})
        visit("run", id=run, step="ask")
        expect(node(page, "ask")).to_have_accessible_name("ask, held, paused")
        expect(detail(page, "Waits for")).to_have_text("workshop:quote, which is paused")
        expect(detail(page, "Paused by")).to_have_text("olga: globex floods it")
        expect(page.locator(".alert")).to_contain_text("which is paused")
        path = at(run, "page")
        told = json.dumps([user.get(path), user.get(f"{path}/step", step="ask")])
        assert "an operator" in told and "olga" not in told and "globex" not in told
    finally:
        api.request("delete", "v1/pauses", None, params={"name": "workshop:quote"})
    expect(node(page, "ask")).to_have_accessible_name("ask, succeeded")
    expect(page.locator(".alert")).to_have_count(0)


def test_a_step_that_waits_for_a_shared_budget_says_so(page, visit, api, start):
    def spending(tool, args):
        return start(step("a", tool, args, estimate={"usd": 0.6}), principal={"tenant": "thrifty"})

    first = spending("build", {"number": 0, "stops_at": 0})
    until(lambda: any(each["reserved"] for each in api.get("v1/usage")["budgets"]))
    visit("run", id=spending("echo", {}), step="a")
    expect(node(page, "a")).to_have_accessible_name("a, held, budget")
    expect(detail(page, "Waits for")).to_contain_text("a shared budget")
    api.post(f"{at(first)}/cancel")
    expect(node(page, "a")).to_have_accessible_name("a, succeeded")


def test_a_corrected_call_shows_what_was_planned_and_what_was_approved(page, visit, api, start):
    run = start(step("pay", "refund_the_whole_order", {"usd": 500}))
    api.post(f"{api.asked(run)}/approve", 204, args={"usd": 50}, by="ada")
    visit("run", id=run, step="pay")
    expect(part(page, "Arguments, as approved").locator("dl")).to_have_text("usd50")
    expect(part(page, "Arguments, as planned").locator("dl")).to_have_text("usd500")
    expect(detail(page, "Corrected by")).to_have_text("ada")
    expect(node(page, "pay")).to_have_accessible_name("pay, succeeded, corrected")


def test_a_run_leads_to_its_trigger_and_a_copy_of_it_does_not(page, visit, api, start):
    api.request("put", "v1/world/fact", 200, params={"key": "stock/bolts"}, json=3)
    [fired] = until(lambda: api.get("v1/runs", text="workshop:restock")["runs"])
    visit("runs", text="workshop:restock")
    expect(page.locator(".origin")).to_have_text(["trigger restock"])
    visit("run", id=fired["run_id"])
    expect(page.locator(".meta").get_by_role("link", name="restock")).to_have_attribute("href", "#/triggers")
    copy = start(step("a", "echo"), input=api.get(at(fired["run_id"], "page"))["input"]["value"])
    visit("run", id=copy)
    expect(node(page, "a")).to_be_visible()
    expect(page.locator(".meta")).not_to_contain_text("trigger")
    # The list of triggers is not for a tenant's user.
    token = signed_in(api, "ada", "observer", tenant="stockist").token
    page.evaluate("token => localStorage.setItem('planbus.token', token)", token)
    page.reload()
    visit("run", id=fired["run_id"])
    expect(page.locator(".meta")).to_contain_text("trigger restock")
    expect(page.locator(".meta").get_by_role("link", name="restock")).to_have_count(0)


@pytest.mark.parametrize("width", [390, 860])
def test_a_small_screen_has_a_graph_and_whole_tool_names(page, visit, api, start, width):
    def is_whole(text):
        return text.evaluate("it => it.scrollWidth <= it.clientWidth && it.clientWidth > 0")

    page.set_viewport_size({"width": width, "height": 760})
    tool = "refund_the_whole_order"
    api.asked(run := start(step("look", "echo"), step("pay", tool, {"usd": 5}, after=["look"])))
    visit("run", id=run)
    assert page.locator(".graph").bounding_box()["height"] >= 280
    assert is_whole(page.locator(".alert strong", has_text=tool))
    assert is_whole(page.locator(".node .tool", has_text=tool))
    node(page, "pay").click()
    expect(page.locator("aside h2")).to_be_in_viewport()
    for view in ({"as": "list"}, {"tab": "waterfall"}):
        visit("run", id=run, **view)
        assert is_whole(
            page.locator("table.plan td.id" if "as" in view else ".waterfall td", has_text=tool).first
        )
        assert is_whole(page.locator("main"))
