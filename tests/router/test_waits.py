"""A new kind of wait gets its deadline, its cancellation and its restore from the collection."""

import pytest

from planbus.router.core.commands import Send, SendToRun, SetTimer, commands_after_restore
from planbus.runs import steps
from planbus.runs.tasks import StepWait, Timer
from planbus_schemas.messages import Parent
from planbus_schemas.outcomes import Question
from support.story import Story, step


class NewKind(Timer):
    __slots__ = ()


@pytest.fixture
def story(monkeypatch):
    monkeypatch.setattr(steps, "Timer", NewKind)
    waiting = step("new", delay=5), step("ask", "send")
    story = Story(*waiting, step("first", observe=True), planner=True)
    assert list(story.run.waits.of(NewKind)) == ["new"]
    return story


def test_its_deadline_wakes_its_step(story):
    story.wait(5)
    assert "new" in story.in_flight and not story.run.waits.of(NewKind)


def test_a_stop_ends_it(story):
    story.cancel()
    assert list(story.run.waits) == [] and story.run.waits.next_deadline() is None


def test_a_revision_ends_it_and_then_only_a_person_is_awaited(story):
    story.returns("first")
    story.plans(step("ask", "send"))
    assert not story.run.waits.of(NewKind) and story.run.status == "waiting"


def test_one_that_needs_a_person_makes_its_run_wait(monkeypatch):
    monkeypatch.setattr(steps, "Timer", lambda *wait, deadline: StepWait(*wait, external=True))
    story = Story(step("new", delay=5))
    assert not story.run.questions and story.run.status == "waiting"


def test_a_restore_asks_again_for_all_that_is_awaited(story):
    again = commands_after_restore(story.run, story.events, set(), report_to_parent=False)
    assert {Question, Send, SetTimer} <= set(map(type, again))


def test_a_restored_child_reports_how_its_questions_were_closed():
    parent = Parent(run_id="parent", step="job", depth=1, home="default")
    story = Story(step("a", "send"), parent=parent, begin=False)
    story.receive("router", story.submission)
    story.approve("a")
    again = commands_after_restore(story.run, story.events, set(), report_to_parent=True)
    (report,) = (command.payload for command in again if isinstance(command, SendToRun))
    assert [closing.how for closing in report.closed] == ["approved"]
