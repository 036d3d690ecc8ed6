import pytest

from planbus_schemas import events as e
from support.story import Story, step

LOOK = step("look", observe=True)


def problems(s):
    return [(problem.step, problem.kind) for problem in s.last(e.PlanRejected).problems]


def test_a_revision_replaces_what_has_not_started_and_may_use_what_has_finished():
    s = Story(LOOK, step("old", "write", after=["look"]), step("napping", delay=60), planner=True)
    s.returns("look", 7)
    s.plans(step("new", args={"n": "${look}"}), answer=["${look}", "${new}"])
    assert (s.call("new").args, s.report.plan_version, s.state.revisions) == ({"n": 7}, 2, 1)
    s.returns("new", 8)
    assert (s.ending, list(s.statuses)) == (("succeeded", [7, 8]), ["look", "new"])


def test_repeating_a_step_unchanged_keeps_it_and_the_log_holds_only_the_difference():
    s = Story(LOOK, step("slow"), step("napping", delay=60), planner=True)
    s.wait(50)
    s.returns("look")
    s.plans(LOOK, step("slow", why="a new reason"), step("napping", delay=60), step("new", after=["slow"]))
    s.wait(10)
    assert [call.step for _, call in s.sent] == ["look", "slow", "napping"]
    assert [each.id for each in s.last(e.PlanAccepted).steps] == ["new"]


@pytest.mark.parametrize("name", ["look", "slow", "unsure", "asking"])
def test_changing_a_step_that_has_started_rejects_the_plan(name):
    s = Story(LOOK, step("slow"), step("unsure", "write"), step("asking", "put"), planner=True)
    s.is_lost("unsure")
    s.asks("asking")
    s.returns("look")
    s.plans(step(name, "cache"))
    assert (problems(s), s.report.plan_version) == ([(name, "changed_step")], 1)


def test_a_failed_step_may_be_redefined_and_its_dependents_wait_for_the_new_one():
    user = step("b", args={"a": "${a}"})
    s = Story(step("a", "write"), user, planner=True)
    s.fails("a")
    s.plans(step("a", "write"), user)
    assert s.in_flight == ["a"]
    assert len({call.idempotency_key for call in s.calls("a")}) == 2
    s.returns("a", "second")
    assert s.call("b").args == {"a": "second"}


def test_a_plan_may_not_refer_to_a_failed_step_that_it_does_not_redefine():
    s = Story(step("a"), user := step("b", args={"a": "${a}"}), planner=True)
    s.fails("a")
    s.plans(user)
    assert (s.consulting, s.in_flight) == ("rejected", [])


def test_what_counted_on_an_optional_steps_null_waits_for_its_redefinition():
    user = step("b", args={"a": "${a}"})
    s = Story(step("a", optional=True, observe=True), user, planner=True)
    s.fails("a")
    s.plans(step("a", "cache"), user)
    assert s.in_flight == ["a"]
    s.returns("a", 1)
    assert s.call("b").args == {"a": 1}


def test_a_running_step_that_is_left_out_is_still_waited_for_and_its_failure_reaches_the_planner():
    s = Story(LOOK, step("slow"), planner=True)
    s.returns("look")
    s.plans(LOOK, answer="done")
    assert s.report.status == "running"
    s.fails("slow")
    assert s.consulting == "failure"


def test_a_step_that_one_version_leaves_out_and_the_next_lists_is_not_redone():
    s = Story(LOOK, planner=True)
    s.returns("look", 1)
    s.plans(step("b"))
    s.returns("b")
    s.plans(LOOK, answer="${look}")
    assert (s.ending, len(s.calls("look")), s.state.plan.steps[0].id) == (("succeeded", 1), 1, "look")
