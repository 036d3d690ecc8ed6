"""A side effect is repeated only by a step that says `again`."""

import pytest

from planbus import Answer, App, Plan, Step
from planbus.testing import simulate
from planbus_schemas import events as e
from planbus_schemas.codes import Code
from router.test_children import Family, child
from support.story import Story, step

USD = {"usd": 20}
ALLOW = {"rules": [{"review": "allow"}]}


def paid(tool="send", **fields):
    """The first version has paid, and the planner is asked what follows."""
    s = Story(step("pay", tool, USD, **fields), planner=True, policy=ALLOW)
    s.returns("pay", USD)
    return s


def rejected(s):
    return [(problem.kind, problem.step) for each in s.all(e.PlanRejected) for problem in each.problems]


@pytest.mark.parametrize(
    "second",
    [
        step("payout", "send", USD),
        step("payout", "default:send", {"usd": 20.0}),
        step("payout", "send", {"usd": "${pay.usd}"}),
        step("payout", "send", {"usd": "${item}"}, for_each=[5, 20]),
    ],
)
def test_a_later_version_that_makes_the_same_call_is_rejected_whatever_policy_allows(second):
    s = paid()
    s.plans(second)
    assert (rejected(s), len(s.sent), s.asking) == ([("repeats_effect", "payout")], 1, [])
    assert "Refer to ${pay}" in s.state.triggers[-1].message
    s.plans(second | {"again": True})
    assert s.in_flight and not s.asking


def test_a_late_success_that_overtakes_its_fallback_counts_as_the_call_that_was_made():
    pay = step("pay", "write", USD, fallbacks=[{"tool": "send"}])
    s = Story(pay, planner=True, policy={"on_unknown": "assume_failed"})
    late = s.call("pay")
    s.times_out(late)
    assert s.question("pay").tool == "send"
    s.returns(late, USD)
    s.plans(step("payout", "write", USD))
    assert (rejected(s), len(s.sent), s.run.tasks["pay"].tool) == ([("repeats_effect", "payout")], 1, "write")


def test_an_argument_that_spells_out_its_default_is_the_same_call():
    s = Story(step("pay", "send", USD), planner=True, policy=ALLOW, begin=False)
    s.redeploy("send", args=MONEY)
    s.submit()
    s.returns("pay")
    s.plans(step("payout", "send", USD | {"currency": "USD"}))
    s.plans(step("payout", "send", USD | {"currency": "EUR"}))
    assert (len(rejected(s)), s.in_flight) == (1, ["payout"])


@pytest.mark.parametrize("tool", ["read", "put"])
def test_an_idempotent_call_may_be_repeated(tool):
    s = paid(tool)
    s.plans(step("payout", tool, USD))
    assert s.in_flight == ["payout"]


def test_a_step_whose_arguments_come_later_fails_and_skips_its_fallbacks():
    s = paid()
    s.plans(step("q"), step("payout", "send", {"usd": "${q}"}, fallbacks=[{"tool": "write"}]))
    s.returns("q", 20)
    assert (s.state.failures["payout"].code, s.calls("payout")) == ("repeats_effect", [])


def test_a_fallback_is_held_to_the_rule_when_its_turn_comes():
    s = paid()
    s.plans(step("b", "write", fallbacks=[{"tool": "send", "args": USD}]))
    s.fails("b")
    assert (s.state.failures["b"].code, len(s.calls("b"))) == ("repeats_effect", 1)


def test_equal_calls_within_one_version_are_meant_even_across_a_revision():
    steps = [step("a", "write", USD, observe=True), step("b", "write", USD, after=["a"])]
    s = Story(*steps, planner=True)
    s.returns("a")
    s.plans(*steps, step("c"))
    assert sorted(s.in_flight) == ["b", "c"]


@pytest.mark.parametrize("state", ["running", "unknown", "asking", "contradicted", "late"])
def test_a_call_that_took_effect_or_may_have_counts(state):
    s = Story(step("pay", "write", USD, expect={"const": 1}), step("look", observe=True), planner=True)
    if state in ("unknown", "late"):
        s.is_lost("pay")
    if state == "late":
        s.answer("pay", "failed")
    if state in ("contradicted", "late"):
        s.returns("pay", 2)
    if state == "asking":
        s.asks("pay")
    s.returns("look")
    if state == "running":
        s.withdrawals_finish(started=["pay"])
    # The first reply may be to a request from before the last result.
    for _ in range(2):
        s.plans(step("payout", "write", USD))
    assert set(rejected(s)) == {("repeats_effect", "payout")}


@pytest.mark.parametrize("declared", [False, True])
def test_a_call_that_failed_may_be_tried_again(declared):
    s = Story(step("pay", "write", USD), planner=True)
    if declared:
        s.is_lost("pay")
        s.answer("pay", "failed")
    else:
        s.fails("pay")
    s.plans(step("pay", "write", USD))
    assert (rejected(s), s.in_flight) == ([], ["pay"])


def test_a_for_each_that_is_tried_again_keeps_its_items_and_its_equal_ones_are_meant():
    each = step("pay", "write", {"usd": "${item}"}, for_each=[20, 20])
    s = Story(each, planner=True)
    s.returns("pay[0]")
    s.fails("pay[1]")
    s.plans(each | {"id": "other"})
    s.plans(each)
    assert (rejected(s), s.in_flight) == ([("repeats_effect", "other")], ["pay[1]"])


def test_an_undo_is_no_repeat():
    s = paid("erase")
    s.plans(step("b", "write", undo={"tool": "erase", "args": USD}), step("c", after=["b"]))
    s.returns("b")
    s.cancel()
    s.withdrawals_finish()
    assert s.in_flight == ["undo:b"]


@pytest.mark.parametrize("again", [False, True])
def test_a_child_with_another_goal_does_not_repeat_what_an_earlier_child_did(again):
    family = Family(child(goal="refund"), planner=True, answer=None)
    first = family.planned(step("a", "write", USD))
    first.returns("a")
    parent = family.carry()
    parent.plans(step("direct", "team:write", USD))
    assert rejected(parent) == [("repeats_effect", "direct")]
    parent.plans(child("sub2", goal="give the money back", again=again))
    family.carry()
    second = family.of("sub2")
    second.plans(step("b", "write", USD))
    assert second.in_flight == ["b"] * again


def test_a_child_that_only_read_may_be_started_again():
    family = Family(child(), planner=True, answer=None)
    family.planned(step("a")).returns("a")
    family.carry().plans(child("sub2"))
    assert len(family.parent.run.children) == 2


def loop(again):
    app, edits = App(), []

    @app.tool(effect="write")
    def edit(text: str) -> None:
        edits.append(text)

    @app.tool(effect="write")
    def run_tests() -> bool:
        return len(edits) == 3

    @app.planner
    def plan(state):
        n = state.revisions + (state.plan is not None)
        if state.results.get(f"tests{n - 1}"):
            return Answer(f"green after {n} edits")
        fix = Step(f"edit{n}", "edit", {"text": f"try {n}"})
        return Plan([fix, Step(f"tests{n}", "run_tests", after=[fix.id], again=again)])

    return simulate(app, "fix the tests")


def test_a_deliberate_loop_finishes_with_no_person():
    assert loop(again=True).answer == "green after 3 edits"
    error = loop(again=False).error
    assert error.code is Code.INVALID_PLAN and "`again: true`" in error.message


MONEY = {"type": "object", "properties": {"currency": {"default": "USD"}}}
LETTER = "Dear customer, " * 20


@pytest.mark.parametrize(
    ("first", "second"),
    [({"m": USD}, {"m": USD | {"currency": "USD"}}), ({"m": USD | {"currency": "USD"}}, {"m": USD})],
)
def test_a_nested_default_makes_no_other_call(first, second):
    s = Story(step("pay", "write", first), planner=True, begin=False)
    s.redeploy("write", args={"type": "object", "properties": {"m": MONEY}})
    s.submit()
    s.returns("pay")
    s.plans(step("payout", "write", second))
    assert rejected(s) == [("repeats_effect", "payout")]


def test_the_same_arguments_are_the_same_call_whatever_a_deploy_does_to_the_defaults():
    s = paid()
    s.redeploy("send", args={"type": "object", "properties": {"usd": {"default": 20}, "new": {"default": 1}}})
    s.plans(step("payout", "send", USD))
    assert rejected(s) == [("repeats_effect", "payout")]


@pytest.mark.parametrize(
    ("first", "second", "in_flight"),
    [
        ({"order": 17, "usd": 20}, {"usd": 20.0, "order": 17}, []),
        ({"body": LETTER, "to": "ann"}, {"body": LETTER, "to": "bob"}, ["b"]),
    ],
)
def test_the_calls_of_two_children_are_compared_by_value(first, second, in_flight):
    family = Family(child(goal="one"), planner=True, answer=None)
    family.planned(step("a", "write", first)).returns("a")
    family.carry().plans(child("sub2", goal="two"))
    family.carry()
    assert family.planned(step("b", "write", second), key="sub2").in_flight == in_flight


def test_a_grandchild_does_not_repeat_a_call_of_the_first_run():
    family = Family(step("pay", "write", USD), planner=True, answer=None)
    family.parent.returns("pay")
    family.carry().plans(child())
    family.carry()
    last = family.of("deeper", family.planned(child("deeper")))
    last.plans(step("b", "default:write", USD))
    assert rejected(last) == [("repeats_effect", "b")]
