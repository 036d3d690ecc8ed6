"""Cancel, and the undos that follow a cancel or a failure."""

import pytest

from planbus.router.core import dispatch
from planbus_schemas import events as e
from planbus_schemas.codes import Code
from planbus_schemas.intents import Answer
from planbus_schemas.messages import Interrupt
from support.story import Story, step

CANCELLED = ("cancelled", Code.CANCELLED)


def undoable(name, undo="erase", tool="write", **fields):
    return step(name, tool, undo={"tool": undo, "args": {"made": f"${{{name}}}"}}, **fields)


def test_a_cancel_starts_nothing_new_and_is_honest_about_what_still_runs():
    waiting = [step("parked", "send"), step("napping", delay=5), step("next", after=["running"])]
    s = Story(step("running", "write"), step("queued", "write"), *waiting)
    question = s.question("parked")
    s.cancel()
    assert Interrupt(calls=[s.call("running").id, s.call("queued").id], running=True) in s.commands
    s.withdrawals_finish(started=["running"])
    assert (s.ending, s.asking) == (CANCELLED, [])
    assert {key: status for key, status in s.statuses.items() if status != "cancelled"} == {
        "running": "running"
    }
    assert s.approve(question) == s.cancel() == []
    s.returns("running", "done")
    s.wait(60)
    assert (s.ending, s.statuses["running"], len(s.sent)) == (CANCELLED, "succeeded", 2)


@pytest.mark.parametrize(
    ("happens", "status"),
    [
        (lambda s: s.fails("a", Code.RETRY), "failed"),
        (lambda s: s.fails("a", Code.CANCELLED), "cancelled"),
        (lambda s: s.asks("a"), "cancelled"),
        (lambda s: s.is_lost("a"), "unknown"),
    ],
)
def test_nothing_follows_from_a_result_that_comes_after_a_cancel(happens, status):
    s = Story(step("a", "charge", fallbacks=[{"tool": "put"}]), planner=True)
    s.cancel()
    s.withdrawals_finish(started=["a"])
    happens(s)
    s.wait(60)
    assert (s.statuses["a"], len(s.sent), s.asking, s.consult) == (status, 1, [], None)


def test_a_late_result_is_recorded_after_a_cancel():
    s = Story(step("a", "write"))
    s.is_lost("a")
    s.cancel()
    s.returns("a")
    assert (s.ending, s.statuses["a"]) == (CANCELLED, "succeeded")


def test_a_cancel_ends_the_wait_of_a_failing_run_which_keeps_its_reason():
    s = Story(step("a"), step("slow", "write"))
    s.fails("a")
    s.withdrawals_finish(started=["slow"])
    s.cancel()
    assert Interrupt(calls=[s.call("slow").id], running=True) in s.commands
    s.withdrawals_finish(started=["slow"])
    assert (s.ending, s.statuses["slow"]) == (("failed", Code.TOOL_ERROR), "running")


def test_a_cancel_does_not_interrupt_an_undo():
    s = Story(undoable("a"), step("z", after=["a"]))
    s.returns("a")
    s.fails("z")
    s.cancel()
    assert (s.all(e.Withdrawing), s.in_flight) == ([], ["undo:a"])


def test_a_cancel_beats_the_planners_reply():
    s = Story(planner=True)
    s.cancel()
    assert s.decides(Answer("too late")) == []
    assert s.ending == CANCELLED


def test_a_cancel_that_overtakes_its_submission_is_not_lost():
    s = Story(step("a", "write"), begin=False)
    with s.at_once():
        s.cancel()
        s.submit()
    assert (s.ending, s.sent) == (CANCELLED, [])


def test_a_run_that_has_succeeded_is_neither_cancelled_nor_undone():
    s = Story(undoable("a"))
    s.returns("a")
    assert s.cancel() == []
    assert (s.ending, len(s.sent)) == (("succeeded", None), 1)


def test_undos_run_one_at_a_time_latest_first_with_their_steps_results():
    s = Story(undoable("b", after=["a"]), undoable("a"), undoable("c", after=["b"]))
    s.returns("a", "A")
    s.returns("b", "B")
    s.fails("c")
    assert (s.in_flight, s.call("undo:b").args) == (["undo:b"], {"made": "B"})
    s.returns("undo:b")
    s.returns("undo:a")
    assert s.ending == ("failed", Code.TOOL_ERROR)
    assert [s.statuses[name] for name in "abc"] == ["undone", "undone", "failed"]


def test_each_item_is_undone():
    s = Story(undoable("f", for_each=[0, 1]), step("z", "send", after=["f"]))
    s.returns("f[1]", "second")
    s.returns("f[0]", "first")
    s.cancel()
    s.returns("undo:f[0]")
    s.returns("undo:f[1]")
    assert (s.call("undo:f[1]").args, s.statuses["f"], s.ending) == ({"made": "second"}, "undone", CANCELLED)


def test_a_cancel_waits_for_a_running_step_that_it_will_have_to_undo():
    s = Story(undoable("a"))
    s.cancel()
    s.withdrawals_finish(started=["a"])
    assert s.report.stopping
    s.returns("a")
    s.returns("undo:a")
    assert (s.ending, s.statuses["a"]) == (CANCELLED, "undone")


def test_undos_are_reviewed_and_retried_and_go_on_past_one_that_fails():
    s = Story(undoable("a", "send"), undoable("b", "send", after=["a"]), step("z", after=["b"]))
    s.returns("a")
    s.returns("b")
    s.fails("z")
    assert (s.report.status, s.asking) == ("waiting", [("approval", "undo:b")])
    s.deny("undo:b")
    s.approve("undo:a")
    s.fails("undo:a", Code.RETRY)
    s.wait(1)
    s.returns("undo:a")
    assert (s.statuses["a"], s.statuses["b"], s.ending) == (
        "undone",
        "succeeded",
        ("failed", Code.TOOL_ERROR),
    )
    assert '"b" could not be undone: denied by ann' in s.report.error.message


def test_an_effect_whose_result_was_unwanted_is_undone_even_once_redefined():
    s = Story(undoable("a", expect={"const": "good"}), planner=True)
    s.returns("a", "bad")
    s.plans(step("a", "send"))
    s.cancel()
    assert s.call("undo:a@1").args == {"made": "bad"}


@pytest.mark.parametrize(
    ("response", "first"), [("succeeded", "undo:b"), ("failed", "undo:a"), ("retry", "undo:a")]
)
def test_undoing_waits_until_unknown_outcomes_are_resolved(response, first):
    s = Story(undoable("a"), undoable("b", after=["a"]))
    s.returns("a")
    s.is_lost("b")
    s.cancel()
    assert (s.in_flight, s.asking) == ([], [("unknown_outcome", "b")])
    s.answer("b", response)
    assert s.in_flight == [first]


def test_an_outcome_that_becomes_unknown_while_stopping_is_resolved_by_the_tool():
    s = Story(undoable("a", tool="charge"))
    s.cancel()
    s.withdrawals_finish(started=["a"])
    s.is_lost("a")
    s.returns("a", "receipt")
    assert s.call("undo:a").args == {"made": "receipt"}


def test_undoing_stops_short_where_policy_leaves_an_outcome_unknown():
    s = Story(undoable("a"), step("b", "write", after=["a"]), policy={"on_unknown": "fail"})
    s.returns("a")
    s.is_lost("b")
    assert (s.ending, s.all(e.UndoBegan)) == (("failed", Code.UNKNOWN_OUTCOME), [])
    assert "Undoing stopped short" in s.report.error.message


def test_a_lost_undo_is_an_unknown_outcome_like_any_other():
    s = Story(undoable("a"), step("z", "send"))
    s.returns("a")
    s.cancel()
    s.is_lost("undo:a")
    s.answer("undo:a", "retry")
    s.returns("undo:a")
    assert (s.ending, s.report.steps["undo:a"].attempts) == (CANCELLED, 2)


def test_an_undo_waits_for_a_place_in_its_tools_window(monkeypatch):
    monkeypatch.setattr(dispatch, "WINDOW", 1)
    s = Story(undoable("a", "read"), step("r"))
    s.returns("a")
    s.cancel()
    s.withdrawals_finish(started=["r"])
    s.returns("r")
    assert s.in_flight == ["undo:a"]


def test_a_running_read_that_has_an_undo_is_waited_for_and_undone_first():
    s = Story(undoable("a"), undoable("lease", tool="read", after=["a"]))
    s.returns("a")
    s.cancel()
    s.withdrawals_finish(started=["lease"])
    s.returns("lease")
    assert s.in_flight == ["undo:lease"]


def test_an_undo_that_is_still_waiting_when_undoing_stops_short_is_cancelled():
    s = Story(undoable("a", "send"), step("r"), policy={"on_unknown": "fail"})
    s.returns("a")
    s.cancel()
    s.withdrawals_finish(started=["r"])
    s.fails("r", Code.UNKNOWN_OUTCOME, "maybe")
    assert (s.ending, s.statuses["undo:a"], s.asking) == (CANCELLED, "cancelled", [])
