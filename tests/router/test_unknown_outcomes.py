import pytest

from planbus_schemas import events as e
from planbus_schemas.codes import Code
from planbus_schemas.outcomes import Cost
from support.story import Story, step

GUARDED = step("a", "write", optional=True, fallbacks=[{"tool": "put"}])
ASKED = [("unknown_outcome", "a")]


@pytest.mark.parametrize("code", [Code.LOST, Code.TIMEOUT, Code.CRASHED])
def test_an_uncertain_call_is_not_repeated_and_not_passed_over(code):
    s = Story(GUARDED, planner=True)
    s.fails("a", code, "maybe")
    s.wait(86_400)
    assert (s.report.status, s.statuses["a"], s.asking, len(s.sent)) == ("waiting", "unknown", ASKED, 1)


def test_an_interrupted_once_is_unknown_even_in_an_idempotent_tool():
    s = Story(step("a", "put"))
    s.fails("a", Code.UNKNOWN_OUTCOME, "maybe")
    assert s.asking == ASKED


def test_a_late_result_closes_the_question():
    s = Story(GUARDED, answer="${a}")
    s.is_lost("a")
    s.returns("a", "done", cost=Cost(usd=1))
    assert (s.ending, s.asking, s.report.cost.usd) == (("succeeded", "done"), [], 1)


def test_a_late_failure_frees_the_fallback_and_a_late_question_is_asked():
    s = Story(GUARDED, step("b", "erase"))
    s.is_lost("a")
    s.is_lost("b")
    s.fails("a")
    s.asks("b")
    assert (s.call("a").tool, s.asking) == ("put", [("clarification", "b")])


def test_a_late_crash_is_recorded_and_resolves_nothing():
    s = Story(GUARDED)
    s.times_out("a", "running")
    assert s.is_lost("a") == []
    s.fails("a", Code.CRASHED, "maybe")
    assert (len(s.all(e.LateResult)), s.asking) == (1, ASKED)


def test_a_repeat_of_the_report_that_made_the_outcome_unknown_is_no_late_result():
    s = Story(GUARDED)
    s.fails("a", Code.CRASHED, "maybe", cost=Cost(usd=1))
    assert s.fails("a", Code.CRASHED, "maybe", cost=Cost(usd=1)) == []


@pytest.mark.parametrize(
    ("response", "value"), [("succeeded", None), ({"outcome": "succeeded", "value": 7}, 7)]
)
def test_a_person_may_say_that_it_succeeded(response, value):
    s = Story(GUARDED, answer=["${a}"])
    s.is_lost("a")
    assert s.answer("a", "perhaps") == s.approve("a") == []
    s.answer("a", response)
    assert (s.ending, s.last(e.QuestionClosed).by) == (("succeeded", [value]), "ann")


@pytest.mark.parametrize(
    ("response", "tool", "kind"), [("retry", "write", e.Retrying), ("failed", "put", e.FellBack)]
)
def test_a_person_may_have_it_tried_again_or_say_that_it_failed(response, tool, kind):
    s = Story(GUARDED)
    s.is_lost("a")
    s.answer("a", response)
    assert (s.call("a").tool, s.call("a").attempt, s.call("a").cleared) == (tool, 2, 1)
    assert "the word of ann" in s.last(kind).rule


def test_policy_may_retry_until_the_attempts_are_used_up_and_then_asks():
    s = Story(GUARDED, policy={"on_unknown": "retry"})
    for _ in range(3):
        s.is_lost("a")
        s.wait(1)
    assert (len(s.sent), s.last(e.Retrying).rule, s.asking) == (3, "on_unknown", ASKED)


def test_a_late_result_saves_a_step_from_its_retry():
    s = Story(GUARDED, answer="${a}", policy={"on_unknown": "retry"})
    s.is_lost("a")
    s.returns("a", "done")
    assert (s.ending, len(s.sent)) == (("succeeded", "done"), 1)


def test_policy_may_assume_failure_and_the_true_result_is_still_recorded():
    s = Story(GUARDED, policy={"on_unknown": "assume_failed"})
    s.is_lost("a")
    s.returns(s.calls("a")[0], "it worked")
    assert (s.call("a").tool, s.in_flight, s.last(e.LateResult).result.value) == ("put", ["a"], "it worked")


def test_policy_may_fail_the_run_and_the_step_stays_unknown():
    s = Story(GUARDED, planner=True, policy={"on_unknown": "fail"})
    s.is_lost("a")
    assert (s.ending, s.statuses["a"]) == (("failed", Code.UNKNOWN_OUTCOME), "unknown")


def test_the_tools_settle_may_find_the_result():
    s = Story(step("a", "charge"), answer="${a}")
    s.is_lost("a")
    call, check = s.calls("a")
    assert (check.settle, check.idempotency_key, s.asking) == (True, call.idempotency_key, [])
    s.returns(check, "receipt")
    assert (s.ending, s.report.steps["a"].attempts) == (("succeeded", "receipt"), 1)


def test_a_call_that_settle_says_never_happened_is_retried():
    s = Story(step("a", "charge"))
    s.is_lost("a")
    s.fails("a")
    assert [call.settle for call in s.calls("a")] == [False, True, False]


@pytest.mark.parametrize(("state", "code"), [("running", Code.TOOL_ERROR), ("maybe", Code.CRASHED)])
def test_a_person_is_asked_if_settle_crashes_or_the_call_may_yet_take_effect(state, code):
    s = Story(step("a", "charge"))
    s.times_out("a", state)
    s.fails("a", code)
    assert (s.asking, len(s.sent)) == (ASKED, 2)


def test_a_person_is_asked_if_no_executor_serves_settle():
    s = Story(step("a", "charge"))
    s.environment.absent.add("default:charge")
    s.is_lost("a")
    s.wait(30)
    s.withdrawals_finish()
    assert s.asking == ASKED


def test_a_late_result_supersedes_settle():
    s = Story(step("a", "charge"), step("b"))
    s.is_lost("a")
    call, check = s.calls("a")
    s.returns(call, "receipt")
    assert s.fails(check) == []
    assert s.statuses["a"] == "succeeded"


def test_a_settle_that_was_given_up_is_ignored_and_the_late_result_still_counts():
    s = Story(step("a", "charge"), answer="${a}")
    s.is_lost("a")
    call, check = s.calls("a")
    s.fails(check, Code.LOST, "maybe")
    assert (s.returns(check, "found"), s.asking) == ([], ASKED)
    s.returns(call, "receipt")
    assert s.ending == ("succeeded", "receipt")


def test_an_unknown_outcome_holds_back_calls_to_that_tool_alone():
    later = [step(name, tool, after=["r"]) for name, tool in [("new", "write"), ("other", "erase")]]
    s = Story(step("a", "write"), step("b", "write"), step("queued", "write"), step("r"), *later)
    s.is_lost("a")
    s.withdrawals_finish(started=["b"])
    s.returns("r")
    s.is_lost("b")
    s.answer("a", "succeeded")
    assert s.in_flight == ["other"]
    s.answer("b", "succeeded")
    assert s.in_flight == ["other", "queued", "new"]


def test_holding_back_a_long_queue_costs_one_event():
    s = Story(step("f", "write", for_each=list(range(30))))
    s.is_lost("f[0]")
    s.withdrawals_finish()
    assert (s.in_flight, len(s.all(e.StepHeld))) == ([], 1)
