"""Messages that must change nothing, submissions that cannot be run, and a core that crashes."""

import pytest

from planbus.router.core.decide import abort
from planbus.runs.apply import apply
from planbus.runs.transitions import IllegalMove
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.codes import Code, Layer
from planbus_schemas.intents import Answer
from planbus_schemas.outcomes import Cost, RunError
from support.story import Story, step


def test_a_repeated_submission_result_or_timer_changes_nothing():
    s = Story(step("a"), step("b", after=["a"]))
    s.returns("a", 1, cost=Cost(usd=1))
    assert s.submit() == s.returns("a", 2, cost=Cost(usd=1)) == s.fails("a") == []
    assert s.receive("router", m.Tick(at=12345)) == []


def test_the_result_of_a_superseded_attempt_changes_nothing():
    s = Story(step("a"))
    s.is_lost("a")
    assert s.returns(s.calls("a")[0]) == s.is_lost(s.calls("a")[0]) == []


def test_only_a_calls_own_pool_can_complete_it():
    s = Story(step("a", "write"))
    forged = m.Returned(call=s.call("a").id)
    assert s.receive("default:read", forged) == s.receive("client", forged) == []
    s.is_lost("a")
    assert s.receive("default:read", forged) == []


def test_only_the_planner_that_was_asked_can_reply_and_only_to_the_latest_request():
    s = Story(planner=True)
    reply = m.Decided(request=s.consult.request.id, intent=Answer(1))
    assert s.receive("other:@planner", reply) == []
    s.planner_raises()
    s.wait(1)
    assert s.receive("default:@planner", reply) == []


def test_a_withdrawal_changes_nothing_unless_it_is_awaited():
    s = Story(step("a"), step("b", "write"), planner=True)
    assert s.receive("router", m.Withdrawal(withdrawn=[s.call("a").id], started=[s.call("b").id])) == []
    s.fails("a")
    s.returns("b")
    assert s.consulting == "failure"
    assert s.withdrawals_finish(started=["b"]) == []


def test_a_message_for_a_run_that_has_not_begun_changes_nothing():
    assert Story(begin=False).cancel() == []


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"goal": None}, "a goal or a plan"),
        ({"app": "no spaces"}, "app name"),
        ({"limits": {"stepz": 1}}, "stepz"),
        ({"policy": {}}, "this one differs"),
    ],
)
def test_a_bad_submission_fails_its_run_with_the_cause(fields, cause):
    s = Story(begin=False)
    s.environment.policy_refusal = lambda submission: (
        None if submission.policy is None else "this one differs"
    )
    s.receive("client", m.Submit(**{"goal": "a goal"} | fields))
    assert s.ending == ("failed", Code.INVALID_SUBMISSION)
    assert cause in s.report.error.message


def aborted(s):
    bench = s.bench
    error = RunError(Code.INTERNAL, Layer.ROUTER, "boom")
    decision = abort(
        s.run, bench.arrival("client", s.submission), bench.now, bench.policy, s.environment, error
    )
    bench.replay(decision)
    bench.assert_replays()
    return decision.events


@pytest.mark.parametrize("begin", [True, False])
def test_abort_fails_a_run_at_once_whether_or_not_it_has_begun(begin):
    s = Story(step("a", "write"), step("b", "send"), begin=begin)
    aborted(s)
    assert (s.ending, s.asking) == (("failed", Code.INTERNAL), [])
    assert "boom" in s.report.error.message
    assert aborted(s) == []


def test_abort_leaves_no_undo_waiting():
    s = Story(step("a", "write", undo={"tool": "send"}), step("b", "send"))
    s.returns("a")
    s.cancel()
    aborted(s)
    assert (s.ending, s.asking, s.statuses["undo:a"]) == (("failed", Code.INTERNAL), [], "cancelled")


def test_an_illegal_move_names_the_state_and_the_event():
    s = Story(step("a"), step("b"))
    s.returns("a")
    with pytest.raises(IllegalMove, match='step "a" cannot succeed while it is succeeded'):
        apply(s.run, e.StepSucceeded(step="a"), 0)
    with pytest.raises(IllegalMove, match="Continued cannot happen while a run is running"):
        apply(s.run, e.Continued(), 0)
