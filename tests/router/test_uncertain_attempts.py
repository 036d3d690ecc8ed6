"""An idempotent write whose retries end while an attempt may have taken effect."""

import pytest

from planbus_schemas import events as e
from planbus_schemas.codes import Code
from planbus_schemas.intents import Answer
from support.story import Story, step

GUARDED = step("a", "put", optional=True, fallbacks=[{"tool": "write"}])
ASKED = [("unknown_outcome", "a")]


def retrying(*steps, took_effect="running", **more):
    """The first attempt has timed out, and the second is queued."""
    s = Story(*steps or [GUARDED], **more)
    s.times_out("a", took_effect)
    s.wait(1)
    return s


def tools(s):
    return [call.tool for _, call in s.sent]


@pytest.mark.parametrize("code", [Code.TIMEOUT, Code.CRASHED, Code.LOST])
def test_neither_a_fallback_nor_optional_passes_over_retries_that_end_uncertain(code):
    s = Story(GUARDED)
    for _ in range(3):
        s.fails("a", code, "maybe")
        s.wait(1)
    assert (s.asking, tools(s)) == (ASKED, ["put"] * 3)
    s.answer("a", "failed")
    assert tools(s)[-1] == "write"


def test_a_read_falls_back_as_before():
    s = Story(step("a", fallbacks=[{"tool": "cache"}]), policy={"retries": {"attempts": 1}})
    s.times_out("a", "running")
    assert (s.asking, tools(s)) == ([], ["read", "cache"])


def test_a_failure_that_is_not_retried_is_unknown_at_once():
    s = Story(GUARDED)
    s.fails("a", Code.NOT_GRANTED, "maybe")
    assert s.asking == ASKED


def test_a_clean_failure_of_the_retry_says_nothing_of_the_first_attempt():
    s = retrying()
    s.fails("a")
    assert (s.asking, tools(s)) == (ASKED, ["put"] * 2)
    assert s.fails("a") == []


def test_an_attempt_that_could_not_begin_leaves_no_uncertainty():
    s = retrying(took_effect="no")
    s.fails("a")
    assert (s.asking, tools(s)[-1]) == ([], "write")


def test_a_retry_that_no_executor_serves_leaves_the_uncertainty():
    s = retrying(policy={"queue_seconds": 5})
    s.wait(400)
    s.withdrawals_finish()
    assert s.asking == ASKED


def test_a_retry_that_cannot_start_leaves_the_uncertainty():
    s = Story(GUARDED)
    s.times_out("a")
    del s.environment.pools["default:put"]
    s.wait(1)
    assert (s.asking, tools(s)) == (ASKED, ["put"])


def test_a_retry_that_is_denied_has_no_fallback_once_the_outcome_is_resolved():
    policy = {"rules": [{"tool": "put", "review": "ask", "approval_expires": 5}]}
    s = Story(GUARDED, answer=["${a}"], policy=policy)
    s.approve("a")
    s.wait(10)
    s.times_out("a")
    s.wait(1)
    s.deny("a")
    assert s.asking == ASKED
    s.answer("a", "failed")
    assert (s.ending, tools(s)) == (("succeeded", [None]), ["put"])


@pytest.mark.parametrize("when", ["in the back-off", "during the retry", "after it"])
def test_the_late_success_of_the_first_attempt_is_the_result(when):
    s = Story(GUARDED, answer="${a}")
    s.times_out("a", "running")
    if when != "in the back-off":
        s.wait(1)
    if when == "after it":
        s.fails("a")
    s.returns(s.calls("a")[0], "paid")
    if when == "during the retry":
        s.fails("a")
    assert s.ending == ("succeeded", "paid") and "write" not in tools(s)


def test_the_fallback_starts_once_every_attempt_has_reported_that_nothing_happened():
    s = retrying(policy={"retries": {"attempts": 2}})
    s.times_out("a", "running")
    first, second = s.calls("a")
    s.fails(second)
    assert s.asking == ASKED
    s.fails(first)
    assert (s.asking, tools(s)[-1]) == ([], "write")


def test_settle_cannot_clear_a_step_whose_first_attempt_is_still_running():
    s = Story(GUARDED, begin=False)
    s.redeploy("put", settles=True)
    s.submit()
    s.times_out("a", "running")
    s.wait(1)
    s.fails("a")
    assert s.call("a").settle
    s.fails("a")
    assert s.asking == ASKED


def test_a_stop_in_the_back_off_resolves_the_outcome_and_then_undoes():
    s = Story(step("a", "put", undo={"tool": "erase"}))
    s.times_out("a")
    s.cancel()
    assert s.asking == ASKED
    s.answer("a", "succeeded")
    s.returns("undo:a")
    assert (s.report.status, s.statuses["a"]) == ("cancelled", "undone")
    assert "effect" not in s.report.error.message


def test_a_revision_cannot_replace_or_drop_a_step_that_may_have_taken_effect():
    s = Story(step("a", "put"), step("b", observe=True), planner=True)
    s.times_out("a")
    s.returns("b")
    s.plans(step("a", "write"))
    assert s.last(e.PlanRejected).problems[0].kind == "changed_step"
    s.decides(Answer("done"))
    s.wait(1)
    assert s.in_flight == ["a"]


def test_the_planner_is_consulted_on_a_failed_for_each_once_its_uncertain_items_are_resolved():
    s = Story(step("a", "put", {"n": "${item}"}, for_each=[1, 2]), planner=True)
    s.times_out("a[0]")
    s.fails("a[1]")
    assert (s.asking, s.consulting) == ([("unknown_outcome", "a[0]")], None)
    s.answer("a[0]", "succeeded")
    assert s.consulting == "failure"


@pytest.mark.parametrize("ends", [True, False])
def test_an_undo_waits_for_an_attempt_that_is_still_running(ends):
    s = retrying(step("a", "put", undo={"tool": "erase"}), step("b", after=["a"]))
    s.returns("a")
    s.fails("b")
    assert s.in_flight == []
    if ends:
        s.returns(s.calls("a")[0])
    else:
        s.wait(300)
    s.returns("undo:a")
    assert ("may have taken effect again" in s.report.error.message) is not ends
