"""The functions that a model is offered, and the choice among many tools."""

import json
from pathlib import Path

import jsonschema_rs
import pytest

from planbus import GiveUp, Plan, State, Step
from planbus.common.jsonschema.validate import fits, schema_error
from planbus.models.functions import parameter_names, renamed
from planbus.models.guidance import Guidance
from planbus.models.planner import ModelPlanner
from planbus.models.prompt import planning_prompt
from planbus.models.quoting import BYTES_PER_TOKEN, size
from planbus.models.relevance import search
from planbus.models.signatures import signature
from planbus_schemas.codes import Reason
from planbus_schemas.intents import Message, Trigger
from planbus_schemas.tools import ToolSpec
from support.provider_rules import assert_portable
from support.scripted import Scripted, call, give_up, plan, step, text_of

GITHUB = Path(__file__).parents[3] / "shared/data/mcp-github/tools.jsonl"


def tree(leaf):
    children = {"type": "array", "items": {"$ref": "#/$defs/reference"}}
    node = {
        "type": "object",
        "properties": {"leaf": {"type": leaf}, "children": children},
        "required": ["leaf"],
    }
    root = {"root": {"$ref": "#/$defs/reference"}}
    return {"type": "object", "properties": root, "required": ["root"], "$defs": {"reference": node}}


def parameters(args):
    (*_, function) = planning_prompt(State(tools={"t": ToolSpec(name="t", args=args)}), Guidance()).functions
    assert schema_error(function.parameters) is None
    assert_portable(function)
    return function.parameters


def test_a_recursive_schema_is_written_out_once_and_left_open_where_it_recurs():
    schema = parameters(tree("integer"))
    assert fits(schema, {"root": {"leaf": 1, "children": [{"leaf": 2, "children": [{"leaf": 3}]}]}})
    assert not fits(schema, {"root": {"leaf": "one"}})
    assert not fits(schema, {"root": {}})


def test_a_field_keeps_its_description_choices_and_bounds():
    fields = {
        "day": {"type": "string", "format": "date", "title": "Day", "description": "When."},
        "seats": {"type": "integer", "minimum": 1, "default": 2},
        "room": {"anyOf": [{"enum": ["a", "b"]}, {"type": "null"}], "default": None},
    }
    assert parameters({"type": "object", "properties": fields, "required": ["seats"]}) == {
        "type": "object",
        "properties": {
            "seats": {"type": "integer", "minimum": 1, "description": "default 2"},
            "day": {"type": "string", "description": 'When. (format "date")'},
            "room": {"anyOf": [{"type": "string", "enum": ["a", "b"]}, {"type": "null"}]},
        },
        "required": ["seats"],
    }


@pytest.mark.parametrize(
    ("args", "given"),
    [
        ({}, {"any": [1, {"thing": None}]}),
        ({"type": "object", "properties": {"next": {"$ref": "#"}}}, {"next": {"next": {}}}),
        ({"properties": {"a": {"type": "integer"}, "b": {"$ref": "#/properties/a"}}}, {"b": 1}),
        (
            {"properties": {"a": {"$ref": "#/definitions/x"}}, "definitions": {"x": {"enum": [1, None]}}},
            {"a": 1},
        ),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 2}),
        (
            {"allOf": [{"properties": {"a": True}}, {"properties": {"b": {"type": "null"}}}]},
            {"a": 1, "b": None},
        ),
        ({"properties": {"$ref": {"type": ["string", "null"]}, "no": False}}, {"$ref": None}),
        ({"additionalProperties": {"type": "array", "prefixItems": [{"type": "string"}]}}, {"k": ["a", 1]}),
    ],
)
def test_what_an_odd_schema_takes_the_function_takes(args, given):
    assert fits(args, given)
    assert fits(parameters(args), renamed(given, parameter_names(given)))


async def test_names_that_a_provider_would_refuse_get_stand_ins_that_lead_back():
    odd = ["fs.read", "fs_read", "team:fs.read-ü/x", "plan", "9" * 80, "9" * 81]
    args = {"properties": {"$filter": {"type": "string"}, "_filter": {"type": "string"}}}
    tools = {name: ToolSpec(name=name, description=f"No. {odd.index(name)}", args=args) for name in odd}
    state = State(tools=tools, apps={"fs_read": "No. 6"}, uses=["*", "*:*"])
    offered = [it for it in planning_prompt(state, Guidance()).functions if "No. " in it.description]
    assert len({function.name for function in offered}) == 7
    for function in offered:
        assert_portable(function)
        given = {name: name for name in function.parameters["properties"]}
        [made] = (await ModelPlanner(Scripted(call(function.name, **given)))(state)).steps
        if function.description.endswith("6"):
            assert (made.app, made.goal, made.args) == ("fs_read", "goal", {})
        else:
            assert made.tool == odd[int(function.description[-1])]
            assert made.args == {"$filter": "_filter_2", "_filter": "_filter"}


@pytest.mark.parametrize(
    ("planning", "ahead", "offered"),
    [
        ("auto", False, {"plan", "t"}),
        ("stepwise", False, {"t"}),
        ("ahead", False, {"plan"}),
        ("stepwise", True, {"plan"}),
    ],
)
def test_how_it_plans_decides_which_functions_a_model_gets(planning, ahead, offered):
    result = {"properties": {"rows": {"type": "array", "items": {"properties": {"sku": {}}}}}}
    state = State(tools={"t": ToolSpec(name="t", description="Stock.", result=result)}, ahead=ahead)
    prompt = planning_prompt(state, Guidance(planning=planning))
    assert {function.name for function in prompt.functions} == {"ask_user", "no_matching_function", *offered}
    assert ("Stock." in text_of(prompt), "sku" in text_of(prompt)) == (True, "plan" in offered)


def test_a_model_that_plans_ahead_can_name_only_tools_and_apps_in_a_step():
    state = State(tools={"fs.read": ToolSpec(name="fs.read")}, apps={"billing": "Bills."}, ahead=True)
    [plan] = [each for each in planning_prompt(state, Guidance()).functions if each.name == "plan"]
    fits = jsonschema_rs.validator_for(plan.parameters).is_valid
    steps = [
        {"id": "s", "tool": name, "args": {}, "for_each": "${a}"}
        for name in ("fs_read", "billing", "ask_user")
    ]
    assert [fits({"steps": [step]}) for step in steps] == [True, True, False]


def test_a_signature_names_a_recursive_type_once():
    tool = ToolSpec(name="t", description="Walk\n a tree.", args=tree("integer"), effect="read")
    assert signature("t", tool, 600) == (
        '"t" (read) "Walk a tree."\n  args: {root: reference {leaf: integer, children?: [reference]}}'
    )


def test_a_vast_schema_takes_bounded_space():
    defs = {f"d{n}": {"properties": {k: {"$ref": f"#/$defs/d{n + 1}"} for k in "abc"}} for n in range(25)}
    wide = {f"field{n}": {"type": "string", "description": "x" * 900} for n in range(300)}
    args = {"properties": {"deep": {"$ref": "#/$defs/d0"}} | wide, "$defs": defs | {"d25": {}}}
    assert size(signature("t", ToolSpec(name="t", args=args, description="y" * 99_999), 2_000)) <= 2_000
    assert len(json.dumps(parameters(args))) < 6_000


@pytest.fixture(scope="module")
def many():
    things = (
        "invoice",
        "ticket",
        "parcel",
        "contract",
        "meeting",
        "photo",
        "recipe",
        "song",
        "flight",
        "patient",
    )
    tools = {
        f"{place}.{verb}_{thing}": f"{verb} a {thing} in the {place} system"
        for place in ("north", "south", "east", "west", "central")
        for verb in ("create", "read", "update", "delete", "archive", "share")
        for thing in things
    } | {"zoo.feedAnimals": "Give the penguins their fish."}
    return {name: ToolSpec(name=name, description=text) for name, text in tools.items()}


SMALL = Guidance(tool_tokens=600)


def described(prompt):
    return [
        it.name
        for it in prompt.functions
        if it.name not in ("plan", "ask_user", "no_matching_function", "find_tools")
    ]


def test_of_hundreds_of_tools_the_relevant_named_and_used_ones_are_shown(many):
    state = State(
        goal="Archive the south invoices, then use west.share_song",
        messages=[Message("user", "The penguins look thin")],
        tools=many,
        plan=Plan([Step("a", "east.read_photo")]),
        rejected={"intent": "plan", "plan": {"steps": [{"id": "b", "tool": "north.delete_flight"}]}},
        triggers=[Trigger(Reason.REJECTED, "b", "wrong")],
    )
    shown = described(planning_prompt(state, SMALL))
    assert len(shown) < 20
    wanted = {"south.archive_invoice", "west.share_song", "east.read_photo", "north.delete_flight"}
    assert {name.replace(".", "_") for name in [*wanted, "zoo.feedAnimals"]} <= set(shown)


@pytest.mark.parametrize(
    "first", [call("find_tools", query="feed animal"), give_up("Nothing feeds animals.")]
)
async def test_a_model_gets_at_a_tool_that_it_was_not_shown(many, first):
    wanted = plan(step("s", "zoo.feedAnimals"))
    model = Scripted(first, wanted)
    decided = await ModelPlanner(model, tool_tokens=600)(State(goal="It is lunchtime", tools=many))
    assert decided == Plan([Step("s", "zoo.feedAnimals")])
    assert ["zoo_feedAnimals" in described(prompt) for prompt in model.prompts] == [False, True]


async def test_a_model_may_still_give_up_among_many_tools(many):
    model = Scripted(give_up("Nothing feeds animals."))
    assert isinstance(await ModelPlanner(model, tool_tokens=600)(State(goal="Lunch", tools=many)), GiveUp)
    assert len(model.prompts) == 2


@pytest.fixture(scope="module")
def github():
    if not GITHUB.exists():
        pytest.skip("needs ../shared/data/mcp-github")
    listed = map(json.loads, GITHUB.read_text().splitlines())
    specs = [
        ToolSpec(name=f"gh.{it['name']}", description=it["description"], args=it["inputSchema"])
        for it in listed
    ]
    return {spec.name: spec for spec in specs}


def sample(schema):
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return sample({key: it for key, it in schema.items() if key not in ("anyOf", "oneOf")} | choices[0])
    kind = schema.get("type", "string")
    kind = kind if isinstance(kind, str) else kind[0]
    if kind == "object":
        return {name: sample(each) for name, each in schema.get("properties", {}).items()}
    if kind == "array":
        return [sample(schema.get("items", {}))]
    return schema.get("enum", [{"string": "x", "boolean": True, "null": None}.get(kind, 1)])[0]


def test_every_github_tool_can_be_found_and_planned_with_all_its_arguments(github):
    assert len(planning_prompt(State(tools=github), Guidance(tool_tokens=100_000)).functions) <= 128
    for name, tool in github.items():
        (*_, function) = planning_prompt(State(tools={name: tool}), Guidance()).functions
        assert_portable(function)
        assert fits(function.parameters, sample(tool.args)), name
        assert function.parameters["properties"].keys() == tool.args.get("properties", {}).keys(), name
        assert name in search(github, name.removeprefix("gh."))


@pytest.mark.parametrize(
    ("goal", "tool"),
    [
        ("Merge pull request 12 of octo/site", "merge_pull_request"),
        ("What does README.md contain in octo/site? Get the file.", "get_file_contents"),
        ("Why did the last CI job fail? Show me its logs", "get_job_logs"),
        ("Star the octo/site repo", "star_repository"),
        ("Which branches does octo/site have?", "list_branches"),
        ("Comment on issue 4 that it is fixed", "add_issue_comment"),
        ("Mark all my notifications as read", "mark_all_notifications_read"),
    ],
)
def test_the_right_github_tool_is_among_those_shown(github, goal, tool):
    prompt = planning_prompt(State(goal=goal, tools=github), Guidance())
    assert f"gh_{tool}" in described(prompt)
    assert all(name.replace(".", "_") in text_of(prompt) for name in github)
    assert size(text_of(prompt)) <= 7_000 * BYTES_PER_TOKEN
