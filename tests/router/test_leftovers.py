"""What stays of a run: effects that no undo covered, and the tombstone."""

import pytest

from planbus.runs.apply import apply
from planbus.runs.state import Run
from planbus_schemas import events as e
from planbus_schemas import messages as m
from support.story import Story, step

UNDO = {"tool": "erase"}


def test_a_repeat_that_succeeds_ends_the_uncertainty():
    story = Story(step("a", "put"), step("b", after=["a"]))
    story.times_out("a")
    story.wait(10)
    story.returns("a")
    story.fails("b")
    assert "effect" not in story.report.error.message


@pytest.mark.parametrize("ended", [False, True])
def test_a_late_success_of_a_call_that_a_person_declared_failed_is_reported(ended):
    story = Story(step("a", "write", undo=UNDO, optional=not ended), step("b", after=["a"]))
    story.is_lost("a")
    story.answer("a", "failed")
    story.returns("a")
    assert "took effect after all" in story.report.steps["a"].error.message
    if not ended:
        story.fails("b")
        assert '"a" took effect after all, and was not undone.' in story.report.error.message


def test_a_tombstone_replays_alone_whatever_came_with_the_deletion():
    story = Story(step("a", "write"))
    story.is_lost("a")
    story.answer("a", "failed")
    late = m.Returned(call=story.call("a").id, value="a secret")
    not_after = story.call("a").not_after
    decision, _ = story.bench.deliver([("default:write", late), ("client", m.Delete(by="ann"))])
    alone = Run("r")
    for event in decision.events:
        apply(alone, event, decision.at)
    assert (decision.events, alone.deleted_by) == ([e.RunDeleted(by="ann", not_after=not_after)], "ann")


@pytest.mark.parametrize("phase", ["planning", "running", "stopping"])
def test_a_reader_that_is_behind_meets_the_tombstone_with_nothing_in_between(phase):
    story = Story(planner=True) if phase == "planning" else Story(step("a", "write"), step("b", "send"))
    if phase == "stopping":
        story.cancel()
    behind = story.run
    assert behind.phase == phase
    apply(behind, e.RunDeleted(by="ann"), 0)
    assert (behind.deleted_by, behind.phase, behind.planning.consult, behind.questions) == (
        "ann",
        "ended",
        None,
        {},
    )
