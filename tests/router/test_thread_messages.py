"""What a thread's message does to a live run."""

import pytest

from planbus.router.core.commands import AdvanceThread, SyncThread
from planbus.router.core.messages import ThreadMessage
from planbus_schemas import events as e
from planbus_schemas import messages as m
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
