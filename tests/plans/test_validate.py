import pytest

from planbus.plans.context import PastStep, ValidationContext
from planbus.plans.fields import unchanged
from planbus.plans.parse import parse_plan
from planbus.plans.validate import validate
from planbus_schemas.outcomes import Cost
from planbus_schemas.plans import Estimate, Limits, Step
from planbus_schemas.tools import ToolSpec

TAKES_N = {"properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
TOOLS = [
    ToolSpec(name="any"),
    ToolSpec(name="count", result={"type": "integer"}),
    ToolSpec(name="take", args=TAKES_N),
    ToolSpec(name="quote", app="shop"),
    ToolSpec(name="buy", app="shop", requires=["quote"]),
]


def step(name, tool="any", **fields):
    return {"id": name, "tool": tool, **fields}


def check(*steps, answer=None, **context):
    plan, problems = parse_plan({"steps": list(steps), "answer": answer}, Limits())
    assert problems == []
    return validate(plan, ValidationContext("default", {tool.pool: tool for tool in TOOLS}, **context))


@pytest.mark.parametrize(
    ("steps", "kind", "expected"),
    [
        ([step("a"), step("a", after=["b"]), step("b", after=["a"])], "repeated_id", "2 steps"),
        ([step("a", "cuont"), step("b", args={"x": "${a.b}"})], "unknown_tool", 'Did you mean "count"?'),
        ([step("a", "quote")], "unknown_tool", 'Did you mean "shop:quote"?'),
        ([step("a", fallbacks=[{"tool": "zz"}])], "unknown_tool", "fallbacks[0]: "),
        ([step("a", undo={"tool": "zz"})], "unknown_tool", "undo: "),
        ([step("first"), step("b", args={"x": "${frist.y}"})], "unknown_step", 'Did you mean "first"?'),
        ([step("a", args={"x": "${root}"})], "unknown_step", "${input.root}"),
        ([step("a", after=["b"])], "unknown_step", "after: "),
        ([step("a", args={"x": "${item}"})], "item_outside_for_each", "for_each"),
        ([step("a", for_each="${item}")], "item_outside_for_each", "for_each"),
        ([step("a", args={"x": "${a}"})], "self_reference", "undo"),
        ([step("a", after=["a"])], "self_reference", "itself"),
        ([step("c", after=["a"]), step("a", after=["b"]), step("b", for_each="${a}")], "cycle", "a → b → a"),
        ([step("a", args={"x": "${input.day}"})], "missing_input", "--input day=…"),
        ([step("a", args={"x": "${input.root.x}"})], "bad_path", 'input.root is "/"'),
        ([step("a", "take", args={"n": "${1 + 1}"})], "bad_reference", "operators"),
        ([step("a", "take")], "missing_argument", "args.n"),
        ([step("a", "take", args={"N": 1})], "unknown_argument", 'Did you mean "n"?'),
        ([step("a", "take", args={"n": "${input.root}"})], "wrong_type", "must be an integer"),
        ([step("a", undo={"tool": "take", "args": {"n": "1"}})], "wrong_type", "undo.args.n"),
        (
            [step("a", "count"), step("b", for_each="${a}", args={"x": "${item.y}"})],
            "bad_for_each",
            "integer",
        ),
        ([step("a", expect={"type": "list"})], "bad_schema", "array"),
        ([step("a", expect={"minitems": 1})], "bad_schema", "minItems"),
    ],
)
def test_one_fault_is_one_problem(steps, kind, expected):
    (problem,) = check(*steps, input={"root": "/"})
    assert problem.kind == kind
    assert expected in problem.message


def test_order_means_nothing_and_an_undo_may_use_its_own_result():
    undo = {"tool": "take", "args": {"n": "${a}"}}
    assert check(step("b", "take", args={"n": "${a}"}), step("a", "count", undo=undo), answer="${b}") == []


def test_the_answer_is_checked():
    problems = check(step("a", "count"), answer={"x": ["${a.b}", "${gone}", "${item}"]})
    assert [problem.kind for problem in problems] == ["bad_path", "unknown_step", "item_outside_for_each"]


def test_an_unknown_input_is_not_checked():
    assert check(step("a", "take", for_each="${input.rows}", args={"n": "${item.n}"})) == []


def test_a_tool_outside_the_run_is_refused_and_never_suggested():
    refused, unknown = check(step("a", "count"), step("b", "cuont"), allowed={"default:any"}.__contains__)
    assert (refused.kind, unknown.kind) == ("not_allowed", "unknown_tool")
    assert "count" not in unknown.message


def test_each_known_item_must_fit_unless_the_step_can_do_without_it():
    each = step("a", "take", for_each="${input.ns}", args={"n": "${item}"})
    (problem,) = check(each, input={"ns": [1, "two"]})
    assert '"two"' in problem.message
    assert check({**each, "optional": True}, input={"ns": [1, "two"]}) == []
    assert check(each, input={"ns": []}) == []
    assert check(step("c", "count"), {**each, "for_each": [1, "${c}"]}) == []


@pytest.mark.parametrize(
    ("key", "enough", "used"),
    [
        ("steps", 6, {"steps_used": 1}),
        ("usd", 0.5, {"spent": Cost(usd=0.1)}),
        ("tokens", 41, {"spent": Cost(tokens=1)}),
        ("seconds", 31, {"elapsed": 1}),
    ],
)
def test_estimates_and_what_is_used_must_fit_the_budget(key, enough, used):
    estimate = {"usd": 0.1, "tokens": 10, "seconds": 10}
    steps = [
        step("a", for_each="${input.xs}", concurrency=2, estimate=estimate),
        step("b", after=["a"], delay=10),
        step("beside", estimate=estimate),
    ]
    context = {"input": {"xs": [1, 2, 3]}, **used}
    assert check(*steps, limits=Limits(**{key: enough}), **context) == []
    (problem,) = check(*steps, limits=Limits(**{key: enough * 0.99}), **context)
    assert f"limits.{key}" in problem.message


def test_a_prerequisite_must_come_before_the_step():
    quote, buy = step("q", "shop:quote"), step("b", "shop:buy")
    (problem,) = check(quote, buy)
    assert (problem.kind, problem.step) == ("prerequisite", "b")
    assert '"shop:quote"' in problem.message
    assert check(quote, step("m", after=["q"]), {**buy, "args": {"x": "${m}"}}) == []
    assert check(buy, succeeded_pools={"shop:quote"}) == []
    assert check({**buy, "after": ["q"]}, past={"q": PastStep(Step("q", "shop:quote"), "running")}) == []
    assert check({**quote, "undo": {"tool": "shop:buy"}}) == []
    assert [problem.kind for problem in check({**quote, "fallbacks": [{"tool": "shop:buy"}]})] == [
        "prerequisite"
    ]


@pytest.mark.parametrize(
    ("state", "repeated", "changed", "omitted"),
    [
        ("running", [], ["changed_step"], []),
        ("succeeded", [], ["changed_step"], []),
        ("unknown", [], ["changed_step"], []),
        ("tolerated", [], ["unknown_tool"], []),
        ("failed", ["unknown_tool"], ["unknown_tool"], ["failed_step"]),
    ],
)
def test_what_a_revision_may_do_with_a_step_that_started(state, repeated, changed, omitted):
    # The tool is gone, so `unknown_tool` shows that the step was checked as a new one.
    past = {"a": PastStep(Step("a", "gone", {"x": 1}), state)}

    def kinds(*steps):
        return [problem.kind for problem in check(*steps, answer="${a}", past=past)]

    assert kinds(step("a", "gone", args={"x": 1}, why="again")) == repeated
    assert kinds(step("a", "gone", args={"x": True})) == changed
    assert kinds() == omitted


def test_a_kept_step_is_not_counted_again_and_its_real_value_is_used():
    past = {"a": PastStep(Step("a", "any"), "succeeded", {"n": 1})}
    context = {"past": past, "steps_used": 1, "limits": Limits(steps=2)}
    assert check(step("a"), step("b", "take", args={"n": "${a.n}"}), **context) == []
    changed, path = check(step("a", observe=True), answer="${a.m}", **context)
    assert "observe" in changed.message and "new id" in changed.message
    assert 'It has "n"' in path.message


def test_reasons_and_estimates_do_not_change_a_step():
    assert unchanged(
        Step("a", "t", after=["b", "c"]), Step("a", "t", {}, "why", ["c", "b"], estimate=Estimate())
    )
    assert not unchanged(Step("a", "t"), Step("a", "t", after=["b"]))


def test_ten_thousand_steps_need_no_recursion():
    chain = [step(f"s{n}", "shop:buy", args={"x": f"${{s{n + 1}}}"}, delay=1) for n in range(9_999)]
    assert check(*chain, step("s9999", "shop:quote")) == []
    (problem,) = check(*chain, step("s9999", "shop:quote", after=["s0"]))
    assert "(9,993 more)" in problem.message


@pytest.mark.parametrize(("count", "expected"), [(150, "and 50 more"), (5_000, "and at least 100 more")])
def test_problems_are_capped_and_the_rest_counted(count, expected):
    problems = check(*(step(f"s{n}", "zz") for n in range(count)))
    assert len(problems) == 101
    assert expected in problems[-1].message
