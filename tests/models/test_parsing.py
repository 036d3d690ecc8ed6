import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planbus import State
from planbus.models.dialect import reply_for_model
from planbus.models.parsing import parse
from planbus_schemas.intents import Propose, Unusable
from planbus_schemas.tools import ToolSpec
from support.scripted import answer, intent, plan, ref, said, step

PLAN = plan(
    step("a", "say", {"text": 'a } and a " {'}), step("b", "say", {"text": ref("a")}), answer=ref("b")
)


def steps_of(reply, state=None):
    return parse(said(reply), state or State()).plan["steps"]


def test_no_prefix_of_a_plan_is_a_plan():
    text = json.dumps(PLAN)
    assert isinstance(parse(said(text), State()), Propose)
    assert all(isinstance(parse(said(text[:end]), State()), Unusable) for end in range(len(text)))


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        ("", "no JSON object"),
        ('{"intent": "plan", "steps": [],}', "not valid JSON"),
        (json.dumps(PLAN) + ' No, rather: {"intent": "plan", "steps": [{"id"', "cut short"),
        (json.dumps(PLAN) + ' No, rather: {"intent": "plan", "steps": [,]}', "not valid JSON"),
        ("<think>" + json.dumps(PLAN), "no JSON object"),
        ('{"intent": "ask", "question": "a", "question": "b"}', "twice"),
        ('{"intent": "answer", "answer": NaN}', "nan"),
        ('{"intent": "ask", "question": "\\ud800"}', "surrogate"),
        pytest.param('{"intent":' + "[" * 50_000 + "]" * 50_000 + "}", "nested", id="deep"),
        pytest.param('{"' * 50_000, "cut short", id="unclosed"),
        (intent("dance"), "must be one of"),
        (intent("ask"), '"question"'),
        (plan("say"), "each step"),
        (answer(ref("a.nothing"), "a"), "no field"),
        (answer("from nothing"), "based_on"),
    ],
)
def test_what_is_no_intent_is_unusable_with_the_reason(reply, problem):
    assert problem in parse(said(reply), State(results={"a": {"n": 1}})).problems[0]


def test_references_are_translated_at_any_depth_and_back():
    args = {"value_of": "plain", "to": [{"who": ref("a", '["first name"]')}], "text": {"fill_in": "greet"}}
    written = plan(step("b", "say", args, for_each=ref("a", "all")) | {"why": "greet"}, answer=ref("b"))
    proposed = parse(said(written), State()).plan
    assert proposed["steps"][0] == {
        "id": "b",
        "why": "greet",
        "tool": "say",
        "args": {"value_of": "plain", "to": [{"who": '${a["first name"]}'}]},
        "for_each": "${a.all}",
        "fill": ["text"],
    }
    assert reply_for_model({"intent": "plan", "plan": proposed}) == written


def test_an_ordinary_plan_is_taken_as_it_is():
    steps = [{"id": "a", "tool": "say", "args": {"text": "${input.x}"}, "expect": {"type": "string"}}]
    assert steps_of({"steps": steps}) == steps


def test_text_that_happens_to_be_the_id_of_a_step_in_use_stays_text():
    written = plan(
        step("tea", "price", {"of": "tea"}), step("buy", "buy", {"what": "tea", "usd": ref("tea")})
    )
    assert steps_of(written)[1]["args"] == {"what": "tea", "usd": "${tea}"}


def test_a_reference_inside_a_result_is_not_followed_in_an_answer():
    state = State(results={"a": "${b}", "b": "secret"})
    assert parse(said(answer(ref("a"))), state).value == "${b}"


KEYS = """reply intent plan answer ask look continue steps id tool args after fill why for_each optional
based_on value_of path fill_in question at start a ${a} ${"""
WORDS = st.sampled_from(KEYS.split())
ANY_JSON = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(-1, 2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.dictionaries(WORDS, ANY_JSON, max_size=4), st.sampled_from(["answer", "ask", "look"]))
def test_a_reply_of_any_shape_is_read_and_can_be_shown_back(fields, kind):
    state = State(results={"a": [1]})
    for reply in (fields, fields | {"intent": kind}, plan({"id": "s"} | fields, answer=fields)):
        read = parse(said(reply), state)
        if isinstance(read, Propose):
            assert reply_for_model({"intent": "plan", "plan": read.plan})["reply"]["steps"]
        elif isinstance(read, Unusable):
            assert read.problems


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
    assert steps_of(plan(step("a", "t"), step("b", "t", {"n": ref("a", path)})), state)[1]["args"] == {
        "n": meant
    }
