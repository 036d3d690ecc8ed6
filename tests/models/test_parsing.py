import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planbus import Answer, Fact, State
from planbus.models.chat import FunctionCall
from planbus.models.guidance import Guidance
from planbus.models.parsing import parse
from planbus.models.prompt import planning_prompt
from planbus.models.text_calls import calls_text
from planbus_schemas.codes import Reason
from planbus_schemas.intents import Propose, Trigger, Unusable
from planbus_schemas.tools import ToolSpec
from support.scripted import Calls, ask, call, plan, ref, said, step

PLAN = plan(
    step("a", "say", {"text": 'a } and a " {'}), step("b", "say", {"text": ref("a")}), answer=ref("b")
)


def steps_of(reply, state=None):
    return parse(said(reply), state or State()).plan["steps"]


def raw(arguments, name="say"):
    return Calls([FunctionCall(name, arguments)])


def test_no_prefix_of_a_plan_is_a_plan():
    text = calls_text(PLAN).removesuffix("</tool_call>")
    assert parse(said(text), State()) == parse(said(PLAN), State())
    assert not any(isinstance(parse(said(text[:end]), State()), Propose) for end in range(len(text)))


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        ("", "empty"),
        ("<think>" + calls_text(PLAN), "empty"),
        ("<tool_call>{}</tool_call>", "write each call as"),
        (calls_text(PLAN) + '<tool_call>{"name": "say"', "cut short"),
        (raw('{"a": [,1]}'), "not valid JSON"),
        (raw("[1]"), "must be a JSON object"),
        (raw('{"a": 1, "a": 2}'), "twice"),
        (raw('{"a": NaN}'), "nan"),
        (raw('{"a": "\\ud800"}'), "surrogate"),
        pytest.param(raw('{"a":' + "[" * 50_000 + "]" * 50_000 + "}"), "nested", id="deep"),
        pytest.param("<tool_call>" + '{"' * 50_000, "cut short", id="unclosed"),
        (call("ask_user"), '"question"'),
        (call("say") + ask("Sure?"), "only call"),
        (call("say") + PLAN, "only call"),
        (plan("say"), "list of objects"),
        (plan({"tool": "say"}), '"id"'),
    ],
)
def test_what_is_no_intent_is_unusable_with_the_reason(reply, problem):
    assert problem in parse(said(reply), State(results={"a": {"n": 1}})).problems[0]


def test_calls_in_text_count_up_to_a_result_that_the_model_made_up():
    first, second = calls_text(call("say", n=1)), calls_text(call("say", n=2))
    steps = steps_of(f"<think>{second}</think>I will say it.\n{first}\n{second}")
    assert [(each["args"], each["why"]) for each in steps] == [({"n": n}, "I will say it.") for n in (1, 2)]
    assert len(steps_of(f"{first}<tool_response>7</tool_response>{second}")) == 1


def test_calls_with_no_tags_count_only_at_the_start_of_a_reply():
    bare = '{"name": "say", "arguments": {"n": 1}}\n{"name": "say", "arguments": {"n": 2}}'
    assert [each["args"] for each in steps_of(bare)] == [{"n": 1}, {"n": 2}]
    assert "written as text" in parse(said(f"I call:\n{bare.replace('say', 't')}"), TYPED).problems[0]
    assert parse(said(f"Write:\n{bare}"), State(results={"a": 1})).value == f"Write:\n{bare}"


def test_every_field_of_an_ordinary_plan_is_taken():
    steps = [{"id": "a", "tool": "say", "args": {"text": "${input.x}"}, "expect": {"type": "string"}}]
    assert steps_of(plan(*steps)) == steps


def test_text_that_happens_to_be_the_id_of_a_step_in_use_stays_text():
    written = plan(
        step("tea", "price", {"of": "tea"}), step("buy", "buy", {"what": "tea", "usd": ref("tea")})
    )
    assert steps_of(written)[1]["args"] == {"what": "tea", "usd": "${tea}"}


def test_an_answer_follows_only_references_that_resolve_and_none_inside_a_result():
    state = State(results={"a": "${b}", "b": "secret"})
    assert parse(said("${a} in ${HOME} ${a.x} $${a} ${"), state).value == "${b} in ${HOME} ${a.x} $${a} ${"


def test_only_the_answer_to_a_dispute_is_read_as_json():
    disputed = State(input={"key": "k"}, facts={"k": Fact(key="k", disputed=True)})
    assert [parse(said(text), disputed) for text in ("12", "open")] == [Answer(12), Answer("open")]
    assert parse(said("12"), State(results={"a": 1})).value == "12"


FIELDS = {
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "name": {"type": "string"},
    "either": {"type": ["string", "integer", "null"]},
    "ids": {"type": "array", "items": {"type": "integer"}},
    "filter": {"type": "object", "properties": {"limit": {"type": "integer"}}},
    "size": {"enum": ["Small", "Large", "XL", "xl"]},
    "needed": {"type": "integer"},
}
TYPED = State(tools={"t": ToolSpec(name="t", args={"properties": FIELDS, "required": ["needed"]})})


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"count": "5", "ratio": " 0.5", "flag": "True"}, {"count": 5, "ratio": 0.5, "flag": True}),
        ({"ids": '["1", 2]', "filter": '{"limit": "3"}'}, {"ids": [1, 2], "filter": {"limit": 3}}),
        (
            {"count": None, "ids": "", "flag": "null", "filter": {"limit": None}},
            {"flag": "null", "filter": {}},
        ),
        ({"name": 17, "size": "small"}, {"name": "17", "size": "Small"}),
    ],
)
def test_arguments_are_read_as_meant(written, meant):
    assert steps_of(call("t", **written), TYPED)[0]["args"] == meant
    assert steps_of(plan(step("s", "t", json.dumps(written))), TYPED)[0]["args"] == meant


@pytest.mark.parametrize(
    "doubtful",
    [
        {"count": "5.5", "ratio": "1,000", "flag": "yes", "ids": "1, 2", "size": "Xl", "other": None},
        {"count": "007", "ratio": "1e999", "flag": 1, "name": 3.10, "needed": None},
        {"either": "5", "name": '{"a": 1}', "count": True, "needed": ""},
        {"either": None, "name": ""},
    ],
)
def test_what_is_valid_or_in_doubt_stays_as_written(doubtful):
    assert json.dumps(steps_of(call("t", **doubtful), TYPED)[0]["args"]) == json.dumps(doubtful)


@pytest.mark.parametrize(
    "arguments", ['{"name": "a,}", "ids": [1,],}', json.dumps('{"name": "a,}", "ids": [1]}')]
)
def test_trailing_commas_and_arguments_that_are_encoded_twice_are_read(arguments):
    assert steps_of(raw(arguments, "t"), TYPED)[0]["args"] == {"name": "a,}", "ids": [1]}


KEYS = """plan answer steps id tool args after fill why for_each optional again app goal t count
question reference start a ${a} ${"""
WORDS = st.sampled_from(KEYS.split())
ANY_JSON = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(-1, 2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=100, derandomize=True)
@given(
    st.dictionaries(WORDS, ANY_JSON, max_size=4), st.sampled_from(["t", "plan", "ask_user", "view_result"])
)
def test_a_reply_of_any_shape_is_read_and_can_be_shown_back(fields, function):
    for reply in (call(function, **fields), plan({"id": "s", "tool": "t"} | fields, answer=fields)):
        state = State(tools=TYPED.tools, results={"a": [1]})
        read = parse(said(reply), state)
        if isinstance(read, Propose | Unusable):
            state.rejected, state.triggers = (
                msgspec.to_builtins(read),
                [Trigger(Reason.REJECTED, "s", "wrong")],
            )
            assert "wrong" in str(planning_prompt(state, Guidance()).turns[-1])


@pytest.mark.parametrize(
    ("result", "path", "meant"),
    [
        ("number", "result", "${a}"),
        ("number", "currency", "${a.currency}"),
        ("object", "result", "${a.result}"),
    ],
)
def test_the_result_of_a_number_is_the_number(result, path, meant):
    state = State(tools={"t": ToolSpec(name="t", result={"type": result})})
    steps = steps_of(plan(step("a", "t"), step("b", "t", {"n": ref("a", path)})), state)
    assert steps[1]["args"] == {"n": meant}
