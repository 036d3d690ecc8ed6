"""Instructions and examples, and the snippets of docs/models.md."""

import json
import re

import pytest

from manual.pages import snippets
from planbus import ModelPlanner, Plan, PlanbusError, State, Step
from planbus.common.jsonschema.validate import fits
from planbus.models.functions import plan_function
from planbus.models.guidance import read_guidance
from planbus.models.planner import engine_of, wrap_models
from planbus.testing import simulate
from planbus_schemas.tools import ToolSpec
from support.scripted import Scripted, call, give_up

PRICED = State(goal="Milk?", tools={"price": ToolSpec(name="price")})


def snippet(language, heading):
    (code,) = snippets("docs/models.md", language, heading)
    return code


def test_the_manuals_app_runs_the_manuals_reply():
    names = {}
    exec(snippet("python", "# Planning with a model"), names)
    written = json.loads(snippet("json", "## How it plans"))
    model = Scripted(call("plan", **written))
    names["planner"]._engine = engine_of(wrap_models(names["planner"], lambda _: model))
    assert simulate(names["app"], "What does tea cost?", input={"products": ["tea"]}).answer == 3.5
    assert fits(plan_function(detailed=True, again=False).parameters, written)
    assert "Product names are in lower case." in model.prompts[0].system


@pytest.mark.parametrize(
    ("goal", "planning", "shown", "left_out"),
    [
        ("What does milk cost?", "auto", '"answer":"${quote}"', "No tool places orders."),
        ("What does milk cost?", "stepwise", '"price", "arguments": {"product":"tea"}', "${quote}"),
        (
            "Order milk.",
            "auto",
            '{"reason":"No tool places orders."}',
            "Which product?",
        ),
    ],
)
async def test_the_three_nearest_of_the_manuals_examples_are_shown(tmp_path, goal, planning, shown, left_out):
    (tmp_path / "shop.yaml").write_text(snippet("yaml", "## Instructions and examples"))
    model, settings = Scripted(give_up()), read_guidance(tmp_path / "shop.yaml") | {"planning": planning}
    await ModelPlanner(model, **settings)(State(goal=goal, tools=PRICED.tools))
    told = model.told()
    assert (told.count("An example."), shown in told, left_out in told) == (3, True, False)


async def test_an_example_is_left_out_where_its_tool_may_not_be_used():
    model = Scripted(give_up())
    examples = [{"goal": f"Use {tool}", "plan": Plan([Step("s", tool)])} for tool in ("price", "wipe")]
    await ModelPlanner(model, examples=examples)(PRICED)
    assert "Use price" in model.told()
    assert "wipe" not in model.told()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_any_other_file_is_all_instructions(tmp_path, encoding):
    (tmp_path / "notes.md").write_bytes("# Café\r\nrule: be brief".encode(encoding))
    assert read_guidance(tmp_path / "notes.md") == {"instructions": "# Café\nrule: be brief"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", b"Be brief.", "Name plain text .md"),
        ("a.yaml", b"instruction: x", 'Did you mean "instructions"'),
        ("a.yaml", b"instructions: [a]", "must be text"),
        ("a.yaml", b"tool_tokens: 6k", "whole number"),
        ("a.yaml", b"examples: [{goal: g}]", "example 1: it needs"),
        ("a.yaml", b"examples: [{goal: g, answer: 1}]", '"results"'),
        ("a.yaml", b"examples: [{goal: g, plan: {steps: [{id: a, tol: t}]}}]", 'Did you mean "tool"'),
        ("a.txt", b" \n", "empty"),
        ("a.txt", b"caf\xe9", "UTF-8"),
        ("a.txt", "Be brief.".encode("utf-16"), "Save the file as UTF-8"),
        ("a.txt", None, "Check the path"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(PlanbusError, match=f"{name}.*{re.escape(message)}"):
        read_guidance(tmp_path / name)
