"""What a thread's message does to a live run."""

import pytest

from planbus.router.core.commands import AdvanceThread, SyncThread
from planbus.router.core.messages import ThreadMessage
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.codes import Code
from planbus_schemas.intents import Answer, Ask, Continue, GiveUp
from support.story import Story, step


def in_thread(*steps, **options):
    story = Story(
        planner=True, begin=False, thread=m.ThreadLink(id="t", owner="", offset=0, message_id="m"), **options
    )
    story.receive("router", story.submission)
    if steps:
        story.plans(*steps, answer="done")
    return story


def arrives(story, text="No"):
    """It is stored, and the router finds it in its next turn."""
    story.bench.waiting.append(ThreadMessage(f"m{len(story.events)}", text))


def wakes(story):
    return story.receive("router", m.Tick(at=-1))


def test_no_side_effect_starts_until_the_planner_has_seen_a_message():
    story = in_thread(step("a"), step("b", "write", after=["a"]))
    arrives(story)
    story.returns("a")
    assert (story.in_flight, story.consulting, story.state.messages[-1].content) == ([], "message", "No")
    story.decides(Continue())
    assert story.in_flight == ["b"]


def test_the_planner_is_told_when_a_queued_call_could_not_be_withdrawn():
    story = in_thread(step("a", "write"))
    arrives(story)
    wakes(story)
    assert story.consulting is None
    story.withdrawals_finish(started=["a"])
    assert (story.consulting, story.state.statuses) == ("message", {"a": "running"})


@pytest.mark.parametrize("intent", [Answer("done"), Ask("Which?"), GiveUp("no"), Continue()])
def test_an_intent_that_has_not_seen_a_message_is_dropped(intent):
    story = in_thread()
    arrives(story)
    story.decides(intent)
    assert (story.consulting, story.asking, len(story.all(e.IntentOutdated))) == ("message", [], 1)


def test_a_message_that_races_the_last_result_keeps_the_run_from_ending():
    story = in_thread(step("a"))
    arrives(story)
    story.returns("a")
    assert (story.run.end, story.consulting) == (None, "message")


def test_a_message_that_comes_with_a_cancel_is_left_for_the_next_run():
    story = in_thread(step("a", "send"))
    arrives(story)
    story.cancel()
    assert (story.ending[0], len(story.bench.waiting)) == ("cancelled", 1)
    assert [type(each) for each in story.commands if isinstance(each, SyncThread | AdvanceThread)][-2:] == [
        SyncThread,
        AdvanceThread,
    ]


def test_changes_of_mind_do_not_use_up_the_replans():
    story = in_thread(step("a", "send"), limits={"replans": 0})
    for number in range(3):
        arrives(story)
        wakes(story)
        story.plans(step(f"b{number}", "send"))
    assert story.asking == [("approval", "b2")]


def taken_back(first):
    """The user writes while the step's call is running, and the planner leaves it out."""
    story = in_thread(first)
    arrives(story)
    wakes(story)
    story.withdrawals_finish(started=story.in_flight)
    story.decides(Answer("All right."))
    return story


def test_a_step_that_was_taken_back_gets_no_fallback_and_its_failure_fails_nothing():
    story = taken_back(step("a", "write", fallbacks=[{"tool": "erase"}]))
    story.fails("a")
    assert (story.ending, len(story.sent)) == (("succeeded", "All right."), 1)


@pytest.mark.parametrize(("took_effect", "asking"), [("no", []), ("maybe", [("unknown_outcome", "a")])])
def test_nor_is_it_retried_and_a_doubt_about_it_is_not_passed_over(took_effect, asking):
    story = taken_back(step("a", "put"))
    story.fails("a", Code.RETRY, took_effect)
    story.wait(60)
    assert (len(story.sent), story.asking, bool(story.run.end)) == (1, asking, not asking)


def test_nor_are_the_items_of_a_for_each():
    story = taken_back(step("a", "put", {"n": "${item}"}, for_each=[1, 2]))
    story.returns("a[0]")
    story.fails("a[1]", Code.RETRY)
    assert (story.ending, len(story.sent)) == (("succeeded", "All right."), 2)


def test_a_tools_question_is_dropped_with_its_step():
    story = in_thread(step("a", "write"))
    story.asks("a")
    arrives(story)
    wakes(story)
    story.decides(Answer("All right."))
    assert (story.ending, story.asking) == (("succeeded", "All right."), [])


def test_a_later_plan_cannot_wait_for_a_step_that_was_taken_back():
    story = taken_back(step("a", "write"))
    arrives(story)
    wakes(story)
    story.plans(step("b", after=["a"]))
    assert "was dropped" in story.last(e.PlanRejected).problems[0].message


def test_a_step_that_failed_after_it_was_taken_back_is_no_failure_to_the_planner_and_can_be_planned_anew():
    story = in_thread(first := step("a", "write"))
    arrives(story)
    wakes(story)
    story.withdrawals_finish(started=["a"])
    story.plans(step("b"))
    story.fails("a")
    story.returns("b")
    assert (story.consulting, story.state.failures) == ("finished", {})
    story.plans(first)
    assert story.in_flight == ["a"]
