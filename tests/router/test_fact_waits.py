"""`wait` in the core. A test delivers each read of the world itself, so it may come late or twice."""

import pytest

from planbus.router.core.commands import Unwatch, Watch
from planbus.testing.fact_store import MemoryFactStore
from planbus.world.relay import SyncWorld
from planbus.world.world import World
from planbus.world.writer import Author
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.facts import Page
from planbus_schemas.intents import Answer
from support.story import Story, step

CLOSED = {"const": "closed"}


def wait(id="w", fact="desk", **fields):
    spec = {name: fields.pop(name) for name in ("until", "timeout") if name in fields}
    return {"id": id, "wait": {"fact": fact, **spec}, **fields}


def world(story, *, own=False):
    author = Author("hook", lambda: "0" * 32)
    return SyncWorld(World(story.bench.fact_store, author, story.run.id if own else None))


def read(story, *keys):
    return story.receive("router", m.Look(keys=list(keys or ["desk"])))


def waiting(*more, answer="${w}", planner=False, **fields):
    story = Story(wait(**fields), *more, answer=answer, planner=planner)
    read(story)
    return story


def test_a_fact_from_before_ends_the_wait_and_the_run_never_shows_as_waiting():
    story = Story(wait(until=CLOSED), answer="${w}", begin=False)
    world(story).put("desk", "closed")
    story.submit()
    read(story)
    assert story.ending == ("succeeded", "closed")
    assert "waiting" not in [record.status for record in story.bench.records]


def test_a_waiting_run_says_what_it_waits_for_and_wakes_once():
    story = waiting(step("next", args={"x": "${w}"}), until=CLOSED, timeout=60)
    asked = story.report.steps["w"].waits_for
    assert (story.report.status, asked.fact, asked.until, asked.deadline) == ("waiting", "desk", CLOSED, 60)
    world(story).put("desk", "open")
    assert read(story) == []
    world(story).put("desk", "closed")
    read(story)
    assert read(story) == [] and [call.args for call in story.calls("next")] == [{"x": "closed"}]


@pytest.mark.parametrize("then", ["overwritten", "deleted", "expired"])
def test_a_value_that_came_and_went_between_two_reads_counts(then):
    story = waiting(until=CLOSED)
    world(story).put("desk", "closed", ttl=1)
    if then == "overwritten":
        world(story).put("desk", "open")
    elif then == "deleted":
        world(story).delete("desk")
    story.wait(5)
    read(story)
    assert story.ending == ("succeeded", "closed")


def test_a_value_that_was_gone_before_the_wait_began_does_not():
    story = Story(wait("early", until={"const": "never"}), wait(until=CLOSED, delay=1))
    read(story)
    world(story).put("desk", "closed")
    world(story).put("desk", "open")
    story.wait(1)
    read(story)
    read(story)
    assert story.statuses == {"early": "waiting", "w": "waiting"}


def test_the_runs_own_key_hides_the_shared_one():
    story = waiting(until=CLOSED)
    world(story, own=True).put("desk", "open")
    world(story).put("desk", "closed")
    read(story)
    assert story.report.status == "waiting"
    world(story, own=True).delete("desk")
    world(story).put("desk", "open")
    read(story)
    assert story.ending == ("succeeded", "closed")


@pytest.mark.parametrize("timeout", [None, 60])
def test_the_expiry_of_its_own_key_uncovers_the_shared_one(timeout):
    story = waiting(until=CLOSED, timeout=timeout)
    world(story, own=True).put("desk", "open", ttl=5)
    world(story).put("desk", "closed")
    read(story)
    story.commands.clear()
    story.wait(5)
    assert Watch(["desk"]) in story.commands
    read(story)
    assert story.ending == ("succeeded", "closed")


def test_an_expiry_that_uncovers_nothing_is_no_timeout():
    story = waiting(until=CLOSED, timeout=60)
    world(story, own=True).put("desk", "open", ttl=5)
    read(story)
    story.wait(5)
    read(story)
    assert (story.report.status, story.run.timer_at) == ("waiting", 60)


def test_an_absent_fact_fits_nothing_and_a_null_exists():
    story = waiting(until={"not": {"const": "open"}})
    assert story.report.status == "waiting"
    world(story).put("desk", None)
    read(story)
    assert story.statuses["w"] == "succeeded"


def test_a_busy_key_adds_little_to_the_log():
    story = waiting(until=CLOSED)
    for number in range(160):
        world(story).put("desk", number)
        read(story)
    assert len(story.all(e.WaitChecked)) == 11


def test_a_backlog_is_read_a_page_at_a_time_before_the_wait_gives_up(monkeypatch):
    async def two_at_a_time(store, scope, key, after):
        facts = (await whole(store, scope, key, after)).facts[:2]
        return Page(facts, facts[-1].revision if facts else after)

    whole = MemoryFactStore.versions
    monkeypatch.setattr(MemoryFactStore, "versions", two_at_a_time)
    story = waiting(until=CLOSED, timeout=1)
    for value in [0, 1, 2, 3, "closed", 5, 6]:
        world(story).put("desk", value)
    story.wait(1)
    for _ in range(3):
        assert story.commands.count(Watch(["desk"])) > 1 and story.report.status == "running"
        story.commands[:] = [Watch(["desk"])]
        read(story)
    assert story.ending == ("succeeded", "closed")


def test_a_write_whose_word_comes_after_the_timer_wins():
    story = waiting(timeout=60)
    world(story).put("desk", 1)
    story.wait(60)
    read(story)
    assert story.ending == ("succeeded", 1)


@pytest.mark.parametrize(
    ("fields", "ending"),
    [({}, ("failed", "timeout")), ({"optional": True}, ("succeeded", None))],
)
def test_a_timeout_is_an_ordinary_failure(fields, ending):
    story = waiting(timeout=60, **fields)
    story.wait(59.9)
    read(story)
    assert story.report.status == "waiting"
    story.wait(0.1)
    read(story)
    assert story.ending == ending
    assert story.report.steps["w"].error.message == 'the fact "desk" was still absent after 60 s'
    assert story.commands.count(Unwatch()) == 1


def test_a_wait_that_times_out_falls_back_and_leaves_no_watch():
    story = waiting(timeout=1, fallbacks=[{"tool": "read"}])
    story.wait(1)
    read(story)
    assert story.commands.count(Unwatch(["desk"])) == 1
    world(story).put("desk", "late")
    read(story)
    story.returns("w", "polled")
    assert story.ending == ("succeeded", "polled")


def test_the_loser_of_a_race_is_dropped_with_all_its_state():
    story = Story(wait("paid", "paid", observe=True), wait("gone", "gone", timeout=60), planner=True)
    world(story).put("paid", 5)
    read(story, "paid", "gone")
    story.plans(step("ship"), answer="${ship}")
    assert [each.keys for each in story.commands if isinstance(each, Unwatch)] == [["paid"], ["gone"]]
    assert "gone" not in story.statuses and not story.run.watched and story.run.waits.count == 0
    story.returns("ship", 1)
    assert story.ending == ("succeeded", 1)


def test_a_key_stays_watched_while_anything_needs_it():
    story = Story(wait("a"), wait("b", until=CLOSED), step("c", assumes={"desk": {}}, delay=9))
    for value in "open", "closed":
        world(story).put("desk", value)
        read(story)
    assert story.statuses == {"a": "succeeded", "b": "succeeded", "c": "delayed"}
    assert not [each for each in story.commands if isinstance(each, Unwatch)]


def test_a_revision_that_keeps_a_wait_keeps_its_deadline_and_one_that_changes_it_starts_anew():
    look = step("look", observe=True)
    story = Story(wait(timeout=60), wait("v", timeout=60), look, planner=True)
    read(story)
    story.wait(10)
    story.returns("look")
    story.plans(wait(timeout=60), wait("v", timeout=61))
    assert [story.report.steps[key].waits_for.deadline for key in "wv"] == [60, 71]


@pytest.mark.parametrize("how", ["cancel", "answer"])
def test_the_end_of_a_run_ends_its_waits(how):
    story = waiting(step("look", observe=True), planner=True, timeout=60)
    story.returns("look")
    story.cancel() if how == "cancel" else story.decides(Answer(1))
    assert story.report.status.ended and story.statuses["w"] == "cancelled"
    assert Unwatch() in story.commands and story.run.waits.count == 0


def test_each_item_waits_for_its_own_key():
    story = Story(wait(fact="order/${item}", for_each=[1, 2]), answer="${w}")
    for number in 2, 1:
        world(story).put(f"order/{number}", number * 10)
        read(story, "order/1", "order/2")
    assert story.ending == ("succeeded", [10, 20])


def test_a_broken_assumption_ends_a_wait():
    story = Story(wait(assumes={"open": {"const": True}}), begin=False)
    world(story).put("open", True)
    story.submit()
    read(story, "open")
    read(story)
    world(story).put("open", False)
    read(story, "open")
    assert story.ending == ("failed", "contradiction")


@pytest.mark.parametrize("key", ["", "k" * 5000, None])
def test_a_key_that_no_fact_can_have_fails_at_once(key):
    story = Story(wait(fact="${input.key}"), input={"key": key})
    assert story.ending == ("failed", "bad_reference")


def test_a_fork_keeps_what_a_wait_gave_and_waits_again_after_a_timeout():
    story = Story(wait(), wait("v", "other", timeout=1), answer=["${w}", "${v}"])
    world(story).put("desk", "first")
    read(story, "desk", "other")
    story.wait(1)
    read(story, "other")
    world(story).put("desk", "second")
    world(story).put("other", 2)
    fork = story.fork()
    read(fork, "other")
    assert fork.ending == ("succeeded", ["first", 2])
