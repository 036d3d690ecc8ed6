"""Changes of the world that reach a run at awkward moments."""

import pytest

from planbus.router.core import assumptions
from planbus.router.core.commands import Watch
from planbus.world.relay import SyncWorld
from planbus.world.world import World
from planbus.world.writer import Author
from planbus_schemas import messages as m
from planbus_schemas.codes import Code
from support.story import Story, step

SOME = {"seats": {"type": "integer", "minimum": 1}}


def put(story, value, by=None):
    author = Author("test", lambda: "0" * 32, by and story.run.id, by)
    SyncWorld(World(story.bench.fact_store, author)).put("seats", value)


def read_facts(story):
    """Deliver the fact reads that the run has asked for, and no other."""
    while watches := [each for each in story.commands if isinstance(each, Watch)]:
        story.commands.clear()
        for watch in watches:
            story.receive("router", m.Look(keys=watch.keys))


def change(story, value):
    put(story, value)
    story.receive("router", m.Look(keys=["seats"]))


def begun(*steps, seats=1, **options):
    story = Story(*steps, **options)
    put(story, seats)
    read_facts(story)
    return story


def test_a_delay_that_ends_in_the_turn_that_began_it_does_not_skip_the_check():
    story = Story(step("a", assumes=SOME, delay=1e-30))
    story.bench.move_to(1000)
    read_facts(story)
    assert (story.ending, story.sent) == (("failed", "contradiction"), [])


def test_a_fact_may_pass_through_other_wrong_values_on_its_way_to_coming_true():
    story = begun(step("a", assumes=SOME, delay=10), seats=-1)
    change(story, 0)
    change(story, 1)
    story.wait(10)
    read_facts(story)
    assert story.in_flight == ["a"]


def test_a_change_during_a_call_ends_the_back_off_that_follows_and_owns_up_to_the_attempt():
    story = begun(step("a", "write", assumes=SOME))
    change(story, 0)
    story.withdrawals_finish(started=["a"])
    story.fails("a", Code.RETRY, retry_after=3600)
    read_facts(story)
    assert story.ending == ("failed", "contradiction")
    assert "An earlier attempt had begun" in story.report.error.message


def test_a_fallback_is_not_excused_by_the_write_of_the_call_that_it_replaces():
    story = begun(step("a", "write", assumes=SOME, fallbacks=[{"tool": "put"}]))
    put(story, 0, by="a")
    story.fails("a")
    read_facts(story)
    assert (story.ending, len(story.sent)) == (("failed", "contradiction"), 1)


@pytest.mark.parametrize("fields", [{"delay": 10}, {"concurrency": 1}])
def test_no_item_keeps_its_approval_through_a_contradiction_and_a_redefinition(fields):
    items = step("b", "send", {"n": "${item}"}, for_each=[1, 2], after=["a"], **fields)
    story = begun(step("a", "write"), items | {"assumes": SOME}, planner=True, policy={"review_plan": True})
    story.approve()
    put(story, 1 if "delay" in fields else 0)
    story.returns("a")
    read_facts(story)
    change(story, 0)
    assert story.consulting == "contradiction"
    story.plans(step("a", "write"), items | {"delay": 0})
    assert (story.in_flight, [call.step for call in story.question().calls]) == ([], ["b[0]", "b[1]"])


def test_a_call_withdrawn_for_a_broken_assumption_loses_its_approval():
    story = begun(step("a", "send", assumes=SOME))
    story.approve("a")
    read_facts(story)
    change(story, 0)
    change(story, 5)
    story.withdrawals_finish()
    read_facts(story)
    assert (story.in_flight, story.asking) == ([], [("approval", "a")])


def test_one_steps_fact_read_costs_nothing_for_the_others_that_assume_the_key(monkeypatch):
    story = begun(*(step(f"s{n}", assumes=SOME, delay=n + 1) for n in range(20)))
    checked, broken = [], assumptions._broken
    monkeypatch.setattr(
        assumptions, "_broken", lambda *args, **more: checked.append(args[1].key) or broken(*args, **more)
    )
    story.wait(1)
    read_facts(story)
    assert checked == story.in_flight == ["s0"]


def test_changes_that_still_fit_add_nothing_to_the_log():
    story = begun(step("a", "send", assumes=SOME))
    before = len(story.events)
    for seats in range(2, 10):
        change(story, seats)
    assert len(story.events) == before
