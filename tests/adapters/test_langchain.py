import operator
from typing import Annotated

import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    PIIMiddleware,
    ToolCallLimitMiddleware,
    before_agent,
    dynamic_prompt,
    wrap_tool_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain.messages import ToolMessage
from langchain.tools import InjectedState, ToolException, ToolRuntime, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from planbus import PlanbusError
from planbus.testing import simulate
from support.agents import app_of, model_for, results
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
