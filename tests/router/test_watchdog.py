import pytest

from planbus_schemas import events as e
from planbus_schemas.codes import Code
from planbus_schemas.messages import Tick
from support.story import Story, step


def test_a_tool_that_no_executor_serves_in_time_is_unavailable_and_meets_its_fallback():
    s = Story(step("a", "write", fallbacks=[{"tool": "put"}]))
    s.environment.absent.add("default:write")
    s.wait(29)
    assert s.all(e.Withdrawing) == []
    s.wait(1)
    s.withdrawals_finish()
    assert (s.last(e.FellBack).failure.code, s.call("a").tool) == (Code.UNAVAILABLE, "put")


def test_a_call_whose_only_executor_died_is_lost_and_not_unavailable():
    s = Story(step("a", "write"))
    s.environment.absent.add("default:write")
    s.wait(30)
    s.withdrawals_finish(started=["a"])
    assert s.asking == [("unknown_outcome", "a")]


def test_a_served_call_is_left_alone_until_its_deadline():
    s = Story(step("a"), policy={"queue_seconds": 100})
    s.wait(100 + 300)
    assert s.all(e.Withdrawing) == []
    s.wait(60)
    s.withdrawals_finish(started=["a"])
    assert (s.last(e.Retrying).failure.code, s.call("a").attempt) == (Code.LOST, 2)


def test_a_tool_outside_every_grant_fails_at_once():
    s = Story(step("a", "send"), planner=True, begin=False)
    s.environment.refused.add("default:send")
    s.submit()
    assert (s.state.failures["a"].code, s.asking, s.sent) == (Code.NOT_GRANTED, [], [])


def test_a_queued_call_whose_tool_loses_its_grant_is_not_granted():
    s = Story(step("a"))
    s.environment.refused.add("default:read")
    s.wait(30)
    s.withdrawals_finish()
    assert s.ending == ("failed", Code.NOT_GRANTED)


def test_a_tool_that_has_left_the_registry_is_unavailable():
    s = Story(step("a"), step("b", "write", after=["a"]))
    del s.environment.pools["default:write"]
    s.returns("a")
    assert s.ending == ("failed", Code.UNAVAILABLE)


def test_a_goal_with_no_planner_fails_after_a_few_seconds():
    s = Story()
    s.wait(2)
    assert s.report.status == "planning"
    s.wait(2)
    assert s.ending == ("failed", Code.NO_PLANNER)


def test_a_planner_that_is_gone_fails_the_run():
    s = Story(planner=True)
    s.environment.absent.add("default:@planner")
    s.wait(30)
    assert (s.ending, s.report.error.layer) == (("failed", Code.UNAVAILABLE), "planner")
    assert "planbus tools --forget default:@planner" in s.report.error.message


def test_a_planner_that_never_replies_is_asked_again_and_then_given_up_on():
    s = Story(planner=True, policy={"queue_seconds": 100})
    s.wait(400)
    assert (s.ending, len(s.all(e.Consulted))) == (("failed", Code.PLANNER_ERROR), 3)


def test_a_call_stays_watched_when_a_cancel_takes_over_its_withdrawal():
    s = Story(step("a", "write", undo={"tool": "erase"}))
    s.environment.absent.add("default:write")
    s.wait(30)
    s.cancel()
    s.withdrawals_finish(started=["a"])
    s.wait(60)
    s.withdrawals_finish(started=["a"])
    assert s.asking == [("unknown_outcome", "a")]


def test_a_call_that_outlives_its_cancelled_run_is_given_up_on_and_the_timer_stops():
    s = Story(step("a", "write"))
    s.cancel()
    s.withdrawals_finish(started=["a"])
    s.environment.absent.add("default:write")
    s.wait(30)
    s.withdrawals_finish(started=["a"])
    timers = len(s.all(e.TimerSet))
    s.wait(86_400)
    assert (s.statuses["a"], len(s.all(e.TimerSet))) == ("unknown", timers)


def test_a_timer_that_fires_ahead_of_the_routers_clock_still_counts():
    s = Story(step("a", delay=10))
    s.bench.move_to(9.9)
    s.receive("router", Tick(at=10))
    assert s.in_flight == ["a"]


@pytest.mark.parametrize(("silence", "calls", "asked"), [(30, 2, True), (300, 3, False)])
def test_settle_frees_a_retry_only_once_a_silent_executor_can_no_longer_be_running(silence, calls, asked):
    s = Story(step("a", "charge"), policy={"unavailable_after": silence})
    s.environment.absent.add("default:charge")
    s.wait(silence)
    s.withdrawals_finish(started=["a"])
    s.fails("a")
    assert (len(s.sent), bool(s.asking)) == (calls, asked)
