"""In a program that has its own providers."""

import json

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import SecretStr

import planbus
from planbus import Answer, App, Context, Plan, Step
from planbus.router.poison_runs import _end_without_replay
from planbus.telemetry import exporters, names, providers, reporter
from planbus.telemetry.ids import Parent
from planbus.telemetry.spans import chat_span, count_tokens
from planbus.telemetry.tracer import Tracer
from planbus_bus.trace import CURRENT_TRACE
from planbus_schemas.codes import Code, Layer
from planbus_schemas.outcomes import RunError
from support import fake_mcp
from support.collector import lineages
from support.services import eventually, plan, step

SECRET = "hunter2-hunter2"
CALLER = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7"


@pytest.fixture
def app(host):
    app = App()

    @app.tool(effect="read")
    async def echo(text: str) -> str:
        with host.tracer.start_as_current_span("own"):
            return text

    @app.tool(effect="read")
    def log_in(user: str, password: SecretStr) -> str:
        raise planbus.ToolError(f"{user} has another password than {password.get_secret_value()}")

    return app


def paths(host):
    return dict(lineages(host.spans()))


async def test_a_run_and_the_agents_that_it_asks_join_the_callers_trace(host, app, client):
    async def double(n: int, ctx: Context) -> int:
        await ctx.world.put("doubled", n)
        await client.broadcast("news")
        return 2 * n

    @app.tool(effect="read")
    async def ask() -> int:
        return (await client.request("double", {"n": 4})).value

    with host.tracer.start_as_current_span("start-up"):
        serving = client.serve("double", double)
        await serving.__aenter__()
    async with app.serve():
        with host.tracer.start_as_current_span("caller"):
            run = await client.submit(plan=plan(step("a", "ask"), answer="${a}"))
        assert (await run.result(30)).answer == 8
    await serving.__aexit__(None, None, None)
    agent = "caller > submit default > invoke_agent default > step a > call ask > execute_tool ask"
    agent += " > request double > invoke_agent double"
    assert {f"{agent} > write world", f"{agent} > broadcast news"} <= paths(host).keys()
    assert {span.trace_id for span in host.spans() if span.name != "start-up"} == {run.trace_id}
    assert len({span.id for span in host.spans()}) == len(host.spans())


async def test_the_callers_decision_on_sampling_stands_over_the_providers(host, app, client):
    async def names_after(flags):
        CURRENT_TRACE.set((CALLER[3:35], f"{CALLER}-{flags}"))
        async with app.serve():
            await (await client.submit(plan=plan(step("a", "echo", text="x")))).result(30)
        return {span.name for span in host.spans()} - {"own"}

    assert await names_after("00") == set()
    assert [point.count for point in host.points("planbus.run.duration")] == [1]
    providers.tracer._tracer.sampler = sampling.ALWAYS_OFF
    assert {"submit default", "invoke_agent default", "execute_tool echo"} <= await names_after("01")


async def test_a_submitter_with_no_telemetry_leaves_the_run_as_the_root(host, app, client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(providers, "start", lambda role: None)
        await client.submit(plan=plan(step("a", "echo", text="x")), run_id="r")
    async with app.serve():
        await client.run("r").result(30)
    assert "invoke_agent default > step a > call echo > execute_tool echo > own" in paths(host)


@pytest.mark.parametrize("asked", [False, True])
async def test_content_is_exported_only_when_asked_for_and_never_a_secret(
    host, app, client, monkeypatch, asked
):
    monkeypatch.setenv(names.CONTENT_VARIABLE, str(asked))
    steps = step("a", "echo", text="${input.key}!"), step("b", "log_in", user="annika", password="${a}")
    async with app.serve():
        await (await client.submit(plan=plan(*steps), input={"key": SECRET})).result(30)
    assert (SECRET in repr(host.spans()), "annika" in repr(host.spans())) == (False, asked)
    calls = {span.name: span for span in host.spans()}
    if asked:
        assert json.loads(calls["call log_in"].attributes[names.ARGUMENTS]) == {
            "user": "annika",
            "password": "***",
        }
        assert calls["call echo"].attributes[names.RESULT] == '"***"'
        assert calls["call log_in"].error == "tool_error: annika has another password than ***"
    assert calls["invoke_agent default"].attributes[names.LAYER] == "executor"


async def test_metrics_count_replans_and_backlog_under_no_name_that_a_submitter_made_up(host, app, client):
    @app.planner
    def decide(state):
        step_id = f"s{len(state.results)}"
        return Answer(1) if len(state.results) == 2 else Plan([Step(step_id, "echo", {"text": step_id})])

    await client._bus.js.store(client._bus.subjects.of("call", "default:idle"), b"{}")
    async with app.serve():
        await (await client.submit("go")).result(30)
        await (await client.submit(plan={"steps": 1}, app="made-up")).result(30)
        backlog = await eventually(lambda: host.points("planbus.backlog"))
    waiting = {point.attributes[names.POOL]: point.value for point in backlog}
    assert waiting["default:idle"] == 1 and "@router" in waiting
    assert [point.value for point in host.points("planbus.replans")] == [1]
    runs = {tuple(point.attributes.values()) for point in host.points("planbus.run.duration")}
    assert runs == {("default", "ok"), ("other", "invalid_plan")}


async def test_a_model_planners_requests_are_spans_with_tokens_and_it_is_shown_no_secret(host, app, client):
    pytest.importorskip("pydantic_ai")
    from support import scripted
    from support.model_server import ModelServer, Status

    args = {"user": "ann", "password": scripted.ref("input", "password")}
    replies = scripted.plan(scripted.step("a", "log_in", args)), scripted.give_up()
    with ModelServer(Status(429, retry_after=0), *replies, then=scripted.give_up()) as server:
        app.planner(planbus.ModelPlanner(server.name))
        async with app.serve():
            await (await client.submit("log in", input={"password": SECRET})).result(60)
    told = [request.text for request in server.requests]
    assert "${input.password}" in told[1] and "another password than ***" in told[2]
    assert SECRET not in "".join(told)
    refused, first, *_ = [
        span for path, span in lineages(host.spans()) if "consult planner > plan default > chat " in path
    ]
    assert refused.error and not first.error
    assert (first.attributes[names.INPUT_TOKENS], first.attributes[names.OUTPUT_TOKENS]) == (100, 20)
    usage = {it.attributes[names.TOKEN_TYPE]: it.max for it in host.points("gen_ai.client.token.usage")}
    assert usage == {"input": 100, "output": 20}


@pytest.mark.parametrize(
    ("provider", "known_as"),
    [("google", "gcp.gemini"), ("openai-responses", "openai"), ("anthropic", "anthropic")],
)
def test_a_models_provider_has_the_conventions_name(host, provider, known_as):
    providers.start("planner")
    with chat_span(provider, "any") as span:
        count_tokens(span, provider, "any", 3, 1)
    assert {it.attributes[names.PROVIDER] for it in host.points("gen_ai.client.token.usage")} == {known_as}


async def test_an_mcp_server_gets_the_context_and_an_operator_can_mark_its_arguments(host, client, tmp_path):
    pytest.importorskip("mcp")
    tool = fake_mcp.tool("echo", fake_mcp.READ, inputSchema=fake_mcp.takes(key={"maxLength": 20}))
    fake = fake_mcp.FakeServer(tmp_path, tool, overrides={"echo": {"secret": ["key"]}})
    async with fake.app.serve():
        run = await client.submit(plan=plan(step("a", "s.echo", key=SECRET)))
        await run.result(30)
        refused = await (await client.submit(plan=plan(step("a", "s.echo", key=SECRET * 2)))).result(30)
    assert '"***" is longer' in refused.error.message
    [meta] = fake.noted("meta")
    [path] = (
        path for path, span in paths(host).items() if meta["traceparent"][3:52] == f"{run.trace_id}-{span.id}"
    )
    assert path.endswith("call s.echo > execute_tool s.echo")


async def test_the_mcp_sdk_exports_no_text_of_a_server_and_starts_no_trace(
    host, client, tmp_path, monkeypatch
):
    sdk = pytest.importorskip("mcp.shared._otel")
    # What the SDK's stand-in becomes once there is a global provider.
    monkeypatch.setattr(sdk, "_tracer", host.tracer)
    fake = fake_mcp.FakeServer(tmp_path, fake_mcp.tool("refuse", fake_mcp.READ))
    async with fake.app.serve():
        run = await client.submit(plan=plan(step("a", "s.refuse", user="annika")))
        assert "annika" in (await run.result(30)).error.message
    assert "annika" not in repr(host.spans())
    assert {span.trace_id for span in host.spans()} == {run.trace_id}
    with sdk.send_span("ping", {}):
        pass
    assert host.spans()[-1].name == "MCP send ping", "the program's own use of the SDK is still traced"


async def test_a_planner_that_is_asked_again_counts_as_a_retry(host, app, client):
    replies = [Answer(1)]

    @app.planner
    def decide(state):
        if len(replies) == 1:
            replies.append(None)
            raise ConnectionError
        return replies[0]

    async with app.serve(policy={"retries": {"backoff": 0.01}}):
        assert (await (await client.submit("go")).result(30)).answer == 1
    [point] = host.points("planbus.retries")
    assert (point.value, *point.attributes.values()) == (1, "default:@planner", "planner_error")


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "Use http/protobuf or grpc"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "pip install opentelemetry-exporter-otlp-proto-grpc"),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "127.0.0.1"}, "Start it with http://"),
        ({"OTEL_TRACES_EXPORTER": "jeager"}, "use otlp, console or none"),
        ({}, 'pip install "planbus[otel]"'),
        ({"OTEL_SDK_DISABLED": "true"}, None),
        ({"OTEL_TRACES_EXPORTER": "none"}, None),
    ],
)
def test_what_cannot_be_exported_is_reported_once_with_the_fix(
    fresh, collector, monkeypatch, caplog, variables, advice
):
    installed = exporters.entry_points
    monkeypatch.setattr(exporters, "entry_points", lambda group: installed(group=group, name="console"))
    for name, value in {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": collector.url, **variables}.items():
        monkeypatch.setenv(name, value)
    providers.start("router")
    providers.start("router")
    assert [advice in message for message in caplog.messages] == [True] * bool(advice)
    assert providers.tracer is None and isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


async def test_a_run_that_is_ended_without_a_replay_still_gets_its_span(host, app, client):
    async with app.serve():
        run = await client.submit(
            plan=plan(step("a", "echo", text="x"), {**step("b", "echo", text="${a}"), "delay": 999})
        )
        await eventually(lambda: any(span.name == "step a" for span in host.spans()))
        await _end_without_replay(
            client._bus, run.id, "router", RunError(Code.INTERNAL, Layer.ROUTER, "fatal"), None
        )
    [root] = [span for span in host.spans() if span.name == "invoke_agent default"]
    assert root.trace_id == run.trace_id and "internal" in root.attributes.values()


@pytest.mark.parametrize("limit", [None, "3"])
@pytest.mark.parametrize("parent", [None, "00f067aa0ba902b7"])
def test_a_span_of_the_past_is_exported_alike_with_and_without_the_shortcut(monkeypatch, parent, limit):
    if limit:
        monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", limit)
    provider = TracerProvider(resource=exporters._resource("router"), shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    place, attributes = Parent(CALLER[3:35], parent, True), {"text": "a long one", "n": 1, "absent": None}
    for is_own in True, False:
        Tracer(provider, is_own=is_own).add_ended(
            "call", place, attributes, "CLIENT", "ab" * 8, 1.5, 2.5, None
        )
    short, long = (encode_spans([span]) for span in exporter.get_finished_spans())
    assert short == long


@pytest.mark.parametrize(("size", "reads"), [(1, False), (20_000, True)])
async def test_the_log_is_read_again_only_for_a_record_that_was_not_held(
    host, app, client, monkeypatch, size, reads
):
    read, read_new = [], reporter._TimelineReader.read_new
    monkeypatch.setattr(reporter._TimelineReader, "read_new", lambda *args: read.append(1) or read_new(*args))
    steps = step("a", "echo", text="${input.text}"), step("b", "echo", text="b", after=["a"])
    async with app.serve():
        await (await client.submit(plan=plan(*steps), input={"text": "x" * size})).result(30)
    made = [span.name for span in host.spans() if span.name.startswith(("step", "invoke_agent"))]
    assert (made, bool(read)) == (["step a", "step b", "invoke_agent default"], reads)
