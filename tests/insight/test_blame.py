"""For a fault seeded in each layer, `explain` names that layer."""

import pytest

from insight.logs import assert_sound, drawn, explain_text, explained, stored, thought, timeline_of, work
from planbus_schemas import messages as m
from planbus_schemas.codes import Code
from planbus_schemas.intents import Answer, GiveUp, Propose
from planbus_schemas.outcomes import Cost
from support.story import Story, plan, step


def blame(story, of="failure", **options):
    found = explained(story, **options)
    assert_sound(timeline_of(story.bench.records), found)
    finding = getattr(found, of)
    assert finding.advice
    return finding.layer, finding.cause, finding.step


def delay(story, **options):
    return blame(story, "delay", **options)


# Failures.


def test_a_broken_tool_is_the_executors_fault():
    story = Story(step("a"), step("b", args={"path": "x.txt"}))
    story.returns("a")
    story.fails("b", **work(story, 0.1))
    assert blame(story) == ("executor", "tool_error", "b")
    assert explained(story).failure.evidence == [
        "In this run read failed once (1 tool_error) on executor-1, and succeeded once.",
        'Plan v1 gave it {"path": "x.txt"}.',
    ]


@pytest.mark.parametrize("last_error", ["gave_up", "budget_exceeded", "no_progress"])
def test_a_planner_that_cannot_get_round_a_broken_tool_is_not_to_blame(last_error):
    story = Story(planner=True, policy={"limits": {"replans": 2}, "repeats": 3})
    for turn in range(4):
        if story.consulting and turn and last_error == "gave_up":
            story.decides(GiveUp("nothing works"))
        elif story.consulting:
            story.plans(step("a", args={"n": 0 if last_error == "no_progress" else turn}))
        if story.in_flight:
            story.fails("a")
    assert story.ending == ("failed", last_error)
    assert blame(story) == ("executor", "tool_error", "a")
    assert f"Last error  {last_error}" in explain_text(story)


def test_a_planner_that_gives_up_after_a_failure_was_fixed_is_to_blame():
    story = Story(step("a"), planner=True)
    story.fails("a")
    story.plans(step("b", "cache"))
    story.returns("b")
    story.decides(GiveUp("I am lost"))
    assert blame(story) == ("planner", "gave_up", None)


def test_a_planner_that_crashes_on_a_tools_failure_is_to_blame_and_the_failure_is_named():
    story = Story(step("a"), planner=True, policy={"retries": {"attempts": 1}})
    story.fails("a")
    story.planner_raises()
    assert blame(story) == ("planner", "planner_error", None)
    assert 'consulted because "a" (read) failed' in explained(story).failure.evidence[-1]


def test_a_planner_that_revises_for_ever_is_to_blame_for_the_limit():
    story = Story(step("a"), planner=True, policy={"limits": {"replans": 0}})
    story.returns("a")
    story.plans(step("b"))
    assert blame(story) == ("planner", "budget_exceeded", None)


def test_an_invalid_plan_lies_in_the_planners_layer_but_not_with_a_planner_that_never_saw_it():
    story = Story(step("a", "raed"))
    story.wait(10)
    assert blame(story) == ("planner", "invalid_plan", None)
    assert delay(story) == ("planner", "unknown_tool", None)
    assert {explained(story).failure.who, explained(story).delay.who} == {"the submitted plan"}


def test_arguments_that_turn_out_wrong_at_run_time_are_the_planners_fault():
    story = Story(step("a", optional=True), step("b", "cache", {"n": "${a}"}))
    story.redeploy("cache", args={"properties": {"n": {"type": "integer"}}})
    story.fails("a")
    assert blame(story) == ("planner", "invalid_arguments", "b")
    assert 'optional step: "a" (read) failed' in explained(story).failure.evidence[-1]


def test_a_broken_expectation_is_the_planners_and_shows_the_result():
    story = Story(step("a", expect={"type": "array", "minItems": 1}))
    story.returns("a", [])
    assert blame(story) == ("planner", "contradiction", "a")
    assert "The call itself succeeded, and returned []." in explained(story).failure.evidence


def test_a_denial_is_the_routers_or_the_persons_who_gave_it():
    by_policy = Story(step("a", "send"), planner=True, policy={"rules": [{"tool": "send", "review": "deny"}]})
    by_policy.decides(GiveUp("not allowed"))
    assert blame(by_policy) == ("router", "denied", "a")
    assert "rules[0].review" in explained(by_policy).failure.summary
    by_ann = Story(step("a", "send"))
    by_ann.deny("a")
    assert blame(by_ann) == ("person", "denied", "a")
    unheeded = Story(step("a", "send"), policy={"approval_expires": 60})
    unheeded.wait(61)
    assert blame(unheeded) == ("person", "approval_expired", "a")


def test_a_budget_stop_is_the_routers_and_names_who_spent_it():
    story = Story(step("a"), step("b", after=["a"]), policy={"limits": {"usd": 1}})
    story.returns("a", cost=Cost(1.5, 10))
    assert blame(story) == ("router", "budget_exceeded", "b")
    assert explained(story).failure.evidence == ['Step "a" spent $1.50 and 10 tokens.']
    assert "Budget: $1.50 of $1.00" in explain_text(story)


def test_a_limit_that_a_tool_used_up_is_the_executors_fault():
    retried = Story(step("a"), policy={"limits": {"calls": 2}})
    for _ in range(2):
        retried.fails("a", Code.RETRY)
        retried.wait(1)
    assert retried.ending == ("failed", "budget_exceeded")
    assert blame(retried) == ("executor", "retry", "a")
    hung = Story(step("a"), policy={"limits": {"seconds": 20}})
    hung.wait(20)
    hung.withdrawals_finish(started=["a"])
    assert blame(hung) == ("executor", "no_result", "a")


def test_an_unserved_pool_is_the_fault_of_the_layer_that_is_missing():
    tool = Story(step("a"))
    tool.environment.absent.add("default:read")
    tool.wait(31)
    tool.withdrawals_finish()
    assert blame(tool) == ("executor", "unavailable", "a")
    assert "unavailable: no executor took the call" in drawn(tool)
    assert delay(tool) == ("executor", "no_executor", "a")
    planner = Story(planner=True)
    planner.environment.absent.add("default:@planner")
    planner.wait(31)
    assert blame(planner) == ("planner", "unavailable", None)
    assert delay(planner) == ("planner", "no_planner", None)


def test_a_wait_is_put_down_to_whoever_writes_its_fact():
    skipped = step("s", when={"${input.on}": {"const": True}})
    story = Story(skipped, {"id": "w", "wait": {"fact": "desk", "timeout": 60}}, input={"on": False})
    story.receive("router", m.Look(keys=["desk"]))
    assert delay(story, now=30) == ("person", "fact", "w")
    story.wait(60)
    story.receive("router", m.Look(keys=["desk"]))
    assert blame(story) == ("person", "timeout", "w")
    text = explain_text(story)
    assert "lay with whoever writes the fact" in text and "s: skipped, as ${input.on} does not fit" in text
    assert "skipped" in drawn(story)


def test_a_prompt_with_no_usable_reply_is_the_planners_fault():
    story = Story({"id": "p", "prompt": "Well?"}, fills=True, policy={"retries": {"attempts": 2}})
    for _ in range(2):
        story.wait(5)
        story.planner_raises()
    assert blame(story) == ("planner", "prompt_failed", "p")
    assert delay(story) == ("planner", "slow_prompt", "p")


def test_a_failed_fallback_does_not_hide_why_it_was_needed():
    story = Story(step("a", fallbacks=[{"tool": "send"}]))
    story.fails("a")
    story.deny("a")
    assert story.ending == ("failed", "denied")
    assert blame(story) == ("executor", "tool_error", "a")


def test_a_refusal_by_the_policy_is_reported_once():
    story = Story(step("a"), policy={"rules": [{"review": "deny"}]})
    assert explained(story).failure.summary.count("policy") == 1


def test_what_was_undone_is_named():
    story = Story(step("a", "write", undo={"tool": "erase"}), step("b", after=["a"]))
    story.returns("a")
    story.fails("b")
    story.returns("undo:a")
    assert explained(story).failure.evidence[-1] == 'Undone: "a".'


def test_an_undo_that_failed_is_named():
    story = Story(step("a", "write", undo={"tool": "erase"}), step("b", after=["a"]))
    story.returns("a")
    story.fails("b")
    story.fails("undo:a")
    assert blame(story) == ("executor", "tool_error", "b")
    assert explained(story).failure.evidence[-1] == 'Left behind: "a" could not be undone: it broke.'


def test_a_cancel_is_a_persons_and_the_delay_is_what_they_were_waiting_for():
    story = Story(planner=True)
    story.wait(20)
    story.cancel()
    assert blame(story) == ("person", "cancelled", None)
    assert delay(story) == ("planner", "slow_planner", None)


# Delays.


@pytest.mark.parametrize(
    ("times", "verdict"),
    [
        ({"seconds": 20}, ("executor", "slow_tool", "a")),
        ({"seconds": 1, "queued": 20}, ("executor", "no_executor", "a")),
        ({"seconds": 1, "in_inbox": 20}, ("router", "no_router", "a")),
    ],
)
@pytest.mark.parametrize("skew", [0, -3600, 3600])
def test_a_slow_call_is_divided_rightly_whatever_the_executors_clock_says(times, verdict, skew):
    story = Story(step("a"))
    stored(story, 0)
    story.returns("a", **work(story, **times, skew=skew))
    stored(story, times.get("in_inbox", 0))
    assert delay(story) == verdict
    assert any("clock of executor-1" in each for each in explained(story).delay.evidence) == bool(skew)


def test_a_server_whose_clock_is_behind_does_not_put_a_queue_down_to_the_router():
    story = Story(step("a"))
    story.returns("a", **work(story, 1, queued=20))
    stored(story, 3600)
    assert delay(story) == ("executor", "no_executor", "a")


def test_a_submission_that_no_router_read_is_the_routers_delay():
    story = Story(step("a"), begin=False)
    story.bench.move_to(100)
    story.submit()
    stored(story, 90)
    story.returns("a", **work(story, 2))
    assert delay(story) == ("router", "no_router", None)
    assert explained(story).layers == {"router": 90, "executor": 2, "planner": 0, "person": 0}


def test_a_timer_that_no_router_handled_is_the_routers_delay():
    story = Story(step("a", delay=5))
    assert delay(story, now=4) == ("planner", "planned_delay", "a")
    assert delay(story, now=600) == ("router", "no_router", "a")
    story.bench.move_to(600)
    story.wait(0)
    story.returns("a")
    assert explained(story).layers == {"router": 595, "planner": 5, "executor": 0, "person": 0}


@pytest.mark.parametrize(
    ("policy", "verdict"),
    [
        ({}, ("executor", "busy_pool")),
        ({"rate": 1000}, ("executor", "busy_pool")),
        ({"rate": 0.5}, ("router", "throttled")),
        ({"concurrency": 1}, ("router", "throttled")),
    ],
)
def test_a_queue_is_the_policys_only_where_the_policy_explains_it(policy, verdict):
    story = Story(step("a", for_each=list(range(8))), policy=policy)
    for index in range(8):
        story.returns(f"a[{index}]", **work(story, 2))
    assert delay(story) == (*verdict, "a[7]")


def test_a_slow_planner_is_distinguished_from_one_that_keeps_being_rejected():
    slow = Story(planner=True)
    slow.decides(Answer(1), **thought(slow, 9))
    assert delay(slow) == ("planner", "slow_planner", None)
    wrong = Story(planner=True)
    for _ in range(2):
        wrong.decides(Propose(plan(step("a", after=["a"]))), **thought(wrong, 3))
    wrong.decides(Answer(1), **thought(wrong, 3))
    assert delay(wrong) == ("planner", "failing_planner", None)


def test_back_offs_are_put_down_to_the_tool_that_failed():
    story = Story(step("a"), policy={"retries": {"backoff": 10, "jitter": 0}})
    story.fails("a", Code.RETRY, **work(story, 1))
    story.wait(10)
    story.returns("a", **work(story, 1))
    assert delay(story) == ("executor", "failing_tool", "a")


def test_a_wait_for_approval_is_a_persons_delay():
    story = Story(step("a", "send"))
    story.wait(7200)
    assert delay(story) == ("person", "question", "a")
    story.approve("a")
    story.returns("a", **work(story, 1))
    assert "approved by ann after 2h00m" in explained(story).delay.evidence[0]


def test_a_slow_call_off_the_critical_path_is_not_blamed():
    story = Story(step("side"), step("a", "send"), step("b", after=["a", "side"]))
    story.returns("side", **work(story, 50))
    story.wait(10)
    story.approve("a")
    story.returns("a", **work(story, 1))
    story.returns("b", **work(story, 2))
    assert explained(story).layers == {"person": 60, "executor": 3, "planner": 0, "router": 0}


def test_the_path_follows_the_failure_that_stopped_the_run_not_the_calls_it_withdrew():
    story = Story(step("queued", "write"), step("asking", "send"), step("a"))
    story.fails("a", **work(story, 5))
    story.bench.move_to(6)
    story.withdrawals_finish()
    assert [(part.kind, part.seconds) for part in explained(story).critical_path] == [
        ("work", 5),
        ("withdrawal", 1),
    ]
