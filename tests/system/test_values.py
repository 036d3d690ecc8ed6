"""Large and odd values, ids and messages, on a real server."""

import asyncio

import msgspec
import pytest

import planbus
from planbus import Answer, App, Plan, Step
from planbus_schemas.messages import Cancel, Returned, wrap
from support.services import events, eventually, plan, step


@pytest.fixture
async def calls(nats):
    app, calls = App(), []

    @app.tool(effect="read")
    def text(size: int) -> str:
        calls.append("text")
        return "0123456789" * (size // 10)

    @app.tool(effect="read")
    async def length(text: str) -> int:
        return len(text)

    @app.tool(effect="read")
    def echo(value):
        calls.append(value)
        return value

    @app.tool(effect="read")
    def odd():
        calls.append("odd")
        return object()

    async with app.serve():
        yield calls


async def stored_bytes(client, area):
    info = await client._bus.js.api(f"STREAM.INFO.{client._bus.subjects.stream(area)}")
    return info["state"]["bytes"]


async def test_five_megabytes_travel_by_reference_and_are_stored_once(calls, client):
    uses = [step(f"n{i}", "length", text="${big}") for i in range(3)]
    run = await client.submit(plan=plan(step("big", "text", size=5_000_000), *uses, answer="${big}"))
    assert (await run.result(30)).answer == "0123456789" * 500_000
    assert [event.value for event in await events(run, "step_succeeded")][1:] == [5_000_000] * 3
    assert await stored_bytes(client, "log") < 20_000
    assert 5_000_000 < await stored_bytes(client, "blob") < 5_100_000


@pytest.mark.parametrize(
    ("tool", "args", "code", "words"),
    [
        ("text", {"size": 70_000_000}, "too_large", "limits.value_bytes"),
        ("odd", {}, "invalid_result", "not JSON"),
    ],
)
async def test_a_result_past_the_limit_or_not_json_fails_once(calls, client, tool, args, code, words):
    error = (await (await client.submit(plan=plan(step("a", tool, **args)))).result(30)).error
    assert (error.code, error.layer) == (code, "executor") and words in error.message
    assert calls == [tool]


@pytest.mark.slow
async def test_a_large_plan_a_large_input_and_many_middling_results_all_arrive_whole(calls, client):
    steps = [step(f"s{i}", "echo", value=f"{i}" + "x" * 20_000) for i in range(100)]
    run = await client.submit(
        plan=plan(
            *steps,
            step("n", "length", text="${input.big}"),
            answer=["${n}", *(f"${{s{i}}}" for i in range(100))],
        ),
        input={"big": "é" * 1_000_000},
    )
    expected = [1_000_000, *(each["args"]["value"] for each in steps)]
    assert (await run.result(30)).answer == expected
    assert (await client.run(run.id).status()).answer == expected


async def test_text_in_an_input_or_a_result_is_never_a_reference(calls, client):
    both = plan(step("a", "echo", value="${input.x}"), step("b", "echo", value="<${a}> $${a}"), answer="${b}")
    assert (await (await client.submit(plan=both, input={"x": "${a}"})).result(30)).answer == "<${a}> ${a}"


async def test_run_ids_with_wildcards_and_dots_are_distinct_runs(calls, client):
    ids = ["*", ">", "a.b", "a%2Eb", "a", "A", "заказ/17", "x" * 128, "語" * 128]
    runs = [
        await client.submit(plan=plan(step("a", "echo", value=id), answer="${a}"), run_id=id) for id in ids
    ]
    assert [(await run.result(30)).answer for run in runs] == ids
    assert {summary.run_id for summary in await client.runs()} == set(ids)


async def test_the_same_id_joins_the_same_submission_and_refuses_another(calls, client):
    same = plan(step("a", "echo", value=1))
    runs = await asyncio.gather(*(client.submit(plan=same, run_id="once") for _ in range(8)))
    outcomes = [await run.result(30) for run in runs]
    late = await client.submit(plan=same, run_id="once")
    assert {run.trace_id for run in (*runs, *outcomes, late, await late.result(30))} == {outcomes[0].trace_id}
    assert calls == [1]
    unnamed = await client.submit(plan=same)
    for taken in ("once", unnamed.id):
        with pytest.raises(planbus.PlanbusError, match="already a run"):
            await client.submit(plan=plan(step("a", "echo", value=2)), run_id=taken)


async def test_runs_are_listed_newest_first_across_pages_and_by_status(calls, client):
    ids = []
    for n in range(70):
        run = await client.submit(
            plan=plan(step("a", "odd" if n == 3 else "echo", **({} if n == 3 else {"value": n})))
        )
        await run.result(30)
        ids.append(run.id)
    assert [summary.run_id for summary in await client.runs(limit=100)] == ids[::-1]
    assert [summary.run_id for summary in await client.runs(limit=2)] == ids[:-3:-1]
    assert [summary.run_id for summary in await client.runs(status="failed")] == [ids[3]]


async def test_an_unknown_run_is_an_error_and_not_a_wait(client):
    for attempt in (client.run("nope").status, client.run("nope").result, client.run("nope").cancel):
        with pytest.raises(planbus.PlanbusError, match='no run "nope"'):
            await attempt()


async def test_a_malformed_message_is_dead_lettered_and_stops_nothing(calls, client):
    bus = client._bus
    misrouted = wrap(Cancel(by="x"), id="1", sender="client", to="router", trace_id="t", run_id="ghost")
    forged = wrap(Returned(call="c"), id="2", sender="default:echo", to="router", trace_id="t", run_id="r")
    junk = [
        (bus.inbox.subject("submit", "client", "r"), b"\xff not json"),
        (bus.inbox.subject("cancel", "client", "ghost"), msgspec.json.encode(misrouted)),
        (bus.inbox.subject("result", "default:text", "r"), msgspec.json.encode(forged)),
        (bus.subjects.of("call", "default:echo"), b"{}"),
    ]
    for subject, data in junk:
        await bus.js.store(subject, data)
    await bus.js.store(bus.subjects.of("registry", "x"), b"[")
    run = await client.submit(plan=plan(step("a", "echo", value=1), answer="${a}"), run_id="r2")
    assert (await run.result(30)).answer == 1

    async def all_aside():
        return (
            len([s async for s in bus.js.read(bus.subjects.stream("aside"), bus.subjects.under("aside"))])
            == 5
        )

    await eventually(all_aside)


async def test_a_planner_in_the_same_program_sees_its_results_and_the_callers_trace_is_joined(client):
    from opentelemetry.sdk.trace import TracerProvider

    app, loop = App("shop"), asyncio.get_running_loop()

    @app.tool(effect="read")
    async def on_my_loop() -> bool:
        return asyncio.get_running_loop() is loop

    @app.planner
    async def decide(state):
        return Answer(state.results) if state.results else Plan([Step("a", "on_my_loop")])

    async with app.serve():
        with TracerProvider().get_tracer("test").start_as_current_span("caller") as span:
            run = await client.submit("look", app="shop")
        outcome = await run.result(30)
    assert outcome.answer == {"a": True}
    assert outcome.trace_id == f"{span.get_span_context().trace_id:032x}"


@pytest.mark.slow
async def test_many_calls_with_large_arguments_at_once_do_not_cost_the_connection(calls, client, caplog):
    sizes = [6_000_000 + 10 * n for n in range(16)]
    steps = [
        step("big", "text", for_each=sizes, size="${item}"),
        step("n", "length", for_each="${big}", text="${item}"),
    ]
    assert (await (await client.submit(plan=plan(*steps, answer="${n}"))).result(90)).answer == sizes
    assert "Lost the connection" not in caplog.text
