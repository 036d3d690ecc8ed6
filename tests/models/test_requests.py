"""The requests of a whole run, as each provider's own SDK sends them to a server on loopback."""

import json
import re
from datetime import date

import pytest
from pydantic import BaseModel

from planbus import App, ModelPlanner, State
from planbus.models.chat import Prompt
from planbus.models.truncation import was_truncated
from planbus.testing import simulate
from planbus_schemas.intents import Message
from support.model_server import ModelServer, Says, Status
from support.provider_rules import assert_valid
from support.scripted import call, give_up

pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated")

RESPONSES, CLAUDE, GEMINI = (
    "openai-responses:gpt-6.1-sol",
    "anthropic:claude-sonnet-5-5",
    "google:gemini-3.8-flash",
)
SCRIPT = call("count", tree={"name": "a"}) + call("count", tree={"name": "b"}), call("today"), "Two."


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []
    extra: dict[str, object] | None = None


def forest(name):
    app = App()

    @app.tool(effect="read")
    def count(tree: Tree, since: date | None = None, pair: tuple[int, str] | None = None) -> int:
        """Count a tree's nodes."""
        return 1 + len(tree.children)

    @app.tool(effect="read")
    def today() -> str:
        return "sunny"

    app.planner(ModelPlanner(name))
    return app


def requests_of(name):
    with ModelServer(*SCRIPT) as server:
        run = simulate(forest(f"{name},url={server.url},max_tokens=4000"), "Count them")
    assert (run.answer, len(run.calls)) == ("Two.", 3), run.error
    return [request.body for request in server.requests]


def parts_of(body):
    """The functions as names and schemas, the system prompt, and the conversation, without cache points."""
    body = json.loads(re.sub(r', "(cache_control|prompt_cache_breakpoint)": \{[^}]*\}', "", json.dumps(body)))
    tools = body["tools"][0].get("functionDeclarations") or [it.get("function", it) for it in body["tools"]]
    keys = ("parameters", "input_schema", "parameters_json_schema", "parametersJsonSchema")
    functions = [(tool["name"], next(tool[key] for key in keys if key in tool)) for tool in tools]
    system = [body.get(key) for key in ("instructions", "system", "systemInstruction")]
    return functions, system, next(body[key] for key in ("messages", "input", "contents") if key in body)


@pytest.mark.parametrize("name", ["openai:own", RESPONSES, CLAUDE, GEMINI])
def test_each_provider_gets_valid_functions_the_date_and_a_prefix_that_stays(name):
    bodies = requests_of(name)
    first, second, third = map(parts_of, bodies)
    for function in first[0]:
        assert_valid(*function)
    assert first[:2] == second[:2] == third[:2]
    assert (second[2][: len(first[2])], third[2][: len(second[2])]) == (first[2], second[2])
    assert re.search(r"Today is \w+day 2\d{3}-\d\d-\d\d", json.dumps(bodies[0]))
    assert '"strict": true' not in json.dumps(bodies)
    # Each call is answered under its own id.
    ids = re.findall(r"call\d{5}", json.dumps(third[2]))
    assert ids == [f"call0000{n}" for n in (1, 2, 1, 2, 3, 3)]


def test_claude_is_asked_to_cache_and_your_own_server_gets_no_key_that_it_may_refuse():
    body = requests_of(CLAUDE)[1]
    assert "cache_control" in body or "cache_control" in json.dumps(body["messages"][-1])
    assert "cache" not in json.dumps(requests_of("openai:own"))


def test_gemini_gets_the_signature_that_it_requires_on_calls_that_it_is_shown_again():
    turns = [turn for turn in requests_of(GEMINI)[2]["contents"] if turn["role"] == "model"]
    assert [bool(turn["parts"][0].get("thoughtSignature")) for turn in turns] == [True, True]


@pytest.mark.parametrize(
    ("name", "effort_in"),
    [
        ("openai:own", lambda body: body["reasoning_effort"]),
        (RESPONSES, lambda body: body["reasoning"]["effort"]),
        (CLAUDE, lambda body: body["output_config"]["effort"]),
        (GEMINI, lambda body: json.dumps(body["generationConfig"]["thinkingConfig"]).lower()),
    ],
)
def test_the_effort_of_thinking_is_sent(name, effort_in):
    assert "low" in effort_in(requests_of(f"{name},thinking=low")[0])


@pytest.mark.parametrize(
    "refusal",
    [
        Status(400, "registry.ollama.ai/library/gemma3 does not support tools"),
        Status(400, '"auto" tool choice requires --enable-auto-tool-choice'),
        Status(500, "tools param requires --jinja flag"),
    ],
)
def test_a_server_with_no_function_calling_is_asked_in_text_from_then_on(refusal):
    written = 'Counting.\n<tool_call>\n{"name": "count", "arguments": {"tree": {"name": "a"}}}\n</tool_call>'
    with ModelServer(refusal, written, "One.") as server:
        assert simulate(forest(server.name), "Count").answer == "One."
    assert ["tools" in request.body for request in server.requests] == [True, False, False]
    assert "Count a tree's nodes." in server.requests[1].body["messages"][0]["content"]
    assert server.requests[2].body["messages"][-1] == {
        "role": "user",
        "content": '<tool_response>{"result":1}</tool_response>',
    }


async def test_a_prompt_that_the_server_cut_is_noticed_and_its_reply_is_not_used():
    def small_context(request):
        is_cut = len(request.text) > 8_000
        return Says(give_up("from half" if is_cut else "from all"), tokens=(2_048 if is_cut else 2_000, 5))

    state = State(goal="Sum up", results={"big": "one two " * 5_000})
    with ModelServer(then=small_context) as server:
        assert (await ModelPlanner(server.name)(state)).reason == "from all"
        run = simulate(forest(server.name), "one two " * 2_000)
    assert (run.error.code, "its server cut the prompt" in run.error.message) == ("planner_error", True)
    assert run.cost.tokens == 2_053


@pytest.mark.parametrize("provider", ["openai", "openai-responses", "anthropic"])
@pytest.mark.parametrize(("longer", "status"), [(4_096, "planner_error"), (4_130, "gave_up")])
def test_a_count_that_fills_a_context_is_checked_with_a_longer_prompt(provider, longer, status):
    script = Says(give_up("no"), tokens=(4_096, 5)), Says("OK", tokens=(longer, 1))
    with ModelServer(*script) as server:
        run = simulate(forest(f"{provider}:own,url={server.url}"), "请把这些订单全部退款" * 1_500)
    assert (run.error.code, len(server.requests), run.cost.tokens) == (status, 2, 4_102 + longer)


def test_one_reply_that_the_server_cannot_parse_does_not_turn_off_function_calling():
    written = '<tool_call>{"name": "today", "arguments": {}}</tool_call>'
    with ModelServer(Status(500, "Failed to parse tool call arguments as JSON"), written, "Now.") as server:
        assert simulate(forest(server.name), "When?").answer == "Now."
    assert ["tools" in request.body for request in server.requests] == [True, False, True]


@pytest.mark.parametrize(
    ("tokens", "cut"), [(3_000, True), (4_096, True), (4_500, False), (8_192, False), (0, False)]
)
def test_a_cut_is_told_from_the_count_of_tokens(tokens, cut):
    assert was_truncated(Prompt("", [Message("user", "word " * 4_500)]), tokens) is cut
