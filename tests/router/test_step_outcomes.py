import pytest

from planbus_schemas import events as e
from planbus_schemas.codes import Code
from planbus_schemas.intents import Answer, Continue, GiveUp
from support.story import Story, step

STEADY = {"retries": {"attempts": 2, "backoff": 1, "jitter": 0}}


def test_a_failure_meets_retries_then_fallbacks_then_the_planner_each_under_a_named_rule():
    s = Story(step("quote", fallbacks=[{"tool": "cache"}]), planner=True, policy=STEADY)
    s.times_out("quote")
    s.wait(1)
    s.times_out("quote")
    s.fails("quote")
    s.decides(GiveUp("no quote"))
    assert s.transcript.splitlines() == [
        "plan 1   quote: read",
        "  call quote#1: read",
        "> quote#1 timed out",
        "  retry quote in 1s: retries",
        "  call quote#2: read",
        "> quote#2 timed out",
        "  fall back to cache in quote: fallbacks[0] (retries: attempts used up)",
        "  call quote#3: cache",
        "> quote#3 failed: it broke",
        "  fail quote (tool_error): not retried",
        "  consult the planner: failure of quote",
        "> planner gave up: no quote",
        "  stop (gave_up): planner",
        "failed: The planner gave up: no quote",
    ]
    first, retry, fallback = (call.idempotency_key for call in s.calls("quote"))
    assert first == retry != fallback


def test_back_off_doubles_up_to_its_cap_under_the_first_rule_that_matches():
    retries = {"attempts": 5, "backoff": 1, "max_backoff": 5, "jitter": 0}
    s = Story(step("a"), policy={"rules": [{"tool": "cache", **STEADY}, {"tool": "re*", "retries": retries}]})
    for pause in (1, 2, 4, 5, 0):
        s.fails("a", Code.RETRY)
        s.wait(pause)
    assert [call.sent_at for call in s.calls("a")] == [0, 1, 3, 7, 12]
    assert {event.rule for event in s.all(e.Retrying)} == {"rules[1].retries"}
    assert (s.ending, s.report.error.layer) == (("failed", Code.RETRY), "executor")


def test_jitter_spreads_steps_that_fail_together():
    s = Story(*(step(name) for name in "abc"), policy={"retries": {"backoff": 10, "jitter": 0.5}})
    for name in "abc":
        s.fails(name, Code.RETRY)
    times = {event.at for event in s.all(e.Retrying)}
    assert len(times) == 3
    assert 5 <= min(times) < max(times) <= 10


def test_a_tool_that_says_when_to_retry_is_heeded_and_no_call_is_out_meanwhile():
    s = Story(step("a", "write"))
    s.fails("a", Code.RETRY, retry_after=120)
    s.wait(119)
    assert s.in_flight == []
    s.wait(1)
    assert s.call("a").attempt == 2


@pytest.mark.parametrize("code", [Code.TOOL_ERROR, Code.NOT_GRANTED, Code.INVALID_RESULT, Code.TOO_LARGE])
def test_a_failure_that_would_only_repeat_is_not_retried(code):
    s = Story(step("a"))
    s.fails("a", code)
    assert (s.ending, len(s.sent)) == (("failed", code), 1)


def test_a_lost_idempotent_write_is_retried_at_once_with_the_same_key():
    s = Story(step("a", "put"))
    s.is_lost("a")
    first, second = s.calls("a")
    assert (second.idempotency_key, second.attempt) == (first.idempotency_key, 2)


def test_each_fallback_has_its_own_retries_and_optional_comes_after_the_last():
    fallbacks = [{"tool": "cache"}, {"tool": "put"}]
    s = Story(step("a", optional=True, fallbacks=fallbacks), step("b", args={"a": "${a}"}), planner=True)
    for _ in range(9):
        s.fails("a", Code.RETRY)
        s.wait(1)
    assert [call.tool for call in s.calls("a")] == ["read"] * 3 + ["cache"] * 3 + ["put"] * 3
    assert (s.call("b").args, s.consulting, s.state.failures["a"].code) == ({"a": None}, None, Code.RETRY)
    assert s.last(e.StepFailed).rule == "optional (default retries: attempts used up)"


def test_optional_and_fallbacks_never_hide_a_contradiction():
    s = Story(step("a", expect={"minItems": 1}, optional=True, fallbacks=[{"tool": "cache"}]))
    s.returns("a", [])
    assert (s.ending, s.last(e.StepFailed).rule) == (("failed", Code.CONTRADICTION), "expect")


def test_optional_and_fallbacks_never_pass_over_an_effect_with_an_unusable_result():
    s = Story(step("a", "write", optional=True, fallbacks=[{"tool": "put"}]))
    s.fails("a", Code.INVALID_RESULT, "yes")
    assert (s.ending, len(s.sent)) == (("failed", Code.INVALID_RESULT), 1)


def test_a_failure_waits_for_running_side_effects_but_not_for_reads():
    s = Story(step("a"), step("b"), step("c", "write"))
    s.fails("a")
    s.withdrawals_finish(started=["b", "c"])
    assert (s.report.status, s.report.stopping) == ("running", True)
    s.returns("c")
    assert s.ending == ("failed", Code.TOOL_ERROR)
    assert s.statuses == {"a": "failed", "b": "running", "c": "succeeded"}


def test_continue_cannot_clear_a_failure():
    s = Story(step("a"), answer="done", planner=True)
    s.fails("a")
    s.decides(Continue())
    assert (s.ending, s.report.error.step) == (("failed", Code.TOOL_ERROR), "a")


def test_a_planner_may_answer_after_a_failure_but_not_on_its_strength():
    s = Story(step("a"), step("b", after=["a"]), planner=True)
    s.fails("a")
    s.decides(Answer("it worked", based_on=["a"]))
    assert s.consulting == "rejected"
    s.decides(Answer("it cannot be done"))
    assert (s.ending, s.statuses) == (("succeeded", "it cannot be done"), {"a": "failed", "b": "cancelled"})


@pytest.mark.parametrize("names", ["aaa", "bcd"])
def test_a_planner_that_keeps_offering_a_failed_call_is_stopped_under_any_id(names):
    s = Story(step("a"), planner=True)
    s.fails("a")
    for name in names:
        s.plans(step(name))
        s.fails(name)
    assert (s.ending, s.last(e.RunStopping).rule) == (("failed", Code.NO_PROGRESS), "default repeats")
    assert "same call 4 times" in s.report.error.message


def test_trying_other_arguments_is_progress():
    s = Story(step("a"), planner=True, policy={"repeats": 2})
    for number in range(5):
        s.fails("a")
        s.plans(step("a", args={"n": number}))
    assert s.in_flight == ["a"]


def test_a_finished_plan_offered_again_is_no_progress():
    s = Story(step("a"), planner=True)
    s.returns("a")
    s.plans(step("a"))
    assert s.ending == ("failed", Code.NO_PROGRESS)
