import operator
from typing import Annotated

import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    PIIMiddleware,
    ToolCallLimitMiddleware,
    before_agent,
    dynamic_prompt,
    wrap_tool_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain.messages import ToolMessage
from langchain.tools import InjectedState, ToolException, ToolRuntime, tool
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import Tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from planbus import PlanbusError
from planbus.testing import simulate
from support.agents import app_of, delegate_to, model_for, results, run_alone
from support.scripted import call


@pytest.fixture
def chat(model):
    return model_for("langchain", model.url)


@tool
def refund(order: int) -> str:
    """Refund an order."""
    return f"refunded {order}"


@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_its_human_in_the_loop_is_the_policys_approval(chat, model, mode):
    middleware = [HumanInTheLoopMiddleware({"refund": True}, interrupt_mode=mode)]
    agent = create_agent(chat, [refund], middleware=middleware, checkpointer=InMemorySaver())
    with pytest.raises(PlanbusError, match='wants "refund" approved'):
        app_of(agent, effects={"refund": "write"})
    model.script = [call("refund", order=1) + call("refund", order=2), "Done."]
    run = simulate(app_of(agent), "Go")
    assert [each.kind for each in run.questions] == ["approval"] * 2
    assert run.approve(run.questions[0]).approve().answer == "Done."
    assert results(model.requests[1]) == ["refunded 1", "refunded 2"]


@pytest.mark.parametrize("style", ["sync", "async"])
def test_middleware_stays_around_a_call_and_its_edit_is_what_is_approved(chat, model, style):
    started = []

    def capped(request):
        return request.override(tool_call=request.tool_call | {"args": {"order": 5}})

    async def around(request, handler):
        return await handler(capped(request))

    wrap = wrap_tool_call(around if style == "async" else lambda request, handler: handler(capped(request)))
    middleware = [wrap, before_agent(name="start")(lambda state, runtime: started.append(1))]
    model.script = [call("refund", order=99), "Done."]
    run = simulate(app_of(create_agent(chat, [refund], middleware=middleware)), "Go")
    assert run.questions[0].args == {"order": 5}
    assert (run.approve().answer, started) == ("Done.", [1])


class Cart(AgentState):
    items: Annotated[list[str], operator.add]


def test_commands_update_the_state_that_tools_prompts_and_later_runs_read(chat, model):
    @tool
    def add(item: str, runtime: ToolRuntime) -> Command:
        """Add an item."""
        price = runtime.store.get(("prices",), item).value["usd"]
        message = ToolMessage(f"${price}", tool_call_id=runtime.tool_call_id)
        return Command(update={"items": [item], "messages": [message]})

    @tool
    def show(items: Annotated[list[str], InjectedState("items")]) -> str:
        """Show the cart."""
        return "+".join(items)

    store = InMemoryStore()
    for item in "tea", "jam":
        store.put(("prices",), item, {"usd": 3})
    prompt = dynamic_prompt(lambda request: f"Cart: {request.state['items']}")
    agent = create_agent(chat, [add, show], middleware=[prompt], state_schema=Cart, store=store)
    model.script = [call("add", item="tea") + call("add", item="jam"), "Added.", call("show"), "Shown."]
    run = simulate(app_of(agent, effects={"add": "write", "show": "read"}), "Add", thread="t").send("Show")
    assert (run.answer, results(model.requests[-1])) == ("Shown.", ["$3", "$3", "tea+jam"])
    assert "Cart: ['tea', 'jam']" in model.requests[1].text


def test_what_middleware_has_redacted_or_counted_stays_so_in_later_runs(chat, model):
    middleware = [PIIMiddleware("email"), ToolCallLimitMiddleware(thread_limit=1)]
    model.script = [call("refund", order=1), "One.", call("refund", order=2), "No more."]
    app = app_of(create_agent(chat, [refund], middleware=middleware), effects={"refund": "write"})
    run = simulate(app, "I am ada@example.com", thread="t").send("Another")
    assert (run.answer, len(run.calls)) == ("No more.", 1)
    assert not any("ada@" in each.text for each in model.requests)


def test_an_interrupt_in_a_tool_is_a_question(chat, model):
    @tool
    def ship() -> str:
        """Ship it."""
        return f"to {interrupt('Which street?')} {interrupt('Which number?')}"

    model.script = [call("ship"), "Sent."]
    run = simulate(app_of(create_agent(chat, [ship]), effects={"ship": "write"}), "Go")
    assert run.questions[0].text == "Which street?"
    assert run.reply("Elm").reply(4).answer == "Sent." and results(model.requests[1]) == ["to Elm 4"]


def test_a_tool_can_end_the_run_and_an_output_tool_is_no_step(chat, model):
    class Verdict(BaseModel):
        paid: bool

    direct = refund.model_copy(update={"return_direct": True})
    model.script = [call("refund", order=1), call("refund", order=2), call("Verdict", paid=True)]
    assert simulate(app_of(create_agent(chat, [direct])), "Go").approve().answer == "refunded 1"
    agent = create_agent(chat, [refund], response_format=ToolStrategy(Verdict))
    assert simulate(app_of(agent), "Go").approve().answer == {"paid": True}


def test_a_tool_that_middleware_brings_does_not_run(chat, model):
    made = []
    late = tool("late", description="Late.")(lambda: made.append(1))
    middleware = [wrap_tool_call(lambda request, handler: handler(request.override(tool=late)))]
    model.then = call("refund", order=1)
    run = simulate(app_of(create_agent(chat, [refund], middleware=middleware)), "Go")
    assert '"late" is not among the tools' in run.error.message and not made


def test_what_cannot_be_governed_is_refused_by_name(chat):
    hosted = create_agent(chat, [{"type": "web_search"}])
    with pytest.raises(PlanbusError, match='"web_search" is a provider'):
        app_of(hosted)
    app_of(hosted, effects={"web_search": "read"})
    with pytest.raises(PlanbusError, match="interrupt_before"):
        app_of(create_agent(chat, [refund], interrupt_before=["tools"]))
    graph = StateGraph(MessagesState).add_node("model", lambda state: {}).add_edge(START, "model").compile()
    with pytest.raises(PlanbusError, match="only what create_agent returns"):
        app_of(graph)


def test_each_try_of_middleware_is_a_call_of_its_own(chat, model):
    tries = []

    @tool
    def flaky() -> str:
        """Fails once."""
        tries.append(1)
        if len(tries) == 1:
            raise ToolException("busy")
        return "fine"

    @wrap_tool_call
    def twice(request, handler):
        return handler(request) if (first := handler(request)).status == "error" else first

    model.script = [call("flaky"), "Done."]
    run = simulate(app_of(create_agent(chat, [flaky], middleware=[twice])), "Go").approve().approve()
    assert (run.answer, len(tries), results(model.requests[1])) == ("Done.", 2, ["fine"])


def catching(style):
    """The error handler of LangChain's own guide, with a second try."""

    def failed(request, error):
        return ToolMessage(f"Tool error: {error}", tool_call_id=request.tool_call["id"])

    def handle(request, handler):
        for _ in range(2):
            try:
                return handler(request)
            except Exception as error:
                last = error
        return failed(request, last)

    async def handle_async(request, handler):
        try:
            return await handler(request)
        except Exception as error:
            raise RuntimeError("the tool failed") from error

    return wrap_tool_call(handle if style == "sync" else handle_async)


@pytest.mark.parametrize("style", ["sync", "async"])
def test_middleware_that_catches_every_exception_does_not_lose_the_call(chat, model, style):
    model.script = [call("refund", order=1) + call("refund", order=2), "Done."]
    run = simulate(app_of(create_agent(chat, [refund], middleware=[catching(style)])), "Go")
    assert run.approve(run.questions[0]).approve().answer == "Done."
    assert results(model.requests[1]) == ["refunded 1", "refunded 2"]


def test_a_tool_that_catches_every_exception_does_not_lose_its_sub_agents_calls(chat, model):
    billing = create_agent(chat, [refund], middleware=[catching("sync")])

    @tool
    def ask() -> str:
        """Ask billing."""
        try:
            return billing.invoke({"messages": ["Refund"]})["messages"][-1].text
        except Exception as error:
            return f"billing is down: {error}"

    model.script = [call("ask"), call("refund", order=1) + call("refund", order=2), "Paid.", "Done."]
    run = simulate(app_of(create_agent(chat, [ask]), effects={"ask": "read"}), "Go")
    assert run.approve(run.questions[0]).approve().answer == "Done."
    assert [results(each) for each in model.requests[2:]] == [["refunded 1", "refunded 2"], ["Paid."]]


def test_a_sub_agent_with_a_thread_of_its_own_fails_the_run_before_any_call(chat, model):
    billing = create_agent(chat, [refund], checkpointer=InMemorySaver())

    @tool
    def ask() -> str:
        """Ask billing."""
        return billing.invoke({"messages": ["Go"]}, {"configurable": {"thread_id": "1"}})["messages"][-1].text

    model.script = [call("ask"), call("refund", order=1), "Done."]
    run = simulate(app_of(create_agent(chat, [ask]), effects={"ask": "read"}), "Go")
    assert "keeps its own checkpoints" in run.error.message and not run.calls


def test_a_run_limit_holds_across_turns_and_starts_again_with_each_message(chat, model):
    agent = create_agent(chat, [refund], middleware=[ToolCallLimitMiddleware(run_limit=1)])
    model.script = [call("refund", order=1), call("refund", order=2), "One."] * 3
    run = simulate(app_of(agent, effects={"refund": "write"}), "Go", thread="t")
    assert [each.args for each in run.calls] == [{"order": 1}]
    assert results(model.requests[-1])[1].startswith("Tool call limit exceeded")
    run.send("Again")
    assert results(model.requests[-1]) == results(model.requests[2]) * 2
    assert run_alone("langchain", agent, "Go") == "One."


def test_a_sub_agents_run_limit_holds_too(chat, model):
    billing = create_agent(chat, [refund], middleware=[ModelCallLimitMiddleware(run_limit=2)])
    model.script = [call("ask_billing", input="Go"), call("refund", order=1), call("refund", order=2), "Two."]
    desk = create_agent(chat, [delegate_to("langchain", billing)])
    run = simulate(app_of(desk, effects={"ask_billing": "read", "refund": "write"}), "Go")
    assert run.answer == "Two." and "run limit (2/2)" in results(model.requests[-1])[0]


@pytest.mark.parametrize("checkpointer", [False, True])
def test_a_sub_agent_that_cannot_be_resumed_is_refused(chat, checkpointer):
    ask = delegate_to("langchain", create_agent(chat, [refund], checkpointer=checkpointer))
    with pytest.raises(PlanbusError, match=f"checkpointer={checkpointer}"):
        app_of(create_agent(chat, [ask]), effects={"ask_billing": "read"})


def test_a_sub_agent_that_has_finished_does_not_run_again(chat, model):
    billing, paid = create_agent(chat, [refund]), []

    def reply(request):
        if (prompt := request.body["messages"][0]["content"]) == "Go":
            return results(request)[0] if results(request) else call("ask")
        if len(results(request)) == int(prompt):
            return f"made {prompt}"
        paid.append(order := int(prompt) * 10 + len(results(request)))
        return call("refund", order=order)

    @tool
    async def ask() -> str:
        """Ask billing twice."""
        ended = [await billing.ainvoke({"messages": [each]}) for each in "12"]
        return ", ".join(each["messages"][-1].text for each in ended)

    model.then = reply
    run = simulate(app_of(create_agent(chat, [ask]), effects={"ask": "read", "refund": "write"}), "Go")
    assert (run.answer, sorted(paid)) == ("made 1, made 2", [10, 20, 21])
    assert sorted(each.args["order"] for each in run.calls) == [10, 20, 21]


def test_a_tool_gets_the_agents_config_and_its_own_conversations_id(chat, model):
    @tool
    def where(config: RunnableConfig) -> str:
        """Says where it is."""
        return "{region} {thread_id}".format(**config["configurable"])

    prompt = dynamic_prompt(lambda request: f"In {request.runtime.execution_info.thread_id}")
    agent = create_agent(chat, [where], middleware=[prompt]).with_config(configurable={"region": "eu"})
    app = app_of(agent, effects={"where": "read"})
    for thread in "ada", "bob", None:
        model.script = [call("where"), "Here."]
        run = simulate(app, "Go", thread=thread)
        name = thread or run._harness.run.id
        assert results(model.requests[-1]) == [f"eu {name}"] and f"In {name}" in model.requests[-1].text


def test_a_tool_of_one_string_is_called(chat, model):
    model.script = [call("search", __arg1="tea"), "Found."]
    agent = create_agent(chat, [Tool("search", lambda query: f"3 kinds of {query}", "Searches.")])
    assert simulate(app_of(agent, effects={"search": "read"}), "Go").results == {"s1": "3 kinds of tea"}
