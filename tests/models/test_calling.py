import asyncio
import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from planbus.models import calling
from planbus.models.calling import Model
from planbus.models.chat import ModelError, Prompt, PromptTooLong
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Message
from planbus_schemas.outcomes import Cost
from support.model_server import HangUp, ModelServer, Says, Status

# Providers retire models all the time, and that must not matter here.
pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated")

STEP = {
    "type": "object",
    "properties": {"args": {"type": "object", "properties": {}}, "why": {"type": "string"}},
}
SCHEMA = {"anyOf": [STEP, {"type": "object", "properties": {"ask": {"type": "string"}}}]}
TURNS = [Message("user", "one"), Message("assistant", "two"), Message("user", "three")]
PLAIN, FORMED = Prompt("Be brief.", TURNS), Prompt("Be brief.", TURNS, SCHEMA)
KEY = "sk-test-0123456789abcdef"


@pytest.fixture(autouse=True)
def server(monkeypatch):
    monkeypatch.setattr(calling, "_FIRST_PAUSE", 0.001)
    with ModelServer() as server:
        for provider in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{provider}_BASE_URL", server.url)
            monkeypatch.delenv(f"{provider}_API_KEY", raising=False)
        yield server


async def failure(name, prompt=PLAIN):
    with pytest.raises(ModelError) as caught:
        await Model(name).ask(prompt)
    return caught.value


@pytest.mark.slow
async def test_a_local_server_gets_the_conversation_the_settings_and_the_schema_unchanged(server):
    server.script = ["{}"]
    reply = await Model(f"{server.name},temperature=0,max_tokens=50").ask(FORMED)
    assert (reply.text, reply.cut, reply.cost, reply.model) == ("{}", False, Cost(0, 120), "openai:scripted")
    [request] = server.requests
    assert [message["role"] for message in request.body["messages"]] == [
        "system",
        "user",
        "assistant",
        "user",
    ]
    assert request.text == "Be brief.\none\ntwo\nthree"
    assert (request.schema, request.body["temperature"], request.body["max_tokens"]) == (SCHEMA, 0, 50)


async def test_openai_at_another_base_url_means_chat_completions(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.script = ["hi"]
    await Model("openai:llama3").ask(PLAIN)
    assert server.requests[0].path == "/v1/chat/completions"
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"


async def test_a_server_without_the_responses_api_gets_a_message_that_says_what_to_write(server):
    server.script = [Status(404)]
    assert "write openai:llama3." in str(await failure("openai-responses:llama3"))


@pytest.mark.parametrize(
    ("name", "schema_in"),
    [
        ("openai-responses:gpt-6.1-sol", lambda body: body["text"]["format"]["schema"]),
        ("anthropic:claude-sonnet-5-5", lambda body: body["tools"][0]["input_schema"]),
        ("anthropic:claude-sonnet-5-5,output=schema", lambda body: body["tools"][0]["input_schema"]),
        ("google:gemini-3.8-flash", lambda body: body["generationConfig"]["responseJsonSchema"]),
    ],
)
async def test_hosted_providers_get_one_object_with_its_keys_still_optional(server, name, schema_in):
    server.script = [Status(503), {"reply": {"ask": "Où?"}}, Says({"reply": {}}, finish="length")]
    model = Model(f"{name},url={server.url},tries=1")
    with pytest.raises(ModelError, match="503"):
        await model.ask(FORMED)
    assert len(server.requests) == 1, "the SDK must not retry by itself"
    reply = await model.ask(FORMED)
    assert (json.loads(reply.text), reply.cut, reply.cost.tokens) == ({"ask": "Où?"}, False, 120)
    sent = schema_in(server.requests[1].body)
    assert (sent["type"], sent["required"]) == ("object", ["reply"])
    assert sent["properties"]["reply"]["anyOf"][0] == STEP
    assert (await model.ask(FORMED)).cut


async def test_a_server_that_refuses_a_schema_is_asked_in_plainer_ways_and_that_is_remembered(server):
    server.script = [Status(500, "failed to parse grammar"), Status(400, "no JSON mode"), "{}", "{}", "{}"]
    model = Model(server.name)
    await model.ask(FORMED)
    await model.ask(FORMED)
    await model.ask(Prompt("", TURNS, {"type": "object"}))
    forms = [request.body.get("response_format", {}).get("type") for request in server.requests]
    assert forms == ["json_schema", "json_object", None, None, "json_schema"]
    assert ["anyOf" in request.text for request in server.requests] == [False, True, True, True, False]


async def test_the_way_to_ask_for_the_form_can_be_named(server):
    server.script = [{"reply": {"ask": "?"}}]
    assert (await Model(f"{server.name},output=tool").ask(FORMED)).text == '{"ask": "?"}'
    assert server.requests[0].body["tools"][0]["function"]["name"] == "reply"


@pytest.mark.parametrize(
    ("sent", "text", "cut"),
    [
        (Says('{"a": 1}', finish="length"), '{"a": 1}', True),
        (Says("<think>{no}</think>yes"), "yes", False),
        (Says("yes", extra={"reasoning_content": "no"}), "yes", False),
        (Says("half \ud83d"), "half ?", False),
    ],
)
async def test_a_reply_has_no_thinking_in_it_and_says_whether_it_was_cut(server, sent, text, cut):
    server.script = [sent]
    reply = await Model(server.name).ask(PLAIN)
    assert (reply.text, reply.cut) == (text, cut)


@pytest.mark.parametrize(
    "fault",
    [Status(429), Status(500), Status(529), HangUp(), Status(200, body=b"<html>"), Status(200, body={}), ""],
    ids=repr,
)
async def test_a_passing_fault_is_tried_three_times_and_left_to_the_router(server, fault):
    server.script = [fault, fault, "at last", fault, fault, fault]
    assert (await Model(server.name).ask(PLAIN)).text == "at last"
    assert not (await failure(server.name)).final
    assert len(server.requests) == 6


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        (Status(401), "key_env=MY_API_KEY"),
        (Status(404), "ends in /v1"),
        (Status(400, "User location is not supported"), "location is not supported"),
        (Says("", finish="length", extra={"reasoning_content": "Hmm"}), "thinking=low"),
        (Status(429, body={"error": {"code": "insufficient_quota", "message": "pay"}}), "billing"),
        (Says("", extra={"refusal": "I will not"}), "declined to reply (I will not)"),
    ],
)
async def test_a_lasting_fault_is_final_at_once_and_says_what_to_do(server, fault, advice):
    server.then = fault
    error = await failure(server.name, FORMED)
    assert (error.final, len(server.requests)) == (True, 1)
    assert advice in str(error)


@pytest.mark.parametrize(
    "fault",
    [
        Status(400, "This model's maximum context length is 8192 tokens"),
        Status(400, "request (9000 tokens) exceeds the available context size (8192 tokens)"),
        Status(413),
        Status(429, "Request too large for gpt-6.1-sol on tokens per min (TPM): Limit 30000"),
    ],
)
async def test_a_prompt_that_is_too_long_is_distinguished(server, fault):
    server.then = fault
    assert isinstance(await failure(server.name, FORMED), PromptTooLong)
    assert len(server.requests) == 1


async def test_a_short_retry_after_is_waited_for_and_a_long_one_is_handed_back(server, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    server.script = [Status(429, retry_after=2), Status(429, retry_after=40)]
    error = await failure(server.name)
    assert ([pause for pause in pauses if pause], error.retry_after, error.final) == ([2], 40, False)


async def test_fallbacks_are_asked_in_order_and_failed_tries_are_paid_for(server):
    server.script = ["", Says("", extra={"refusal": "no"}), Status(429, retry_after=60), "here"]
    first = f"{server.named('a')},price=1000/5000,{server.named('b')}"
    reply = await Model(first, f"{server.named('c')},price=0/50000").ask(PLAIN)
    assert [request.body["model"] for request in server.requests] == ["a", "a", "b", "c"]
    assert (reply.text, reply.model, reply.cost) == ("here", "openai:c", Cost(pytest.approx(1.4), 360))


async def test_when_all_fail_each_is_named_with_the_shortest_wait_and_the_cost(server):
    server.script = [
        Says("", finish="content_filter"),
        Status(429, retry_after=90),
        Status(503, retry_after=30),
    ]
    error = await failure(",".join(map(server.named, "abc")))
    assert (error.final, error.retry_after, error.cost) == (False, 30, Cost(0, 120))
    assert all(f'"openai:{name}"' in str(error) for name in "abc")


async def test_a_model_that_hangs_leaves_its_fallback_time(server, monkeypatch):
    never = threading.Event()
    server.then = lambda request: Says("late", delay=never) if request.body["model"] == "slow" else "in time"
    assert (await Model(f"{server.named('slow')},timeout=0.05,{server.name}").ask(PLAIN)).text == "in time"
    monkeypatch.setattr(calling, "MAX_SECONDS", 0.05)
    assert "did not reply within" in str(await failure(server.named("slow")))
    never.set()


async def test_a_server_that_is_down_is_named():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}/v1"
        error = await failure(f"ollama:llama3,url={url}")
    assert f"cannot be reached at {url}" in str(error)
    assert not error.final


async def test_tokens_are_estimated_where_the_server_counts_none(server):
    server.script = [Says("word" * 100, tokens=None)]
    assert 100 < (await Model(server.name).ask(PLAIN)).cost.tokens < 110


async def test_a_hosted_model_with_no_known_price_is_warned_of(server, caplog):
    server.script = ["hi"]
    assert (await Model("openai-responses:unpriced").ask(PLAIN)).cost == Cost(0, 120)
    assert "openai-responses:unpriced,price=" in caplog.text


async def test_a_named_address_gets_only_the_key_that_is_named_with_it(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("OWN_KEY", "own-key")
    server.then = "hi"
    for name in (
        server.name,
        f"anthropic:own,url={server.url},max_tokens=9",
        f"{server.name},key_env=OWN_KEY",
    ):
        await Model(name).ask(PLAIN)
    assert KEY not in str([request.headers for request in server.requests])
    assert server.requests[-1].headers["authorization"] == "Bearer own-key"


async def test_a_refusal_of_the_place_is_not_blamed_on_the_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.script = [Status(403, "Country, region, or territory not supported")]
    assert str(await failure("openai:any")).endswith("Check that the account may use it from here.")


async def test_what_a_provider_says_is_shown_without_keys_or_control_characters(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.script = [Status(401, f"\x1b[2J{KEY} or sk-te********cdef is wrong " + "x" * 5000)]
    message = str(await failure("openai:any"))
    assert "<OPENAI_API_KEY> or <key> is wrong" in message
    assert message.endswith("Check OPENAI_API_KEY.") and message.isprintable() and len(message) < 500


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("anthropic:claude-haiku-4-5", "Run: export ANTHROPIC_API_KEY=YOUR-KEY"),
        ("openai:fine,anthropic:fallback", "Run: export ANTHROPIC_API_KEY=YOUR-KEY"),
        ("openai:any,key_env=UNSET_KEY", "Run: export UNSET_KEY=YOUR-KEY"),
        ("openai:any,key_env=PASTED_KEY", "PASTED_KEY holds a space, a line break"),
        ("vllm:any", "VLLM_BASE_URL does not start with http://"),
        ("opnai:any", 'Did you mean "openai"?'),
        ("llama3:8b", "write openai:MODEL,url="),
        ("ollama:llama3", "Write ollama:llama3,url=http://localhost:11434/v1"),
        ("groq:any,url=URL", 'Run: pip install "pydantic-ai-slim[groq]"'),
    ],
)
def test_a_check_says_what_is_missing_without_a_request(server, monkeypatch, name, advice):
    monkeypatch.setenv("PASTED_KEY", f"{KEY}\n")
    monkeypatch.setenv("VLLM_BASE_URL", server.url.removeprefix("http://"))
    monkeypatch.delenv("OLLAMA_BASE_URL", raising=False)
    monkeypatch.setitem(sys.modules, "groq", None)
    with pytest.raises(BadInput) as caught:
        Model(name.replace("URL", server.url)).check()
    assert advice in str(caught.value)
    assert KEY not in str(caught.value)
    assert server.requests == []


async def test_without_the_extra_a_question_fails_for_good_and_says_how_to_install_it(server, monkeypatch):
    monkeypatch.delattr("planbus.models.providers", raising=False)
    monkeypatch.setitem(sys.modules, "planbus.models.providers", None)
    error = await failure(server.name)
    assert error.final
    assert str(error).endswith('Run: pip install "planbus[models]"')


def test_one_model_serves_several_event_loops_at_once(server):
    together = threading.Barrier(3)
    server.then = lambda request: str(together.wait(60))
    model = Model(server.name)
    with ThreadPoolExecutor(3) as threads:
        replies = threads.map(lambda _: asyncio.run(model.ask(PLAIN)).text, range(3))
        assert sorted(replies) == ["0", "1", "2"]


def test_each_event_loop_keeps_one_client_until_it_ends(server, monkeypatch):
    made, client_for = [], calling._client_for
    monkeypatch.setattr(calling, "_client_for", lambda spec: made.append(client_for(spec)) or made[-1])
    model, server.script = Model(server.name), ["hi"] * 6

    async def ask_three_times():
        await asyncio.gather(model.ask(PLAIN), model.ask(PLAIN))
        assert (await model.ask(PLAIN)).text == "hi"
        assert not made[-1].client.is_closed()

    for loops in 1, 2:
        with ThreadPoolExecutor() as pool:
            pool.submit(asyncio.run, ask_three_times()).result()
        assert [each.client.is_closed() for each in made] == [True] * loops
