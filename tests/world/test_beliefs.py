"""Authors who disagree, and the rules that settle it."""

import asyncio

import pytest

from planbus.world.beliefs import MAX_BELIEFS
from planbus.world.keys import checked_declaration
from planbus.world.world import World
from planbus.world.writer import Author
from planbus_schemas.errors import BadInput, StaleWrite
from support.parts import a_bus


@pytest.fixture
async def bus(nats):
    async with a_bus() as bus:
        yield bus


def seen_by(bus, name="ada", **fields):
    return World(bus.facts, Author(name, lambda: "trace", **fields))


@pytest.fixture
def world(bus):
    return seen_by(bus)


def held(fact):
    return [(belief.author, belief.value) for belief in fact.beliefs]


# A belief is its author, its value and its confidence.
RULINGS = [
    (None, "a:1 b:2", 1, False, "no rule is declared for this key"),
    ("latest", "a:1 b:2 c:3", 3, True, "latest: c spoke last"),
    ("confidence", "a:1:.5 b:2:.9 c:3", 2, True, "confidence: b is the most confident, at 0.9"),
    ("confidence", "a:1:.2 b:2:.9 c:2:.9", 2, True, "confidence: c is the most confident, at 0.9"),
    ("confidence", "a:1:.2 b:2:.9 c:3:.9", 2, False, "confidence: there is a tie"),
    ("confidence", "a:1 b:2", 1, False, "confidence: there is a tie"),
    ("majority", "a:1 b:2 c:2", 2, True, "majority: 2 of 3 hold it"),
    ("majority", "a:1 b:2 c:2 d:1", 2, False, "majority: there is a tie"),
    (["c", "b"], "a:1 c:3 b:2", 3, True, "trusted: c is the most trusted"),
    (["c", "b*"], "a:1 b1:2", 2, True, "trusted: b1 is the most trusted"),
    (["b*"], "a:1 b1:2 b2:3", 2, False, "trusted: there is a tie"),
    (["c"], "a:1 b:2", 1, False, "trusted: none of the authors is on the list"),
    ("person", "a:1 b:2", 1, False, "it is for the person to settle"),
    ("planner", "a:1 b:2", 1, False, "it is for the planner to settle"),
]


@pytest.mark.parametrize(("rule", "beliefs", "value", "settled", "reason"), RULINGS, ids=str)
async def test_a_rule_gives_its_reason_and_keeps_the_losers(world, rule, beliefs, value, settled, reason):
    await world.declare("k/*", rule=rule)
    proposed = []
    for author, text, *confidence in (each.split(":") for each in beliefs.split()):
        sure = float(confidence[0]) if confidence else None
        await world.propose("k/1", int(text), author=author, confidence=sure, evidence=f"saw {text}")
        proposed.append((author, int(text)))
    fact = await world.get("k/1")
    assert (fact.value, fact.disputed, fact.settled, fact.reason) == (value, True, settled, reason)
    assert (held(fact), fact.evidence) == (proposed, f"saw {value}")
    assert [belief.evidence for belief in fact.beliefs] == [f"saw {each}" for _, each in proposed]
    assert fact.awaiting == ("k/*" if rule in ("person", "planner") else None)


async def test_a_dispute_ends_when_an_author_changes_its_mind(world):
    await world.put("k", 1)
    assert not (await world.propose("k", 1.0, author="b")).disputed
    assert (await world.propose("k", True, author="c")).disputed
    fact = await world.propose("k", 1, author="c")
    assert (fact.disputed, fact.reason, held(fact)) == (False, "", [("ada", 1), ("b", 1), ("c", 1)])


async def test_two_steps_of_a_run_each_keep_a_belief_and_a_later_run_replaces_them(bus):
    for step, value in (("s[0]", 1), ("s[1]", 2)):
        fact = await seen_by(bus, "tool", run_id="r1", step=step).propose("k", value)
    assert [(b.value, b.step, b.trace_id) for b in fact.beliefs] == [
        (1, "s[0]", "trace"),
        (2, "s[1]", "trace"),
    ]
    assert held(await seen_by(bus, "tool", run_id="r2", step="s[0]").propose("k", 3)) == [("tool", 3)]


async def test_the_most_specific_pattern_with_a_rule_decides(world):
    await world.declare("*", rule="majority")
    await world.declare("k/*", rule="latest")
    await world.declare("k/1", schema={"type": "integer"})
    await world.propose("k/1", 1, author="a")
    assert (await world.propose("k/1", 2, author="b")).reason == "latest: b spoke last"


@pytest.mark.parametrize(
    ("function", "value", "reason"),
    [
        (lambda beliefs: beliefs[-1], 2, "chose it"),
        (lambda beliefs: sum(beliefs.pop().value for _ in range(2)), 3, "chose it"),
        (lambda beliefs: 1 / 0, 1, "failed: ZeroDivisionError"),
        (lambda beliefs: "text", 1, "breaks the schema"),
    ],
)
async def test_a_function_may_choose_or_fail_and_no_belief_is_lost(bus, function, value, reason):
    await bus.facts.declare(checked_declaration("k", {"type": "integer"}, None, function, "default"))
    world = seen_by(bus, functions={"k": function})
    await world.propose("k", 1, author="a")
    fact = await world.propose("k", 2, author="b")
    assert (fact.value, fact.settled, held(fact)) == (value, value != 1, [("a", 1), ("b", 2)])
    assert reason in fact.reason


async def test_a_settled_dispute_is_reopened_only_by_a_new_belief(world):
    await world.declare("k", rule="person")
    await world.propose("k", 1, author="a")
    with pytest.raises(BadInput, match="not disputed"):
        await world.settle("k", 1)
    await world.propose("k", 2, author="b")
    with pytest.raises(StaleWrite):
        await world.settle("k", 2, expect_version=1)
    judged = await world.settle("k", 2, reason="b was there", expect_version=2)
    repeated = await world.propose("k", 1, author="a")
    for fact in (judged, repeated):
        assert (fact.value, fact.settled, fact.reason, fact.awaiting) == (2, True, "b was there", None)
        assert sorted(held(fact)) == [("a", 1), ("b", 2)]
    reopened = await world.propose("k", 3, author="a")
    assert (reopened.value, reopened.settled, reopened.awaiting) == (2, False, "k")


async def test_a_value_older_than_its_schema_can_be_disputed_but_not_chosen(world):
    await world.put("k", "old")
    await world.declare("k", schema={"type": "integer"})
    assert held(await world.propose("k", 1, author="b")) == [("ada", "old"), ("b", 1)]
    with pytest.raises(BadInput, match="breaks the schema"):
        await world.settle("k", "old")


async def test_concurrent_beliefs_are_all_kept_up_to_the_limit_and_a_put_clears_them(world):
    for start in range(0, MAX_BELIEFS, 10):
        await asyncio.gather(*(world.propose("k", n, author=f"a{n}") for n in range(start, start + 10)))
    assert sorted(belief.value for belief in (await world.get("k")).beliefs) == list(range(MAX_BELIEFS))
    with pytest.raises(BadInput, match="already has 100 beliefs"):
        await world.propose("k", 0, author="one more")
    fact = await world.put("k", 0)
    assert (fact.version, fact.beliefs, fact.disputed) == (MAX_BELIEFS + 1, [], False)
