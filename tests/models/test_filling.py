from dataclasses import replace

import pytest

from planbus import State
from planbus.common.jsonschema.validate import fits
from planbus.models.blanks import Blanks
from planbus.models.chat import ModelError
from planbus.models.planner import ModelPlanner, engine_of
from planbus_schemas.outcomes import Cost
from planbus_schemas.tools import ToolSpec
from support.scripted import Scripted, said

FIELDS = {"to": {"type": "string"}, "text": {"$ref": "#/$defs/short"}, "level": {"enum": ["low", "high"]}}
PAGE = ToolSpec(
    name="page", args={"properties": FIELDS, "$defs": {"short": {"type": "string", "maxLength": 9}}}
)
STATE = State(goal="Warn them", results={"scan": "db is down " + "x" * 1_000_000, "other": "unrelated"})
BLANKS = Blanks("p[1]", PAGE, ["text", "level"], {"to": "ada"}, "say what failed", STATE, ["scan"], "db1")
GOOD = {"text": "db down", "level": "high"}


async def test_only_the_named_arguments_are_taken():
    model = Scripted(GOOD | {"to": "mallory", "cc": "eve"})
    assert await engine_of(ModelPlanner(model)).fill(BLANKS, None) == (GOOD, Cost(0.25, 100))
    prompt, schema = model.told(), model.prompts[0].schema
    assert all(part in prompt for part in ("say what failed", "db is down", '"ada"', '"db1"', "Warn them"))
    assert "unrelated" not in prompt
    assert len(prompt) < 25_000
    assert [fits(schema, it) for it in (GOOD, GOOD | {"to": "x"}, GOOD | {"level": "x"})] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (GOOD | {"text": "far too long"}, "longer"),
        ({"text": "x"}, "lacks"),
        (said(GOOD, cut=True), "cut short"),
    ],
)
async def test_a_bad_filling_is_repaired(bad, problem):
    model = Scripted(bad, GOOD)
    assert await engine_of(ModelPlanner(model)).fill(BLANKS, None) == (GOOD, Cost(0.5, 200))
    assert problem in model.prompts[1].turns[-1].content


async def test_repairs_are_bounded_and_their_cost_is_reported():
    with pytest.raises(ModelError, match=r"could not fill .* 3 tries: level") as caught:
        await engine_of(ModelPlanner(Scripted(GOOD | {"level": 5}))).fill(BLANKS, None)
    assert (caught.value.final, caught.value.cost) == (True, Cost(0.75, 300))


async def test_an_outage_during_a_repair_keeps_the_cost_so_far():
    with pytest.raises(ModelError) as caught:
        await engine_of(ModelPlanner(Scripted("no", ModelError("busy", final=False, retry_after=5)))).fill(
            BLANKS, None
        )
    assert (caught.value.final, caught.value.retry_after, caught.value.cost) == (False, 5, Cost(0.25, 100))


async def test_a_fault_of_another_argument_is_not_blamed_on_the_model():
    filled, cost = await engine_of(ModelPlanner(Scripted(GOOD))).fill(replace(BLANKS, args={"to": 5}), None)
    assert (filled, cost.tokens) == (GOOD, 100)


async def test_a_model_may_decline_to_rewrite_what_it_was_shown_only_part_of():
    declining = {"cannot_fill": "the log is cut"}
    model = Scripted(declining, GOOD)
    with pytest.raises(ModelError, match=r"the log is cut.*memory_tokens") as caught:
        await engine_of(ModelPlanner(model)).fill(BLANKS, None)
    assert (caught.value.final, caught.value.cost) == (True, Cost(0.25, 100))

    await engine_of(ModelPlanner(model)).fill(replace(BLANKS, needs=["other"]), None)
    assert [fits(prompt.schema, declining) for prompt in model.prompts] == [True, False]
    assert ["cannot_fill" in model.told(index) for index in (0, 1)] == [True, False]
