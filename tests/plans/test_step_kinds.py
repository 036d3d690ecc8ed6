"""Validation of `prompt`, `wait`, `when` and `${step[item]}`."""

import pytest

from planbus.plans.context import ValidationContext
from planbus.plans.diff import diff, diff_lines
from planbus.plans.parse import parse_plan
from planbus.plans.validate import validate
from planbus_schemas.plans import Limits, Plan, Step, Wait
from planbus_schemas.tools import ToolSpec

TAKES_N = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [ToolSpec(name="any"), ToolSpec(name="take", args=TAKES_N)]
VERDICT = {
    "id": "v",
    "for_each": [1, 2],
    "prompt": "?",
    "expect": {"properties": {"keep": {"type": "boolean"}}},
}


def problems(*steps, answer=None, **context):
    plan, found = parse_plan({"steps": list(steps), "answer": answer}, Limits())
    return found + validate(
        plan, ValidationContext("default", {tool.pool: tool for tool in TOOLS}, **context)
    )


def use(**fields):
    return {"id": "a", "tool": "any", **fields}


@pytest.mark.parametrize(
    ("bad", "kind", "expected"),
    [
        (use(prompt="?"), "two_kinds", '"prompt" or else a "tool"'),
        ({"id": "a", "prompt": "?", "wait": {"fact": "k"}}, "two_kinds", '"wait"'),
        ({"id": "a", "prompt": "?", "args": {"x": 1}}, "two_kinds", 'no "args"'),
        ({"id": "a", "prompt": " "}, "missing_field", "empty"),
        ({"id": "a", "prompt": "${v}\n"}, "missing_field", "only references"),
        ({"id": "a", "wait": {"fact": "k", "until": {"const": "${v}"}}}, "bad_schema", "cannot hold ${v}"),
        (use(when={"${v[0].keep}": {"enum": ["${v[1].keep}"]}}), "bad_schema", "in a tool"),
        ({"id": "a", "prompt": "? ${nothing}"}, "unknown_step", "nothing"),
        ({"id": "a", "promt": "?"}, "unknown_field", '"prompt"'),
        ({"id": "a", "wait": 60}, "wrong_type", "an object with fact"),
        ({"id": "a", "wait": {"key": "k"}}, "unknown_field", 'Did you mean "fact"?'),
        ({"id": "a", "wait": {"fact": ""}}, "missing_field", "wait.fact"),
        ({"id": "a", "wait": {"fact": "${item}"}}, "item_outside_for_each", "for_each"),
        ({"id": "a", "wait": {"fact": "k", "timeout": "3d"}}, "wrong_type", "a number of seconds"),
        ({"id": "a", "wait": {"fact": "k", "timeout": -1}}, "range", "wait.timeout"),
        ({"id": "a", "wait": {"fact": "k", "until": "closed"}}, "wrong_type", '{"const": "closed"}'),
        ({"id": "a", "wait": {"fact": "k", "until": {"cnst": 1}}}, "bad_schema", "const"),
        (use(**{"if": {}}), "unknown_field", 'Did you mean "when"?'),
        (use(when="${v}"), "wrong_type", "references and JSON Schemas"),
        (use(when={"v": {"minItems": 1}}), "bad_when", "one whole reference"),
        (use(when={"${v[0].keep}": True}), "bad_schema", '{"const": true}'),
        (use(when={"${v[0].keep}": {"const": "true"}}), "bad_when", "can never hold"),
        (use(when={"${v[0].kep}": {"const": True}}), "bad_path", 'Did you mean "keep"?'),
        (use(when={"${a}": {"const": 1}}), "self_reference", "own result"),
        (use(args={"x": "${v[item]}"}), "item_outside_for_each", "${v[item]}"),
        (use(for_each="${v[item]}"), "item_outside_for_each", "${v[item]}"),
        (use(for_each=[1], args={"x": "${v[item].keep}"}), "bad_path", "same length"),
        (use(for_each=[1, 2], args={"x": "${input[item]}"}), "bad_path", "a step with for_each"),
        (use(for_each=[1, 2], args={"x": "${v.keep[item]}"}), "bad_reference", "is not a reference"),
        (use(tool="take", for_each=[1, 2], args={"n": "${v[item].keep}"}), "wrong_type", "a boolean"),
    ],
)
def test_one_fault_is_one_problem(bad, kind, expected):
    (problem,) = problems(VERDICT, bad)
    assert problem.kind == kind and expected in problem.message


def test_a_prompt_gives_text_and_a_condition_can_close_a_cycle():
    ask = {"id": "p", "prompt": "?"}
    assert [each.kind for each in problems(ask, use(tool="take", args={"n": "${p}"}))] == ["wrong_type"]
    looped = ask | {"when": {"${a}": {"const": 1}}}
    assert [each.kind for each in problems(looped, use(after=["p"]))] == ["cycle"]


def test_what_a_condition_may_guard_against_is_no_problem():
    has_n = {"required": ["n"]}
    guarded = use(tool="take", args={"n": "${input.n}"}, when={"${input}": has_n}, estimate={"usd": 9})
    items = use(
        id="b", tool="take", for_each="${input.rows}", args={"n": "${item.n}"}, when={"${item}": has_n}
    )
    assert problems(guarded, items, input={"rows": [{}]}, limits=Limits(usd=1, steps=1)) == []
    unguarded = use(args={"x": "${input.n}"}, when={"${input.on}": {"const": True}})
    assert [each.kind for each in problems(unguarded, input={"on": True})] == ["missing_input"]


def test_a_diff_shows_the_new_fields():
    old = Plan([Step("w", wait=Wait(fact="k", timeout=1))])
    new = Plan(
        [Step("w", wait=Wait(fact="k", timeout=2), when={"${p}": {"const": "y"}}), Step("p", prompt="Go?")]
    )
    assert diff_lines(diff(old, new)) == [
        '+ step p: @prompt "Go?"',
        "~ step w",
        "    ~ wait.timeout: 1 → 2",
        '    + when: {"${p}": {"const": "y"}}',
    ]
