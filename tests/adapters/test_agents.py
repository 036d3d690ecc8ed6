"""What holds for an agent of any framework, through the router's real core."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import date, timedelta

import pytest
from pydantic import BaseModel

from planbus import App, PlanbusError, ToolError
from planbus.adapters.patches import diff, patch
from planbus.testing import simulate
from support.agents import agent_for, app_of, delegate_to, guarded_agent, results, roles, run_alone, with_deps
from support.model_server import Says, Status
from support.scripted import call

READS = {"lookup": "read"}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def tools(paid):
    def lookup(order: int, note: str = "") -> str:
        """Look an order up."""
        if order == 404:
            raise ToolError("there is no such order")
        return f"order {order} is shipped{note}"

    def refund(order: int) -> str:
        """Refund an order."""
        paid.append(order)
        if order == 500:
            raise ConnectionError("the bank hung up")
        return f"refunded {order}"

    return lookup, refund


@pytest.fixture
def shop(framework, model, tools):
    def make(*script, effects=READS, price=None, **more):
        model.script = list(script)
        app = App("shop")
        app.agent(agent_for(framework, model.url, *tools, **more), effects=effects, price=price)
        return app

    return make


def test_a_refund_waits_for_approval_and_no_turn_is_repeated(shop, model, paid):
    run = simulate(shop(call("lookup", order=17), call("refund", order=17), "Done."), "Refund 17")
    assert [(each.tool, each.args) for each in run.questions] == [("refund", {"order": 17})] and not paid
    assert (run.approve().outcome.reply, paid, len(model.requests)) == ("Done.", [17], 3)
    assert results(model.requests[-1]) == ["order 17 is shipped", "refunded 17"]
    assert roles(model.requests[-1]) == ["system", "user", "assistant", "tool", "assistant", "tool"]
    assert run.cost.tokens == 360


@pytest.mark.parametrize("stub", ["stubbed 17", lambda order: f"stubbed {order}"])
def test_a_stub_replaces_a_tool_of_the_agent(shop, model, paid, stub):
    run = simulate(shop(call("refund", order=17), "Done."), "Refund 17", stubs={"refund": stub})
    assert (run.approve().outcome.reply, paid) == ("Done.", [])
    assert results(model.requests[-1]) == ["stubbed 17"]


def test_the_agent_hears_of_a_denial_but_not_of_who_or_why(shop, model, paid):
    run = simulate(shop(call("refund", order=17), "I may not refund that."), "Refund 17")
    assert (run.deny(by="dana", reason="known fraudster").outcome.reply, paid) == (
        "I may not refund that.",
        [],
    )
    assert results(model.requests[-1]) == [
        "Error: this call was denied, and nothing was done. Tell the user that it could not be done."
    ]


def test_parallel_calls_are_steps_of_one_plan_and_each_has_its_own_outcome(shop, model, paid):
    calls = call("refund", order=1) + call("lookup", order=2) + call("refund", order=3)
    run = simulate(shop(calls, "One of two."), "Go")
    first, second = run.questions
    assert run.results == {"s2": "order 2 is shipped"}
    assert (run.deny(first).approve(second).answer, paid) == ("One of two.", [3])
    by_id = {it["tool_call_id"][-1]: it["content"] for it in model.requests[1].body["messages"][3:]}
    assert "was denied" in by_id["0"] and (by_id["1"], by_id["2"]) == ("order 2 is shipped", "refunded 3")


def test_a_repeat_is_meant(shop, paid):
    run = simulate(shop(call("refund", order=17), call("refund", order=17), "Twice."), "Go")
    assert (run.approve().approve().answer, paid) == ("Twice.", [17, 17])


def test_an_error_reaches_the_agent_and_never_the_user(shop, model):
    run = simulate(shop(call("lookup", order=404), then := lambda it: f"Sorry: {results(it)[0]}", then), "Go")
    assert "there is no such order" in results(model.requests[1])[0]
    assert "this call failed" in run.outcome.reply and "no such order" not in run.outcome.reply


def test_a_crash_in_a_side_effect_is_an_unknown_outcome(shop, model, paid):
    run = simulate(shop(call("refund", order=500), "unused"), "Go").approve()
    assert (run.steps["s1"].status, paid, len(model.requests)) == ("unknown", [500], 1)


@pytest.mark.parametrize("bad", [call("refund", order="many"), call("refund"), call("refnud", order=1)])
def test_a_bad_call_never_runs_and_the_model_can_try_again(shop, model, paid, bad):
    run = simulate(shop(bad + call("lookup", order=1), call("refund", order="17"), "Done."), "Go")
    assert (run.approve().answer, paid) == ("Done.", [17]) and len(results(model.requests[1])) == 2


def test_arguments_are_never_references(shop, model):
    simulate(shop(call("lookup", order=1, note=" ${input.key}"), "Done."), "Go", input={"key": "k"})
    assert results(model.requests[1]) == ["order 1 is shipped ${input.key}"]
    assert 'Input: {"key":"k"}' in model.requests[0].text


def test_policy_grants_and_checks_govern_each_call(shop, model, paid):
    script = call("refund", order=17), "No."
    policy = {"rules": [{"tool": "refund", "review": "deny"}]}
    assert simulate(shop(*script), "Go", policy=policy).answer == "No."
    assert simulate(shop(*script), "Go", tools=["lookup"]).answer == "No."
    (app := shop(*script)).check(lambda plan: "refunds are closed")
    assert simulate(app, "Go").answer == "No." and "refunds are closed" in model.requests[-1].text
    assert not paid


class Verdict(BaseModel):
    order: int
    due: date


def test_structured_output_is_the_answer(shop, framework):
    value = {"order": 17, "due": "2027-01-04"}
    reply = call("final_result", **value) if framework == "pydantic-ai" else value
    assert simulate(shop(call("lookup", order=17), reply, output=Verdict), "Go").answer == value


def test_a_thread_goes_on_with_the_agents_own_messages(shop, model):
    run = simulate(shop(call("lookup", order=17), "Shipped.", "Bye.", "Well?"), "Where is 17?", thread="t")
    assert run.send("Thanks").send("Oh").outcome.reply == "Well?"
    assert roles(model.requests[-1]) == ["system", "user", "assistant", "tool", *["assistant", "user"] * 2]
    assert results(model.requests[-1]) == ["order 17 is shipped"]


def test_a_change_of_mind_drops_the_call_that_waits(shop, model, paid):
    script = call("lookup", order=1) + call("refund", order=17), call("refund", order=18), "Done."
    run = simulate(shop(*script), "Refund 17", thread="t").send("No, 18")
    assert results(model.requests[1]) == [
        "order 1 is shipped",
        "Error: this call was aborted, so it could not be done.",
    ]
    assert roles(model.requests[1])[-1] == "user"
    assert (run.approve().outcome.reply, paid) == ("Done.", [18])


def test_the_next_run_is_told_what_a_failed_one_did(shop, model, paid):
    run = simulate(shop(call("refund", order=17), Status(400)), "Refund 17", thread="t")
    model.then = Status(400)
    assert run.approve().advance(600).error.code == "planner_error"
    model.then = "It went through."
    assert (run.send("Did it work?").outcome.reply, paid) == ("It went through.", [17])
    assert results(model.requests[-1]) == ["refunded 17"] and "did not succeed" in model.requests[-1].text


def test_the_models_cost_counts_against_the_budget(shop, model):
    model.then = Says(call("lookup", order=1), tokens=(1_000_000, 0))
    run = simulate(shop(price=(1, 2)), "Go", limits={"usd": 2})
    assert (run.error.code, run.cost.usd, len(model.requests)) == ("budget_exceeded", 2.0, 2)
    listed = simulate(shop(Says("Hi", tokens=(1_000_000, 0)), model="gpt-4o-mini"), "Go")
    assert listed.cost.usd == pytest.approx(0.15)


def test_a_limit_in_dollars_needs_a_price(shop, model):
    run = simulate(shop("Hi"), "Go", limits={"usd": 1})
    assert "price=" in run.error.message and not model.requests


@dataclass
class Session:
    tenant: str
    lock: object
    cart: list[str] = field(default_factory=list)
    since: date | None = None


def test_deps_come_from_the_principal_and_their_data_lasts_through_a_thread(framework, model):
    lock = threading.Lock()

    def add(deps, text):
        assert deps.lock is lock
        deps.cart.append(text)
        deps.since = deps.since or date(2027, 1, 1)
        return "added"

    def show(deps, text):
        return f"{deps.tenant} {deps.cart} {deps.since!r}"

    agent = agent_for(
        framework, model.url, with_deps(framework, add), with_deps(framework, show), deps_type=Session
    )
    app = App()
    app.agent(agent, effects={"add": "write", "show": "read"}, deps=lambda who: Session(who["tenant"], lock))
    model.script = [call("add", text="tea") + call("add", text="jam"), "Added.", call("show", text=""), "."]
    simulate(app, "Add", thread="t", principal={"tenant": "acme"}).send("Show")
    assert results(model.requests[-1])[-1] == "acme ['tea', 'jam'] datetime.date(2027, 1, 1)"


def test_deps_that_are_a_value_carry_nothing_from_one_conversation_to_another(framework, model):
    def add(deps, text):
        deps.cart.append(text)
        return " ".join(deps.cart)

    app = App()
    agent = agent_for(framework, model.url, with_deps(framework, add), deps_type=Session)
    app.agent(agent, effects={"add": "write"}, deps=Session("all", threading.Lock()))
    for item in "tea", "jam":
        model.script = [call("add", text=item), "Added."]
        simulate(app, "Add")
        assert results(model.requests[-1]) == [item]


@pytest.fixture
def desk(framework, model, tools):
    billing = agent_for(framework, model.url, *tools, name="billing")
    agent = agent_for(framework, model.url, delegate_to(framework, billing), name="desk")
    app = App()
    app.agent(agent, effects=READS | {"ask_billing": "read"})
    return app


def test_a_sub_agents_calls_are_steps_too(desk, model, paid):
    inner = call("lookup", order=17), call("refund", order=17), "Paid back."
    model.script = [call("ask_billing", input="Refund 17"), *inner, "All done."]
    run = simulate(desk, "Help")
    assert [each.tool for each in run.questions] == ["refund"] and not paid
    assert (run.approve().outcome.reply, paid, len(model.requests)) == ("All done.", [17], 5)
    assert results(model.requests[3]) == ["order 17 is shipped", "refunded 17"]
    assert results(model.requests[4]) == ["Paid back."] and run.cost.tokens == 600


def in_new_pool(work):
    with ThreadPoolExecutor() as pool:
        return pool.submit(work).result()


POOL = ThreadPoolExecutor(1)


def in_shared_pool(work):
    return POOL.submit(work).result()


def in_pool_with_context(work):
    return POOL.submit(contextvars.copy_context().run, work).result()


@pytest.mark.parametrize("framework", ["pydantic-ai", "langchain"])
@pytest.mark.parametrize("start", [in_new_pool, in_shared_pool, in_pool_with_context])
def test_a_sub_agent_in_another_thread_is_governed_or_refused(framework, model, tools, paid, start):
    billing = agent_for(framework, model.url, *tools, name="billing")

    def work():
        if framework == "langchain":
            return billing.invoke({"messages": ["Refund"]})["messages"][-1].text
        return asyncio.run(billing.run("Refund")).output

    def ask() -> str:
        """Ask billing."""
        return start(work)

    agent = agent_for(framework, model.url, ask, name="desk")
    if start is in_pool_with_context:
        model.script = [call("ask"), call("refund", order=17), "Paid.", "Done."]
        run = simulate(app_of(agent, effects={"ask": "read"}), "Go")
        assert not paid and (run.approve().answer, paid) == ("Done.", [17])
    else:
        with pytest.raises(PlanbusError, match='"ask" may run its agent in another thread'):
            app_of(agent, effects={"ask": "read"})
        model.script = [call("ask")]
        run = simulate(app_of(agent, effects={"ask": "irreversible"}), "Go")
        assert [each.tool for each in run.questions] == ["ask"]


def test_an_agent_that_is_interrupted_hears_what_its_sub_agent_has_done(desk, model, paid):
    model.script = [
        call("ask_billing", input="Both"),
        call("refund", order=1),
        call("refund", order=2),
        "OK.",
    ]
    assert simulate(desk, "Help", thread="t").approve().send("Stop").outcome.reply == "OK."
    assert paid == [1] and "refunded 1" in results(model.requests[-1])[0]


def test_a_plan_can_call_an_agents_tool_with_no_model(shop, model):
    plan = {"steps": [{"id": "a", "tool": "lookup", "args": {"order": 3}}], "answer": "${a}"}
    assert simulate(shop(), plan=plan).answer == "order 3 is shipped"
    plan["steps"][0]["args"]["order"] = 404
    assert simulate(shop(), plan=plan).error.code == "tool_error" and not model.requests


def test_the_agent_still_runs_by_itself_and_in_a_second_app(framework, model, tools, paid):
    agent, apps = agent_for(framework, model.url, *tools), [App("a"), App("b")]
    for app in apps:
        app.agent(agent)
    model.script = [call("refund", order=1), "Alone.", call("refund", order=2), "Hosted."]
    assert run_alone(framework, agent, "Go") == "Alone." and paid == [1]
    assert simulate(apps[1], "Go").approve().answer == "Hosted." and paid == [1, 2]


def test_an_agent_that_never_gets_to_a_step_is_stopped(shop, model):
    model.then = call("refnud", order=1)
    assert simulate(shop(), "Go").advance(600).status == "failed" and len(model.requests) <= 25


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effects": {"lokup": "read"}}, 'Did you mean "lookup"'),
        ({"effects": {"lookup": "safe"}}, "not an effect"),
        ({"effects": ["lookup"]}, "maps tools' names"),
        ({"price": 3}, "dollars for a million tokens"),
        ({"deps": lambda a, b: 1}, "takes the run's principal"),
    ],
)
def test_a_bad_option_is_refused_and_leaves_the_app_as_it_was(framework, model, tools, options, message):
    app, agent = App(), agent_for(framework, model.url, *tools)
    with pytest.raises(PlanbusError, match=message):
        app.agent(agent, **options)
    app.agent(agent)
    with pytest.raises(PlanbusError, match="already"):
        app.agent(agent)


def test_what_is_no_agent_is_refused():
    with pytest.raises(PlanbusError, match="not a function"):
        App().agent(lambda goal: goal)


def test_a_hook_that_turns_down_a_call_that_is_made_already_cannot_hide_it(framework, model, tools, paid):
    agent = guarded_agent(framework, model.url, tools[1], lambda: not paid)
    model.script = [call("refund", order=1), call("refund", order=1), "Once."]
    assert (simulate(app_of(agent), "Go").approve().answer, paid) == ("Once.", [1])
    first, second = results(model.requests[-1])
    assert first in ("refunded 1", "It succeeded.") and "paid already" in second


def deps_app(framework, model, change, deps):
    """Its tool `edit(text)` calls `change(deps, text)`, and `show` gives the deps."""

    def edit(deps, text):
        change(deps, text)
        return "edited"

    def show(deps, text):
        return repr(deps)

    agent = agent_for(framework, model.url, with_deps(framework, edit), with_deps(framework, show))
    return app_of(agent, effects={"edit": "write", "show": "read"}, deps=deps)


def test_a_key_that_a_tool_removes_from_the_deps_stays_removed(framework, model):
    app = deps_app(
        framework,
        model,
        lambda deps, key: deps.pop(key, 0) or deps.update({key: 1}),
        {"user": 7, "coupon": 1},
    )
    edits = [call("edit", text=key) for key in ("coupon", "draft", "draft", "kept")]
    model.script = [*edits, "Done.", call("show", text=""), "Shown."]
    simulate(app, "Go", thread="t").send("Show")
    assert results(model.requests[-1])[-1] == "{'user': 7, 'kept': 1}"


def test_a_value_in_a_dict_of_deps_keeps_its_type(framework, model):
    given = {"due": date(2027, 1, 1), "wait": timedelta(0), "seen": set(), "gone": date(2027, 1, 1)}
    changed = {"due": date(2028, 1, 1), "wait": timedelta(days=1), "seen": {1}, "gone": None}
    model.script = [call("edit", text=""), call("show", text=""), "Shown."]
    simulate(deps_app(framework, model, lambda deps, _: deps.update(changed), given), "Go")
    assert results(model.requests[-1])[-1] == repr(changed)


def test_parallel_changes_to_a_list_give_one_that_a_call_has_made(framework, model):
    app = deps_app(framework, model, lambda deps, item: deps["cart"].remove(item), {"cart": [*"abcd"]})
    model.script = [call("edit", text="a") + call("edit", text="c"), call("show", text=""), "Shown."]
    simulate(app, "Go")
    assert results(model.requests[-1])[-1] in (repr({"cart": [*"abd"]}), repr({"cart": [*"bcd"]}))


def test_a_change_to_a_set_holds_where_its_members_have_another_order():
    edits = diff({"seen": ["a", "b"]}, {"seen": ["a", "c", "b"]}, merged=True)
    assert set(patch({"seen": ["b", "a"]}, edits)["seen"]) == {"a", "b", "c"}


def test_a_plan_gets_the_tools_own_result_and_none_of_its_deps(framework, model):
    app = deps_app(framework, model, lambda deps, text: deps.update(key="sk-live-123"), {"key": ""})
    plan = {"steps": [{"id": "a", "tool": "edit", "args": {"text": ""}}], "answer": "${a}"}
    assert simulate(app, plan=plan).answer == "edited"


@pytest.mark.parametrize("framework", ["pydantic-ai", "langchain"])
def test_a_result_that_no_sub_agent_has_taken_still_reaches_the_agent(framework, model, tools, paid):
    first, second = (agent_for(framework, model.url, tool) for tool in tools)

    async def ask() -> str:
        """Takes another way once the refund is made."""
        inner = first if paid else second
        await (inner.run("Go") if framework == "pydantic-ai" else inner.ainvoke({"messages": ["Go"]}))
        return "asked"

    model.script = [call("ask"), call("refund", order=1), call("lookup", order=1)]
    model.then = "Done."
    run = simulate(app_of(agent_for(framework, model.url, ask), effects=READS | {"ask": "read"}), "Go")
    assert (run.approve().answer, paid) == ("Done.", [1])
    assert "refund: refunded 1" in results(model.requests[-1])[0]
