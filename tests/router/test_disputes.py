"""A run that settles a dispute, in the core."""

import pytest

from planbus.router.core.commands import ResolveDispute
from planbus.testing.fact_store import seeded_world
from planbus_schemas import messages as m
from planbus_schemas.facts import Dispute
from planbus_schemas.intents import Answer
from support.story import Story


def disputed(rule="planner", **options):
    dispute = Dispute(key="k", scope=None, version=2, pattern="k", rule=rule, schema={"type": "integer"})
    story = Story(dispute=dispute, **options)
    world = seeded_world(story.bench.fact_store, {"k": 1})
    world.propose("k", 2, author="other")
    story.receive("router", m.Look(keys=["k"]))
    return story


def resolved_values(story):
    return [each.value for each in story.commands if isinstance(each, ResolveDispute)]


@pytest.mark.parametrize(("rule", "known"), [("planner", True), ("planner", False), ("function", False)])
def test_a_dispute_waits_for_an_app_that_is_down(rule, known):
    story = disputed(rule, planner=known)
    story.environment.absent.add(story.consult.pool)
    story.wait(1800)
    story.decides(Answer(2))
    assert resolved_values(story) == [2]


def test_a_plans_answer_that_breaks_the_schema_goes_back_to_the_planner():
    story = disputed(planner=True)
    story.plans({"id": "m", "tool": "read"}, answer="${m}")
    story.returns("m", "deep")
    assert (resolved_values(story), story.consulting) == ([], "finished")
    assert "breaks the fact's schema" in story.state.triggers[0].message
    story.decides(Answer(2))
    assert resolved_values(story) == [2]
