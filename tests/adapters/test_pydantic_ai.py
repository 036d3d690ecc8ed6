import asyncio
import threading
from dataclasses import dataclass, replace
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field
from pydantic_ai import (
    Agent,
    BinaryContent,
    FunctionToolset,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextPart,
    Tool,
    ToolCallPart,
    ToolReturn,
    WebSearchTool,
)
from pydantic_ai.capabilities import Hooks, NativeTool, ProcessHistory
from pydantic_ai.models.function import FunctionModel

from planbus import PlanbusError
from planbus.testing import simulate
from support.agents import app_of, model_for, results, roles, run_alone
from support.model_server import Says
from support.scripted import call


@pytest.fixture
def chat(model):
    return model_for("pydantic-ai", model.url)


def refund(order: int) -> str:
    return f"refunded {order}"


@pytest.mark.parametrize("how", ["tool", "toolset"])
def test_its_own_approval_is_the_policys_and_cannot_be_named_away(chat, model, how):
    toolset = FunctionToolset([Tool(refund, requires_approval=how == "tool")])
    agent = Agent(
        chat, toolsets=[(toolset if how == "tool" else toolset.approval_required()).prefixed("pay")]
    )
    with pytest.raises(PlanbusError, match='wants "refund" approved'):
        app_of(agent, effects={"refund": "write"})
    model.script = [call("pay_refund", order=1), "Done."]
    assert simulate(app_of(agent), "Go").approve().answer == "Done."
    assert results(model.requests[1]) == ["refunded 1"]


def test_a_retry_an_output_validator_and_dynamic_instructions_work_as_they_do_alone(chat, model):
    @dataclass
    class Deps:
        seen: int = 0

    agent = Agent(chat, deps_type=Deps)
    agent.instructions(lambda ctx: f"Seen: {ctx.deps.seen}")

    @agent.tool
    def look(ctx: RunContext[Deps], order: int) -> str:
        if order < 0:
            raise ModelRetry("use a positive number")
        ctx.deps.seen = order
        return "ok"

    @agent.output_validator
    def polite(text: str) -> str:
        if "please" not in text:
            raise ModelRetry("say please")
        return text.upper()

    with pytest.raises(PlanbusError, match="The agent takes Deps"):
        app_of(agent)
    model.script = [call("look", order=-1), call("look", order=7), "go", "please go"]
    assert simulate(app_of(agent, effects={"look": "read"}, deps=Deps), "Go").answer == "PLEASE GO"
    assert "use a positive number" in results(model.requests[1])[0] and "Seen: 7" in model.requests[2].text


def test_arguments_are_validated_once_and_a_hooks_edit_is_what_is_approved(chat, model):
    class Payment(BaseModel):
        cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]

    def pay(payment: Payment) -> int:
        return payment.cents

    async def cap(ctx, *, call, tool_def, args):
        return {"order": min(args["order"], 5)} if call.tool_name == "refund" else args

    agent = Agent(chat, tools=[pay, refund], capabilities=[Hooks(before_tool_execute=cap)])
    model.script = [call("pay", cents=3) + call("refund", order=99), "Done."]
    run = simulate(app_of(agent, effects={"pay": "write"}), "Go")
    assert (run.results, run.questions[0].args) == ({"s1": 300}, {"order": 5})


def test_files_and_extra_content_reach_the_model(chat, model):
    def photo() -> BinaryContent:
        return BinaryContent(b"\x89PNG", media_type="image/png")

    def note() -> ToolReturn:
        return ToolReturn("short", content="the long form")

    model.script = [call("photo") + call("note"), "Seen."]
    app = app_of(Agent(chat, tools=[photo, note]), effects={"photo": "read", "note": "read"})
    assert simulate(app, "Go").answer == "Seen."
    assert "data:image/png;base64,iVBORw==" in (told := model.requests[1].text) and "the long form" in told


@pytest.mark.parametrize("read", [lambda ctx: ctx.messages, lambda ctx: f"{ctx.prompt}"])
def test_a_tool_that_reads_the_messages_fails_and_is_not_given_none(chat, model, read):
    def count(ctx: RunContext) -> int:
        return len(read(ctx))

    model.script = [call("count"), "No."]
    run = simulate(app_of(Agent(chat, tools=[count]), effects={"count": "read"}), "Go").advance(60)
    assert "cannot read the messages" in run.steps["s1"].error.message


def test_sequential_tools_run_in_order(chat, model):
    model.script = [call("refund", order=1) + call("refund", order=2), "Done."]
    run = simulate(app_of(Agent(chat, tools=[Tool(refund, sequential=True)])), "Go")
    assert [each.args for each in run.questions] == [{"order": 1}]
    assert run.approve().approve().answer == "Done."


def test_a_history_processor_trims_a_thread_for_good(chat, model):
    model.then = "OK."
    agent = Agent(chat, capabilities=[ProcessHistory(lambda messages: messages[-3:])])
    simulate(app_of(agent), "one", thread="t").send("two").send("three").send("four")
    assert [each["content"] for each in model.requests[-1].body["messages"]] == ["three", "OK.", "four"]


def test_two_sub_agents_at_once_and_one_after_them_ask_their_models_once_each(chat, model):
    def reply(request):
        messages = request.body["messages"]
        if messages[0]["content"] == "Go":
            return f"Desk: {results(request)}" if results(request) else call("ask_all")
        if results(request):
            return results(request)[0]
        order = int(messages[0]["content"])
        return Says(call("refund", order=order), delay=stopped if order == 2 else 0)

    billing, stopped = Agent(chat, tools=[refund]), threading.Event()

    async def first():
        try:
            return await billing.run("1")
        finally:
            stopped.set()

    async def ask_all() -> str:
        runs = [*await asyncio.gather(first(), billing.run("2")), await billing.run("3")]
        return ", ".join(each.output for each in runs)

    model.then, desk = reply, Agent(chat, tools=[ask_all])
    with pytest.raises(PlanbusError, match='"ask_all" runs another agent'):
        app_of(desk)
    policy = {"rules": [{"tool": "refund", "review": "allow"}]}
    run = simulate(app_of(desk, effects={"ask_all": "read"}), "Go", policy=policy)
    assert run.answer == "Desk: ['refunded 1, refunded 2, refunded 3']"
    assert (len(run.calls), len(model.requests)) == (3, 8)


def test_a_sub_agent_that_is_one_call_still_has_its_cost_counted(chat, model):
    billing = Agent(chat, tools=[refund])

    async def ask(ctx: RunContext) -> str:
        return (await billing.run("Refund", usage=ctx.usage)).output

    model.script = [call("ask"), call("refund", order=1), "Paid.", "Done."]
    run = simulate(app_of(Agent(chat, tools=[ask]), effects={"ask": "irreversible"}), "Go").approve()
    assert (run.answer, [each.tool for each in run.calls], run.cost.tokens) == ("Done.", ["ask"], 480)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"capabilities": [NativeTool(WebSearchTool())]}, "web_search"),
        ({"output_type": [str, refund]}, "refund"),
        ({"toolsets": [lambda ctx: None]}, "DynamicToolset"),
    ],
)
def test_what_would_run_outside_planbus_is_refused_unless_named(chat, options, name):
    with pytest.raises(PlanbusError, match=f'"{name}" is a'):
        app_of(Agent(chat, **options))
    app_of(Agent(chat, **options), effects={name: "read"})


def test_a_tool_that_is_added_later_does_not_run(chat, model):
    app = app_of(agent := Agent(chat))
    agent.tool_plain(refund)
    model.script = [call("refund", order=1)]
    assert 'gained the tool "refund"' in simulate(app, "Go").error.message


async def test_a_model_that_cannot_stream_and_reuses_its_ids_is_asked_whole(client):
    def reply(messages, info):
        turn = len(messages) // 2
        return ModelResponse(
            [ToolCallPart("refund", {"order": turn}, "same") if turn < 2 else TextPart("Done.")]
        )

    async with app_of(Agent(FunctionModel(reply), tools=[refund]), effects={"refund": "write"}).serve():
        run = await client.submit("Go")
        assert ((await run.result(30)).answer, len((await run.status()).steps)) == ("Done.", 2)


def test_a_thread_keeps_its_system_prompt_first(chat, model):
    model.then = "OK."
    simulate(app_of(Agent(chat, system_prompt="Be brief.")), "one", thread="t").send("two")
    assert roles(model.requests[-1]) == ["system", "user", "assistant", "user"]


def test_a_sub_agent_goes_on_though_its_prompt_differs_each_time(chat, model):
    billing, days = Agent(chat, tools=[refund]), iter(range(100))

    async def ask() -> str:
        return (await billing.run(f"It is day {next(days)}")).output

    model.script = [call("ask"), call("refund", order=1), "Paid.", "Done."]
    run = simulate(app_of(Agent(chat, tools=[ask]), effects={"ask": "read"}), "Go").approve()
    assert (run.answer, len(run.calls), len(model.requests)) == ("Done.", 1, 4)


class Verdict(BaseModel):
    paid: bool


@pytest.mark.parametrize("output_first", [False, True])
async def test_a_call_beside_the_output_is_made_before_the_answer(chat, model, client, output_first):
    both = call("refund", order=1), call("final_result", paid=False)
    model.script = [both[output_first] + both[not output_first], call("final_result", paid=True)]
    async with app_of(Agent(chat, tools=[refund], output_type=Verdict), effects={"refund": "write"}).serve():
        assert (await (await client.submit("Go")).result(30)).answer == {"paid": True}
    assert results(model.requests[1]) == ["refunded 1"]


def test_an_early_end_skips_the_calls_beside_the_output(chat, model):
    model.script = [call("refund", order=1) + call("final_result", paid=False)]
    run = simulate(app_of(Agent(chat, tools=[refund], output_type=Verdict, end_strategy="early")), "Go")
    assert (run.answer, run.calls) == ({"paid": False}, [])


def test_a_tools_context_and_validators_have_what_the_run_has(chat, model):
    def look(
        ctx: RunContext, cents: Annotated[int, AfterValidator(lambda n, info: n * info.context)]
    ) -> list:
        return [cents, ctx.last_attempt, ctx.metadata, ctx.conversation_id]

    agent = Agent(chat, tools=[look], metadata={"tier": "gold"}, validation_context=100)
    model.script = [call("look", cents=3), "Done."]
    run = simulate(app_of(agent, effects={"look": "read"}), "Go", thread="t")
    assert run.results == {"s1": [300, False, {"tier": "gold"}, "t"]}


class Person(BaseModel):
    first_name: str = Field(alias="firstName")


@pytest.mark.parametrize("value", [Person(firstName="Ada"), ToolReturn([Person(firstName="Ada")]), b"\xff"])
def test_a_result_reads_as_it_does_alone(chat, model, value):
    agent = Agent(chat, tools=[Tool(lambda: value, name="get")])
    model.script = [call("get"), "Done."] * 2
    run_alone("pydantic-ai", agent, "Go")
    simulate(app_of(agent, effects={"get": "read"}), "Go")
    assert results(model.requests[3]) == results(model.requests[1])


def test_an_executor_needs_no_key_for_the_model(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    app = app_of(Agent("openai:gpt-4o", tools=[refund], defer_model_check=True), effects={"refund": "write"})
    plan = {"steps": [{"id": "a", "tool": "refund", "args": {"order": 1}}]}
    assert simulate(app, plan=plan).results == {"a": "refunded 1"}


@pytest.mark.parametrize("how", ["group", "gather"])
def test_a_tool_that_collects_exceptions_does_not_lose_its_sub_agents_calls(chat, model, how):
    billing = Agent(chat, tools=[refund])

    async def ask() -> str:
        if how == "gather":
            (run,) = await asyncio.gather(billing.run("Refund"), return_exceptions=True)
            return (await billing.run(f"Check: {getattr(run, 'output', 'failed')}")).output
        async with asyncio.TaskGroup() as group:
            task = group.create_task(billing.run("Refund"))
        return (await billing.run(f"Check: {task.result().output}")).output

    model.script = [call("ask"), call("refund", order=1), "Paid.", "Checked.", "Done."]
    run = simulate(app_of(Agent(chat, tools=[ask]), effects={"ask": "read"}), "Go").approve()
    assert (run.answer, results(model.requests[-1])) == ("Done.", ["Checked."])
    assert "Check: Paid." in model.requests[3].text


async def test_text_that_a_hook_may_redact_is_not_streamed(chat, model, client):
    async def redact(ctx, *, request_context, response):
        text = response.text
        return replace(response, parts=[TextPart(text.replace("4111", "****"))]) if text else response

    model.script = [call("refund", order=1), "Sent to card 4111 of yours."]
    agent = Agent(chat, tools=[refund], capabilities=[Hooks(after_model_request=redact)])
    async with app_of(agent, effects={"refund": "write"}).serve():
        texts = [each.text async for each in (await client.submit("Go")).stream() if each.kind == "text"]
    assert "".join(texts) == "Sent to card **** of yours." and not model.requests[-1].body.get("stream")
