import pytest

from planbus_schemas import events as e
from planbus_schemas.codes import Code
from planbus_schemas.intents import Continue
from support.story import Story, step


def each(items, tool="read", **fields):
    return step("f", tool, {"x": "${item}"}, for_each=items, **fields)


def items_sent(s):
    return [call.args["x"] for _, call in s.sent if "x" in call.args]


def test_results_come_in_item_order_and_each_item_has_its_own_key():
    s = Story(each(["same", "same", "c"]), answer="${f}")
    for index in (2, 0, 1):
        s.returns(f"f[{index}]", index)
    assert s.ending == ("succeeded", [0, 1, 2])
    assert len({call.idempotency_key for _, call in s.sent}) == 3


@pytest.mark.parametrize(("value", "ending"), [([], ("succeeded", [])), (7, ("failed", Code.BAD_REFERENCE))])
def test_an_empty_list_yields_an_empty_list_and_anything_but_a_list_fails(value, ending):
    s = Story(step("a"), each("${a}"), answer="${f}")
    s.returns("a", value)
    assert (s.ending, items_sent(s)) == (ending, [])


def test_concurrency_bounds_the_items_under_way_and_an_item_in_back_off_is_one():
    s = Story(each([0, 1, 2, 3], concurrency=2))
    assert s.in_flight == ["f[0]", "f[1]"]
    s.fails("f[0]", Code.RETRY)
    assert s.in_flight == ["f[1]"]
    s.returns("f[1]")
    assert s.in_flight == ["f[2]"]


def test_fallbacks_and_optional_apply_to_each_item():
    fallback = {"tool": "cache", "args": {"y": "${item}"}}
    s = Story(
        each("${input.all}", optional=True, fallbacks=[fallback]), answer="${f}", input={"all": [5, 6, 7]}
    )
    s.returns("f[0]", "fresh")
    s.fails("f[1]")
    s.fails("f[2]")
    assert (s.call("f[1]").tool, s.call("f[1]").args) == ("cache", {"y": 6})
    s.returns("f[1]", "stale")
    s.fails("f[2]")
    assert s.ending == ("succeeded", ["fresh", "stale", None])


def test_expect_applies_to_each_item_and_a_failure_starts_no_more():
    s = Story(each([0, 1, 2], concurrency=1, expect={"type": "integer"}))
    s.returns("f[0]", 1)
    s.returns("f[1]", "one")
    assert (s.ending, s.report.error.step) == (("failed", Code.CONTRADICTION), "f[1]")
    assert s.statuses == {"f": "failed", "f[0]": "succeeded", "f[1]": "failed", "f[2]": "cancelled"}


def test_observe_shows_the_planner_each_item_before_the_next():
    s = Story(each([0, 1], concurrency=1, observe=True), answer="${f}", planner=True)
    s.returns("f[0]", "a")
    assert (s.consulting, s.in_flight, s.state.results) == ("observation", [], {"f[0]": "a"})
    s.decides(Continue())
    s.returns("f[1]", "b")
    assert s.state.results["f"] == ["a", "b"]
    s.decides(Continue())
    assert s.ending == ("succeeded", ["a", "b"])


def test_each_item_has_its_own_approval():
    s = Story(each(["same", "same"], "send", optional=True), answer="${f}")
    s.approve("f[1]")
    assert (s.in_flight, s.asking) == (["f[1]"], [("approval", "f[0]")])
    s.deny("f[0]")
    s.returns("f[1]", "sent")
    assert s.ending == ("succeeded", [None, "sent"])


def test_the_planner_is_consulted_on_a_failed_item_once_the_others_in_flight_have_ended():
    s = Story(each([0, 1]), planner=True)
    s.fails("f[0]")
    assert s.consulting is None
    s.returns("f[1]", "b")
    assert (s.consulting, s.state.results, set(s.state.failures)) == ("failure", {"f[1]": "b"}, {"f", "f[0]"})


def test_a_redefinition_keeps_finished_items_wherever_they_now_stand():
    s = Story(each(["a", "b", "c"], "write", concurrency=1), planner=True)
    s.returns("f[0]", "A")
    s.fails("f[1]")
    s.plans(each(["c", "a"], "write"), answer="${f}")
    s.returns("f[0]", "C")
    assert (s.ending, items_sent(s)) == (("succeeded", ["C", "A"]), ["a", "b", "c"])


def test_an_item_that_one_version_leaves_out_is_not_redone_by_the_next():
    s = Story(each(["a", "b"], "write", concurrency=1), planner=True)
    s.returns("f[0]", "A")
    s.fails("f[1]")
    s.plans(each(["c"], "write"))
    s.fails("f[0]")
    s.plans(each(["a"], "write"), answer="${f}")
    assert (s.ending, items_sent(s)) == (("succeeded", ["A"]), ["a", "b", "c"])


def test_a_kept_item_that_is_left_out_later_hides_no_other():
    undo = {"tool": "erase", "args": {"y": "${item}"}}
    s = Story(each(["a", "b", "bad"], "write", concurrency=1, undo=undo), planner=True)
    s.returns("f[0]")
    s.returns("f[1]")
    s.fails("f[2]")
    s.plans(each(["b", "worse"], "write", undo=undo))
    s.fails("f[1]")
    s.plans(each(["c"], "send"))
    s.cancel()
    s.returns("undo:f[0]@2")
    s.returns("undo:f[0]@1")
    assert [call.args["y"] for _, call in s.sent if call.tool == "erase"] == ["b", "a"]


def test_an_item_that_a_redefinition_interrupts_keeps_its_key_and_its_answers():
    s = Story(each(["a", "b"], "write"), planner=True)
    s.asks("f[0]")
    s.answer("f[0]", "yes")
    s.is_lost("f[0]")
    s.withdrawals_finish(started=["f[1]"])
    s.answer("f[0]", "retry")
    s.asks("f[0]")
    s.fails("f[1]")
    s.plans(each(["a"], "write"))
    first, *_, last = s.calls("f[0]")
    assert (last.attempt, last.answers, last.cleared) == (4, ["yes"], 2)
    assert (last.idempotency_key, s.asking) == (first.idempotency_key, [])


def test_a_revision_that_leaves_the_step_out_withdraws_the_items_not_yet_started():
    s = Story(each([0, 1, 2, 3], "write", concurrency=3), planner=True)
    s.returns("f[0]", replan="there are two of them")
    s.withdrawals_finish(started=["f[1]"])
    s.plans(step("narrow", "write"), answer="done")
    assert [s.statuses[f"f[{i}]"] for i in range(4)] == ["succeeded", "running", "cancelled", "cancelled"]
    s.returns("narrow")
    assert s.report.status == "running"
    s.returns("f[1]")
    assert (s.ending, s.statuses["f"]) == (("succeeded", "done"), "cancelled")


def test_a_revision_calls_back_the_queued_reads_of_a_step_that_it_leaves_out():
    s = Story(each([0, 1]), planner=True)
    s.returns("f[0]", replan="found it")
    s.plans(step("z", "cache"), answer="found")
    assert s.last(e.Withdrawing).why == "revised"
    s.withdrawals_finish()
    assert (s.statuses["f[1]"], s.in_flight) == ("cancelled", ["z"])


def test_a_revision_that_repeats_the_step_keeps_its_items_going():
    s = Story(each([0, 1], concurrency=1), planner=True)
    s.returns("f[0]", replan="look")
    s.plans(each([0, 1], concurrency=1), step("more", args={"all": "${f}"}))
    assert s.in_flight == ["f[1]"]


def test_no_plan_may_count_on_a_step_whose_items_are_withdrawn():
    wide = each([0, 1, 2], "write", concurrency=2)
    s = Story(wide, planner=True)
    s.returns("f[0]", replan="look")
    s.withdrawals_finish(started=["f[1]"])
    s.plans(step("a", args={"all": "${f}"}))
    s.plans(step("a", observe=True))
    s.returns("a")
    s.plans(wide, answer="all done")
    assert [event.problems[0].kind for event in s.all(e.PlanRejected)] == ["cut_short", "cut_short"]
    assert s.consulting == "rejected"
