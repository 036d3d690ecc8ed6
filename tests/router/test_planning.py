import pytest

from planbus.policy.policy import Policy
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.codes import Code
from planbus_schemas.intents import Answer, Ask, Continue, Unusable
from planbus_schemas.outcomes import Cost, Work
from planbus_schemas.tools import ToolSpec
from support.story import Story, step


def test_a_goal_goes_to_the_planner_and_a_plan_with_no_answer_comes_back_to_it():
    s = Story(planner=True, input={"n": 1})
    assert (s.report.status, s.consulting, s.state.goal, s.state.input) == (
        "planning",
        "start",
        "a goal",
        {"n": 1},
    )
    s.plans(step("a"))
    s.returns("a", 5)
    assert (s.consulting, s.state.results, s.state.revisions) == ("finished", {"a": 5}, 0)
    s.decides(Answer(5, based_on=["a"]))
    assert s.ending == ("succeeded", 5)


def test_continue_ends_a_finished_plan_and_cannot_stand_for_a_first_one():
    s = Story(step("a"), planner=True)
    s.returns("a")
    s.decides(Continue())
    assert s.ending == ("succeeded", None)
    s = Story(planner=True)
    s.decides(Continue())
    assert s.ending == ("failed", Code.NO_PROGRESS)


@pytest.mark.parametrize(
    ("fields", "policy", "replan", "reason", "rule"),
    [
        ({"observe": True}, None, None, "observation", "observe"),
        ({}, {"rules": [{"tool": "read", "observe": "always"}]}, None, "observation", "rules[0].observe"),
        ({}, None, "there are two", "replan", "ctx.replan"),
    ],
)
def test_the_planner_sees_a_result_before_its_dependents_start(fields, policy, replan, reason, rule):
    s = Story(step("a", **fields), step("b", "write", {"a": "${a}"}), planner=True, policy=policy)
    s.returns("a", 1, replan=replan)
    assert (s.consulting, s.last(e.Reconsidering).rule, s.in_flight) == (reason, rule, [])
    assert (s.state.results, s.state.triggers[0].message) == ({"a": 1}, replan or "")
    s.decides(Continue())
    assert (s.in_flight, s.report.plan_version) == (["b"], 1)


def test_observe_holds_the_answer_too_unless_there_is_no_planner():
    for planner, status in [(True, "planning"), (False, "succeeded")]:
        s = Story(step("a", observe=True), answer="${a}", planner=planner)
        s.returns("a", 1, replan="look")
        assert s.report.status == status


def test_the_failure_of_an_observed_optional_step_is_seen_and_may_be_passed_over():
    s = Story(step("a", optional=True, observe=True), step("b", after=["a"]), planner=True)
    s.fails("a")
    assert (s.consulting, s.in_flight) == ("observation", [])
    s.decides(Continue())
    assert s.in_flight == ["b"]


def test_a_contradiction_goes_to_the_planner_with_the_unwanted_value():
    s = Story(step("a", expect={"minItems": 1}), planner=True)
    s.returns("a", [])
    assert (s.consulting, s.state.unexpected, s.state.results) == ("contradiction", {"a": []}, {})


def test_queued_side_effects_are_withdrawn_before_the_planner_is_asked_and_sent_again_after():
    s = Story(
        step("a", observe=True), step("r"), step("queued", "write"), step("begun", "write"), planner=True
    )
    s.returns("a")
    assert s.consulting is None
    s.withdrawals_finish(started=["begun"])
    assert (s.consulting, s.in_flight, s.state.statuses["queued"]) == (
        "observation",
        ["r", "begun"],
        "pending",
    )
    s.decides(Continue())
    first, again = s.calls("queued")
    assert (again.attempt, again.idempotency_key) == (1, first.idempotency_key)
    assert again.id != first.id


def test_nothing_starts_while_the_planner_thinks():
    s = Story(step("a", observe=True), step("b"), step("c", after=["b"]), step("d", "send"), planner=True)
    s.returns("a")
    s.returns("b")
    s.approve("d")
    assert s.in_flight == []
    s.decides(Continue())
    assert sorted(s.in_flight) == ["c", "d"]


@pytest.mark.parametrize("intent", [Continue(), Answer("all is well")])
def test_an_intent_made_before_a_newer_trigger_is_discarded(intent):
    s = Story(step("a", observe=True), step("b"), planner=True)
    s.returns("a")
    s.fails("b")
    s.decides(intent)
    assert (len(s.all(e.IntentOutdated)), s.consulting) == (1, "failure")


def test_an_answer_drops_what_has_not_started_and_waits_for_what_has():
    s = Story(step("a", observe=True), step("b"), step("c", "send"), planner=True)
    s.returns("a")
    s.decides(Answer("enough"))
    assert (s.report.status, s.statuses["c"], s.asking) == ("running", "cancelled", [])
    s.returns("b")
    assert s.ending == ("succeeded", "enough")


def test_a_planners_question_parks_the_run_until_an_answer_fits():
    s = Story(planner=True)
    s.decides(Ask("how many?", {"type": "integer"}))
    assert (s.report.status, s.asking) == ("waiting", [("clarification", None)])
    assert s.answer(None, "three") == s.approve() == []
    s.answer(None, 3)
    assert (s.consulting, s.state.answers) == ("answered", [3])
    assert [each.content for each in s.state.messages] == ["a goal", "how many?", "3"]


def test_a_question_with_an_unusable_schema_goes_back_to_the_planner():
    s = Story(planner=True)
    s.decides(Ask("how many?", {"type": "nonsense"}))
    assert (s.consulting, s.asking) == ("rejected", [])


def test_a_question_does_not_make_the_planner_forget_a_failure():
    s = Story(step("a"), planner=True)
    s.fails("a")
    s.decides(Ask("go on?"))
    s.answer(None, "yes")
    s.decides(Continue())
    assert s.ending == ("failed", Code.TOOL_ERROR)


def test_a_planner_that_raises_is_tried_again_and_then_fails_the_run():
    s = Story(planner=True)
    for _ in range(3):
        s.planner_raises()
        s.wait(1)
    assert (s.ending, len(s.all(e.Consulted))) == (("failed", Code.PLANNER_ERROR), 3)


def test_a_rejected_plan_gets_all_its_problems_and_bounded_repair():
    s = Story(planner=True, policy={"repairs": 1})
    s.plans(step("a", "raed"), step("b", after=["nowhere"]))
    assert (s.consulting, [t.step for t in s.state.triggers if t.reason == "rejected"]) == (
        "rejected",
        ["a", "b"],
    )
    s.plans(step("a", after=["a"]))
    assert (s.ending, s.last(e.RunStopping).rule, s.sent) == (("failed", Code.INVALID_PLAN), "repairs", [])


def test_a_submitted_plan_that_is_invalid_is_not_handed_to_the_planner():
    s = Story(step("a", after=["a"]), planner=True)
    assert (s.ending, s.consult) == (("failed", Code.INVALID_PLAN), None)


@pytest.mark.parametrize(
    ("policy", "tools"), [(None, ["read"]), ({"allowed_tools": ["re*"]}, ["read", "write"])]
)
def test_a_run_uses_only_the_tools_that_both_policy_and_submission_allow(policy, tools):
    s = Story(step("a", fallbacks=[{"tool": "write"}]), policy=policy, tools=tools)
    assert [problem.kind for problem in s.last(e.PlanRejected).problems] == ["not_allowed"]


def test_a_tool_that_the_policy_withdraws_is_denied_in_an_accepted_plan():
    s = Story(step("a"), step("b", "write", after=["a"]))
    s.bench.policy = Policy.parse({"allowed_tools": ["read"]})
    s.returns("a")
    assert (s.ending, len(s.sent)) == (("failed", Code.DENIED), 1)
    assert "allowed_tools" in s.report.error.message


@pytest.mark.parametrize("appears", [True, False])
def test_a_first_plan_gives_a_tool_a_few_seconds_to_appear(appears):
    s = Story(step("a", "late"))
    s.wait(1)
    if appears:
        s.environment.pools["default:late"] = ToolSpec(name="late", effect="read")
    s.wait(3)
    assert (s.in_flight, s.report.status) == ((["a"], "running") if appears else ([], "failed"))


def test_checks_see_every_plan_and_revision_before_it_runs():
    s = Story(step("a"), planner=True, checks=True)
    assert s.sent == []
    s.checks()
    s.fails("a")
    s.plans(step("b", "write"))
    s.checks("no writes")
    assert (s.consulting, s.state.triggers[-1].message, s.calls("b")) == ("rejected", "no writes", [])
    s.plans(step("c"))
    s.checks()
    assert (s.in_flight, s.report.plan_version) == (["c"], 2)


def test_checks_that_keep_raising_let_no_plan_through():
    s = Story(step("a"), checks=True, policy={"retries": {"attempts": 2}})
    s.planner_raises()
    s.wait(1)
    s.decides(Continue())
    assert (s.ending, s.sent) == (("failed", Code.PLANNER_ERROR), [])


@pytest.mark.parametrize("checks_vanish", [False, True])
def test_a_failure_during_the_checks_outdates_the_revision(checks_vanish):
    s = Story(step("a", observe=True), step("b"), planner=True, checks=True)
    s.checks()
    s.returns("a")
    s.plans(step("c"), answer="done")
    s.fails("b")
    if checks_vanish:
        s.planner_raises()
        del s.environment.pools["default:@check"]
        s.wait(1)
    else:
        s.checks()
    assert (s.consulting, s.report.plan_version) == ("failure", 1)


def test_a_plan_that_waited_in_vain_for_its_tool_goes_back_to_the_planner():
    s = Story(planner=True)
    s.plans(step("a", "late"))
    s.wait(4)
    assert s.consulting == "rejected"
    assert "@planner" not in s.state.triggers[-1].message


def test_a_run_that_is_only_to_plan_answers_with_its_first_valid_plan_and_calls_nothing():
    s = Story(planner=True, plan_only=True)
    s.plans(step("a", "write", after=["a"]))
    assert s.consulting == "rejected"
    s.plans(step("a", "write"))
    assert s.ending == ("succeeded", {"goal": "a goal", "steps": [{"id": "a", "tool": "write"}]})
    assert s.sent == []


def test_an_unusable_reply_is_shown_to_the_planner_and_repaired_a_bounded_number_of_times():
    s = Story(planner=True, policy={"repairs": 1})
    s.decides(Unusable('{"steps": [', ["the reply was cut short"]))
    assert s.state.rejected["text"] == '{"steps": ['
    assert s.state.triggers[-1].message == "the reply was cut short"
    s.decides(Unusable("no", []))
    assert s.ending == ("failed", Code.INVALID_PLAN)


def test_a_rejected_plan_is_forgotten_once_another_is_accepted():
    s = Story(planner=True)
    s.plans(step("a", after=["a"]))
    assert s.state.rejected["plan"]["steps"][0]["after"] == ["a"]
    s.plans(step("a"))
    assert s.state.rejected is None


def test_a_planner_that_cannot_be_helped_is_not_asked_again_and_its_cost_counts():
    s = Story(planner=True)
    s._planner_reply(m.Stumbled, message="the key is refused", final=True, cost=Cost(0.5, 7))
    assert (s.ending, s.run.usage.spent) == (("failed", Code.PLANNER_ERROR), Cost(0.5, 7))


def test_a_planner_is_asked_again_no_sooner_than_it_says():
    s = Story(planner=True)
    s._planner_reply(m.Stumbled, message="too many requests", retry_after=40)
    s.wait(39)
    assert len(s.all(e.Consulted)) == 1
    s.wait(2)
    assert len(s.all(e.Consulted)) == 2


@pytest.mark.parametrize(("tier", "model"), [("free", "openai:small"), ("paid", "openai:large")])
def test_policy_picks_the_planning_model_by_principal(tier, model):
    free = {"principal": {"tier": "free"}, "planning_model": "openai:small"}
    s = Story(
        planner=True, policy={"planning_model": "openai:large", "rules": [free]}, principal={"tier": tier}
    )
    assert s.last(e.Consulted).model == model


def test_the_planner_is_offered_only_the_tools_that_the_run_may_use():
    s = Story(planner=True, policy={"allowed_tools": ["c*", "read"]}, tools=["cache", "read", "send"])
    assert sorted(s.state.tools) == ["cache", "read"]


def test_the_log_keeps_who_worked_on_a_call_and_for_how_long():
    s = Story(step("a"))
    s.returns("a", 1, work=Work("executor-1", 5.0, 0.25))
    assert (s.last(e.Worked).request, s.last(e.Worked).work) == (
        s.call("a").id,
        Work("executor-1", 5.0, 0.25),
    )
