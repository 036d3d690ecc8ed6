import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    RunContextWrapper,
    Runner,
    ToolGuardrailFunctionOutput,
    ToolOutputText,
    ToolsToFinalOutputResult,
    WebSearchTool,
    function_tool,
    handoff,
    input_guardrail,
    tool_input_guardrail,
)
from agents.extensions.handoff_filters import remove_all_tools
from pydantic import BaseModel

from planbus import PlanbusError
from planbus.testing import simulate
from support.agents import app_of, model_for, results
from support.scripted import call


@pytest.fixture
def chat(model):
    return model_for("openai-agents", model.url)


class Flight(BaseModel):
    number: str | None = None
    seat: str | None = None


@function_tool
def change_seat(ctx: RunContextWrapper[Flight], seat: str) -> str:
    ctx.context.seat = seat
    return f"{ctx.context.number} {seat}"


@function_tool
def refund(order: int) -> str:
    return f"refunded {order}"


@pytest.mark.parametrize("input_filter", [None, remove_all_tools])
def test_a_handoff_keeps_its_context_and_its_agent_through_a_thread(chat, model, input_filter):
    def booked(ctx):
        ctx.context.number = "FL-7"

    seats = Agent(
        "Seats", instructions=lambda ctx, _: f"Seat: {ctx.context.seat}", model=chat, tools=[change_seat]
    )
    triage = Agent(
        "Triage", model=chat, handoffs=[handoff(seats, on_handoff=booked, input_filter=input_filter)]
    )
    seats.handoffs.append(triage)
    model.script = [call("transfer_to_seats"), call("change_seat", seat="3A"), "Moved."]
    model.script += [call("change_seat", seat="4B"), "Moved again."]
    run = simulate(app_of(triage, deps=Flight), "Move me", thread="t").approve()
    assert run.send("No, 4B").approve().answer == "Moved again." and len(model.requests) == 5
    assert results(model.requests[-1])[-2:] == ["FL-7 3A", "FL-7 4B"] and "Seat: 3A" in model.requests[3].text
    assert ("transfer_to_seats" in str(model.requests[-1].body["messages"])) == (input_filter is None)


def test_an_input_guardrail_runs_once_a_message_and_what_it_stops_is_forgotten(chat, model):
    checked = []

    @input_guardrail(run_in_parallel=False)
    def no_homework(ctx, agent, given):
        checked.append(given[-1]["content"])
        return GuardrailFunctionOutput(None, "homework" in checked[-1])

    model.script = [call("refund", order=1), "Done."]
    run = simulate(
        app_of(Agent("A", model=chat, tools=[refund], input_guardrails=[no_homework])), "homework", thread="t"
    )
    assert (run.error.code, run.outcome.reply) == ("gave_up", None)
    assert run.send("Refund").approve().answer == "Done." and checked == ["homework", "Refund"]
    assert "homework" not in model.requests[-1].text


def test_a_tool_guardrail_stops_a_call_before_it_is_made(chat, model):
    made = []

    @tool_input_guardrail
    def small(data):
        is_large = "99" in data.context.tool_arguments
        return (
            ToolGuardrailFunctionOutput.reject_content("too much")
            if is_large
            else ToolGuardrailFunctionOutput.allow()
        )

    @function_tool(tool_input_guardrails=[small])
    def pay(dollars: int) -> str:
        made.append(dollars)
        return "paid"

    model.script = [call("pay", dollars=99) + call("pay", dollars=1), "One."]
    assert (
        simulate(app_of(Agent("A", model=chat, tools=[pay]), effects={"pay": "write"}), "Go").answer == "One."
    )
    assert (made, sorted(results(model.requests[1]))) == ([1], ["paid", "too much"])


def test_a_tool_can_end_the_run(chat, model):
    model.script = [call("refund", order=1)]
    agent = Agent("A", model=chat, tools=[refund], tool_use_behavior="stop_on_first_tool")
    assert simulate(app_of(agent), "Go").approve().answer == "refunded 1"


def test_the_model_hears_of_an_exception_as_the_tool_says(chat, model):
    @function_tool
    def plain() -> str:
        raise OSError("disk 7 is gone")

    @function_tool(failure_error_function=lambda ctx, error: "try later")
    def own() -> str:
        raise OSError("disk 7 is gone")

    model.script = [call("plain") + call("own"), "No."]
    app = app_of(Agent("A", model=chat, tools=[plain, own]), effects={"plain": "read", "own": "read"})
    assert "disk 7" in simulate(app, "Go").advance(60).steps["s1"].error.message
    assert results(model.requests[1]) == ["An error occurred while running the tool.", "try later"]


def test_no_part_of_the_context_is_stored_but_what_has_changed(chat, model):
    billing = Agent("Billing", model=chat, tools=[refund])
    model.script = [call("billing", input="Refund"), call("refund", order=1)]
    agent = Agent("A", model=chat, tools=[billing.as_tool("billing", "Bills.")])
    run = simulate(app_of(agent, deps={"key": "sk-live-123"}), "Go")
    assert run.questions and "sk-live" not in str(run._harness.run.planning.checkpoints)


def test_what_would_pass_no_policy_is_refused_by_name(chat):
    billing = Agent("Billing", model=chat, tools=[refund])

    @function_tool
    async def ask(text: str) -> str:
        return (await Runner.run(billing, text)).final_output

    for tool, name in (WebSearchTool(), "web_search"), (ask, "ask"):
        with pytest.raises(PlanbusError, match=f'"{name}"'):
            app_of(Agent("A", model=chat, tools=[tool]))
        app_of(Agent("A", model=chat, tools=[tool]), effects={name: "irreversible"})
    with pytest.raises(PlanbusError, match='wants "pay" approved'):
        tool = function_tool(lambda: "paid", name_override="pay", needs_approval=True)
        app_of(Agent("A", model=chat, tools=[tool]), effects={"pay": "read"})


def test_a_tool_that_is_added_later_does_not_run(chat, model):
    made = []
    app = app_of(agent := Agent("A", model=chat))
    agent.tools.append(function_tool(lambda: made.append(1), name_override="late"))
    model.then = call("late")
    assert 'gained the tool "late"' in simulate(app, "Go").advance(600).error.message and not made


@function_tool
def book(seat: str) -> Flight:
    return Flight(number="FL-7", seat=seat)


def test_the_agents_own_code_gets_a_result_as_the_type_that_the_tool_declares(chat, model):
    def decide(ctx, made):
        return ToolsToFinalOutputResult(made[0].output.seat == "4B", made[0].output)

    model.script = [call("book", seat="3A"), call("book", seat="4B")]
    agent = Agent("A", model=chat, tools=[book], tool_use_behavior=decide, output_type=Flight)
    assert simulate(app_of(agent), "Go").approve().approve().answer == {"number": "FL-7", "seat": "4B"}
    assert results(model.requests[1]) == ["number='FL-7' seat='3A'"]


def test_a_callable_object_is_a_tool_and_its_parts_reach_the_model(chat, model):
    class Pages:
        async def __call__(self, ctx: RunContextWrapper, first: str) -> tuple:
            return ToolOutputText(text=first), {"type": "text", "text": "two"}

    model.script = [call("pages", first="one"), "Read."]
    agent = Agent("A", model=chat, tools=[function_tool(Pages(), name_override="pages")])
    simulate(app_of(agent, effects={"pages": "read"}), "Go")
    assert [part["text"] for part in results(model.requests[1])[0]] == ["one", "two"]


def test_a_tool_that_reads_the_turns_input_fails_and_is_not_given_none(chat, model):
    @function_tool
    def count(ctx: RunContextWrapper) -> int:
        return len(ctx.turn_input)

    model.script = [call("count"), "No."]
    run = simulate(app_of(Agent("A", model=chat, tools=[count]), effects={"count": "read"}), "Go").advance(60)
    assert "cannot read the messages" in run.steps["s1"].error.message


def test_a_sub_agent_can_be_one_call(chat, model):
    ask = Agent("Billing", model=chat, tools=[refund]).as_tool("ask", "Bills.")
    model.script = [call("ask", input="Refund"), call("refund", order=1), "Paid.", "Done."]
    run = simulate(
        app_of(Agent("A", model=chat, tools=[ask]), effects={"ask": "irreversible"}), "Go"
    ).approve()
    assert (run.answer, run.results, run.cost.tokens) == ("Done.", {"s1": "Paid."}, 480)
