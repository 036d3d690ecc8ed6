import pytest

from planbus.router.core import dispatch
from planbus_schemas import events as e
from planbus_schemas.codes import Code
from support.story import Story, step


def test_a_fast_branch_does_not_wait_for_a_slow_one_and_the_join_runs_once():
    s = Story(
        step("join", args={"all": ["${second}", "${slow}"]}),
        step("second", args={"n": "${first.n}"}),
        step("slow"),
        step("first"),
        answer={"sum": "${join}", "text": "got ${join}"},
    )
    assert s.in_flight == ["slow", "first"]
    s.returns("first", {"n": 1})
    assert (s.in_flight, s.call("second").args) == (["slow", "second"], {"n": 1})
    s.returns("second", 2)
    assert s.in_flight == ["slow"]
    s.returns("slow", 3)
    assert [call.args for call in s.calls("join")] == [{"all": [2, 3]}]
    s.returns("join", 5)
    assert s.ending == ("succeeded", {"sum": 5, "text": "got 5"})


def test_after_orders_steps_and_with_no_planner_and_no_answer_the_answer_is_null():
    s = Story(step("b", after=["a"]), step("a"))
    assert s.in_flight == ["a"]
    s.returns("a", 1)
    s.returns("b", 2)
    assert s.ending == ("succeeded", None)


def test_text_in_a_result_or_an_input_is_never_a_reference():
    args = {"x": "${a}", "y": "${input.y}", "z": "$${a}"}
    s = Story(step("a"), step("b", args=args), input={"y": "${a}"}, principal={"user": "ann"})
    s.returns("a", "${input.y}")
    assert s.call("b").args == {"x": "${input.y}", "y": "${a}", "z": "${a}"}
    assert s.call("b").principal == {"user": "ann"}


def test_a_reference_that_leads_nowhere_fails_the_step_with_no_call():
    s = Story(step("a"), step("b", args={"x": "${a.missing}"}))
    s.returns("a", {})
    assert (s.ending, s.calls("b")) == (("failed", Code.BAD_REFERENCE), [])


def test_an_answer_that_cannot_be_filled_in_is_no_success():
    s = Story(step("a"), answer="${a.missing}")
    s.returns("a", {})
    assert s.ending == ("failed", Code.BAD_REFERENCE)


def test_resolved_arguments_are_held_to_the_tools_schema():
    s = Story(step("a"), step("b", "write", {"n": "${a}"}), begin=False)
    s.redeploy("write", args={"type": "object", "properties": {"n": {"type": "integer"}}})
    s.submit()
    s.returns("a", "seven")
    assert (s.ending, s.calls("b")) == (("failed", Code.INVALID_ARGUMENTS), [])


def test_a_delay_starts_when_dependencies_are_met_and_a_retry_does_not_repeat_it():
    s = Story(step("a"), step("b", after=["a"], delay=60))
    s.wait(100)
    s.returns("a")
    s.wait(59)
    assert (s.statuses["b"], s.in_flight, s.report.status) == ("delayed", [], "running")
    s.wait(1)
    s.is_lost("b")
    assert [call.sent_at for call in s.calls("b")] == [160, 160]


def test_a_failure_holds_back_what_a_result_in_the_same_turn_would_start():
    s = Story(step("a"), step("b"), step("c", "write", after=["a"]))
    with s.at_once():
        s.returns("a")
        s.fails("b")
    assert (s.ending, s.calls("c")) == (("failed", Code.TOOL_ERROR), [])


def test_a_full_window_holds_up_no_other_tool_and_no_delay(monkeypatch):
    monkeypatch.setattr(dispatch, "WINDOW", 2)
    s = Story(step("a"), step("b"), step("c"), step("d", delay=5), step("other", "cache"))
    assert (s.in_flight, s.statuses["d"]) == (["a", "b", "other"], "delayed")
    s.returns("b")
    assert s.in_flight == ["a", "other", "c"]


def test_a_run_calls_only_so_many_tools_at_once(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_POOLS", 2)
    s = Story(
        step("a"), step("b", "cache"), step("c", "put"), step("d", after=["a"]), step("e"), step("f", delay=5)
    )
    assert (sorted(s.in_flight), s.statuses["f"]) == (["a", "b", "e"], "delayed")
    s.returns("a")
    assert sorted(s.in_flight) == ["b", "d", "e"]
    s.returns("b")
    assert sorted(s.in_flight) == ["c", "d", "e"]


def test_a_call_carries_its_tools_rate_and_concurrency():
    s = Story(
        step("a"), step("b", "cache"), policy={"rules": [{"tool": "read", "rate": 5, "concurrency": 2}]}
    )
    assert [(event.rate, event.concurrency) for event in s.all(e.Dispatched)] == [(5, 2), (None, None)]
    assert (s.call("a").rate, s.call("b").rate) == (5, None)


def test_a_plan_that_cannot_meet_a_prerequisite_is_rejected():
    s = Story(step("a"), step("b", "commit"))
    assert (s.ending, s.sent) == (("failed", Code.INVALID_PLAN), [])


@pytest.mark.parametrize("met", [True, False])
def test_a_prerequisite_must_have_succeeded(met):
    s = Story(step("a", optional=True), step("b", "commit", after=["a"]))
    s.returns("a") if met else s.fails("a")
    assert (s.in_flight, s.ending) == (
        (["b"], ("running", None)) if met else ([], ("failed", Code.PREREQUISITE))
    )
