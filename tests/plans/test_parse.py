import dataclasses
import datetime
import enum

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planbus.plans.context import ValidationContext
from planbus.plans.fields import STEP_FIELDS
from planbus.plans.parse import parse_plan, plan_data
from planbus.plans.validate import validate
from planbus_schemas.errors import BadInput
from planbus_schemas.plans import Action, Limits, Plan, Step
from planbus_schemas.tools import ToolSpec

TOOL = ToolSpec(
    name="t",
    args={"type": "object", "properties": {"x": {"type": "array", "items": {"type": "integer"}}}},
    result={"type": "object", "properties": {"x": {"type": "array"}}},
)
NEEDY = ToolSpec(name="u", args={"required": ["x"]}, requires=["t"])
CONTEXT = ValidationContext("default", {tool.pool: tool for tool in (TOOL, NEEDY)}, input={"x": [1, "a"]})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"obsreve": True}, 'step "a": there is no field "obsreve". Did you mean "observe"?'),
        ({"depends_on": []}, 'Did you mean "after"?'),
        ({"params": {}}, 'Did you mean "args"?'),
        ({"fill": "x"}, 'Write ["x"]'),
        ({"goal": "x"}, 'or else an "app" and a "goal"'),
        ({"after": "b"}, 'Write ["b"]'),
        ({"optional": "yes"}, "true or false"),
        ({"undo": {"tol": "t"}}, 'no field "undo.tol". Did you mean "tool"?'),
        ({"fallbacks": [{"args": {}}]}, '"fallbacks[0].tool" is missing'),
        ({"estimate": {"usd": "1"}}, '"estimate.usd" must be a number'),
        ({"estimate": {"tokens": -1}}, "estimate.tokens must be 0 or more"),
        ({"id": 1}, "Put it in quotes"),
        ({"id": "item"}, "Choose another"),
        ({"id": "a.b"}, "is not an id"),
        ({"id": ""}, "is not an id"),
        ({"id": "a" * 129}, "at most 128"),
        ({"for_each": "all ${b}"}, "one whole reference"),
        ({"for_each": [], "concurrency": 0}, "at least 1"),
        ({"concurrency": 2}, "for_each"),
        ({"delay": -1}, "10 years"),
        ({"delay": 4e8}, "10 years"),
    ],
)
def test_one_fault_is_one_problem_with_its_fix(fields, expected):
    plan, (problem,) = parse_plan({"steps": [{"id": "a", "tool": "t", **fields}]}, Limits())
    assert expected in str(problem)
    assert len(plan.steps) == 1


@pytest.mark.parametrize(
    ("data", "limits", "expected"),
    [
        ([], Limits(), 'under "steps"'),
        ({"step": []}, Limits(), 'Did you mean "steps"?'),
        ({"steps": [{}] * 3}, Limits(plan_steps=2), "limits.plan_steps"),
        ({"steps": [], "goal": "x" * 99}, Limits(plan_bytes=99), "limits.plan_bytes"),
        ({"steps": [], "answer": [[[]]]}, Limits(nesting=3), "limits.nesting"),
        ({"steps": [], "answer": float("nan")}, Limits(), "answer is nan"),
    ],
)
def test_a_plan_that_cannot_be_read_is_refused_whole(data, limits, expected):
    plan, (problem,) = parse_plan(data, limits)
    assert plan is None
    assert expected in problem.message


def test_invalid_steps_cause_no_further_problems_and_hide_none():
    steps = [
        {"name": "a", "tool": "t"},
        {"id": "b", "tool": "u", "arguments": {"x": 1}},
        {"id": "c", "tool": "t", "foreach": "${a}", "concurrency": 2, "args": {"x": "${item}"}},
        "d",
        {"id": "e", "tool": "u", "args": {"x": "${c[0]} ${b.any}"}},
        {"id": "f", "tool": "nope", "wyh": ""},
    ]
    plan, problems = parse_plan({"steps": steps}, Limits())
    assert [problem.step for problem in problems] == ["a", "b", "c", None, "f"]
    assert [(problem.kind, problem.step) for problem in validate(plan, CONTEXT)] == [("unknown_tool", "f")]


def test_python_values_become_plain_data():
    class Colour(enum.StrEnum):
        RED = "red"

    class Day(pydantic.BaseModel):
        on: datetime.date

    @dataclasses.dataclass
    class Point:
        at: tuple

    args = {"day": Day(on="2026-01-02"), "point": Point((1, Colour.RED))}
    data = plan_data(
        Plan([Step("一歩", "t", args, undo=Action(tool="u")), {"id": "b", "tool": "t"}], answer=0)
    )
    plain = {"day": {"on": "2026-01-02"}, "point": {"at": [1, "red"]}}
    steps = [{"id": "一歩", "tool": "t", "args": plain, "undo": {"tool": "u"}}, {"id": "b", "tool": "t"}]
    assert data == {"steps": steps, "answer": 0}
    assert parse_plan(data, Limits())[1] == []


@pytest.mark.parametrize("value", [{1}, b"x", object(), float("inf"), {1: 2}, Step])
def test_a_python_value_that_is_not_json_is_bad_input(value):
    with pytest.raises(BadInput, match=r"steps\[0\]\.args\.x"):
        plan_data(Plan([Step("a", "t", {"x": value})]))


def test_a_plan_that_contains_itself_is_bad_input():
    plan = {"steps": []}
    plan["steps"].append(plan)
    with pytest.raises(BadInput, match="contains itself"):
        plan_data(plan)


names = st.sampled_from(
    ["a", "b", "t", "u", "x", "input", "", "\x1b", "tool", "args", "usd", "tokens", "type"]
)
references = st.sampled_from(
    ["${a}", "${b.x[0]}", "${item}", "${item.x}", "${input.x}", "${", "$${", "a ${b}"]
)
values = st.recursive(
    st.sampled_from([None, True, 0, -1, 2, 0.5, 1e308, 10**400]) | names | references,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
    max_leaves=4,
)
arguments = st.fixed_dictionaries({"x": values})
actions = st.fixed_dictionaries({"tool": names, "args": arguments})
sound_steps = st.fixed_dictionaries(
    {"id": names, "tool": st.sampled_from("tu"), "args": arguments},
    optional={"for_each": references | st.lists(values, max_size=2), "undo": actions},
)
noise = st.dictionaries(st.sampled_from([*Step.__struct_fields__, "name"]), values, max_size=2)
steps = st.builds(dict.__or__, sound_steps, noise)


@settings(derandomize=True, max_examples=300)
@given(st.fixed_dictionaries({"steps": st.lists(steps | values, max_size=3), "answer": values}) | values)
def test_any_data_gives_a_plan_or_printable_problems(data):
    plan, problems = parse_plan(data, Limits())
    assert plan is not None or problems
    if not problems:
        assert parse_plan(plan_data(plan), Limits()) == (plan, [])
    if plan is not None:
        problems += validate(plan, CONTEXT)
    assert all(str(problem).isprintable() for problem in problems)


def test_the_table_of_step_fields_is_complete():
    assert sorted(STEP_FIELDS) == sorted(Step.__struct_fields__)


@pytest.mark.parametrize("name", Step.__struct_fields__)
def test_each_field_of_a_step_says_what_it_must_be(name):
    wrong = 1.5 if name != "delay" else "soon"
    _, [problem] = parse_plan({"steps": [{"id": "a", "tool": "t", name: wrong}]}, Limits())
    assert f'{name}" must be ' in problem.message
