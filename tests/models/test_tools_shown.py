"""The reply's schema, tools' signatures, and the choice among many tools."""

import json
from pathlib import Path

import pytest

from planbus import GiveUp, Plan, State, Step
from planbus.common.jsonschema.validate import fits, schema_error
from planbus.models.guidance import Guidance
from planbus.models.planner import ModelPlanner
from planbus.models.prompt import planning_prompt
from planbus.models.quoting import BYTES_PER_TOKEN, size
from planbus.models.relevance import search, select
from planbus.models.signatures import signature
from planbus_schemas.codes import Reason
from planbus_schemas.intents import Message, Trigger
from planbus_schemas.tools import ToolSpec
from support.scripted import Scripted, answer, give_up, intent, plan, ref, step, text_of

GITHUB = Path(__file__).parents[3] / "shared/data/mcp-github/tools.jsonl"


def tree(leaf):
    """Recursive, under a name that the reply's schema uses too."""
    children = {"type": "array", "items": {"$ref": "#/$defs/reference"}}
    node = {
        "type": "object",
        "properties": {"leaf": {"type": leaf}, "children": children},
        "required": ["leaf"],
    }
    root = {"root": {"$ref": "#/$defs/reference"}}
    return {"type": "object", "properties": root, "required": ["root"], "$defs": {"reference": node}}


def schema_for(tools, **state):
    specs = {name: ToolSpec(name=name, args=args) for name, args in tools.items()}
    schema = planning_prompt(State(tools=specs, **state), Guidance()).schema
    assert schema_error(schema) is None
    return schema


def test_recursive_schemas_stay_apart_and_take_references_at_any_depth():
    schema = schema_for({"team:fs.read-ü/x": tree("integer"), "words": tree("string")})

    def takes(tool, leaf):
        root = {"leaf": ref("a"), "children": [ref("a"), {"leaf": ref("a"), "children": [{"leaf": leaf}]}]}
        return fits(schema, plan(step("s", tool, {"root": root})))

    assert [takes("team:fs.read-ü/x", leaf) for leaf in (1, ref("a", "n"), "a", ref("a * 2"))] == [
        True,
        True,
        False,
        False,
    ]
    assert [takes("words", leaf) for leaf in (1, "a")] == [False, True]
    assert not takes("other", 1)
    assert not fits(schema, plan(step("s", "words")))
    options = {"for_each": ref("a"), "after": ["a"], "observe": True, "optional": True}
    assert fits(schema, plan(step("s", "words", {"root": {"fill_in": "a tree"}}, **options)))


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
def test_what_an_odd_schema_takes_the_reply_may_hold(args, given):
    assert fits(args, given)
    assert fits(schema_for({"t": args}), plan(step("s", "t", given)))


def test_only_what_can_be_done_now_is_offered():
    def offered(**state):
        replies = {"plan": plan(step("s", "t")), "answer": answer(1, "a"), "continue": intent("continue")}
        return [kind for kind, reply in replies.items() if fits(schema_for({"t": {}}, **state), reply)]

    under_way = {"plan": Plan([Step("a", "t"), Step("b", "t")]), "results": {"a": 1}}
    assert offered() == ["plan"]
    assert offered(**under_way, reason=Reason.OBSERVATION) == ["plan", "answer", "continue"]
    assert offered(**under_way, reason=Reason.FINISHED) == ["plan", "answer"]


async def test_a_goal_can_be_given_to_another_app():
    reply = plan({"id": "s", "why": "", "app": "billing", "goal": "Refund order 7"})
    model = Scripted(reply)
    decided = await ModelPlanner(model)(State(apps={"billing": "Handles refunds."}, uses=["billing"]))
    assert decided == Plan([Step("s", app="billing", goal="Refund order 7")])
    assert "Handles refunds." in model.told()
    assert fits(model.prompts[0].schema, reply)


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
    assert len(json.dumps(schema_for({"t": args}))) < 100_000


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
        json.loads(line.split(" (")[0]) for line in text_of(prompt).splitlines() if "(irreversible)" in line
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
    assert wanted | {"zoo.feedAnimals"} <= set(shown)


@pytest.mark.parametrize(
    "first", [intent("find_tools", query="feed animal"), give_up("Nothing feeds animals.")]
)
async def test_a_model_gets_at_a_tool_that_it_was_not_shown(many, first):
    wanted = plan(step("s", "zoo.feedAnimals"))
    model = Scripted(first, wanted)
    decided = await ModelPlanner(model, tool_tokens=600)(State(goal="It is lunchtime", tools=many))
    assert decided == Plan([Step("s", "zoo.feedAnimals")])
    assert [fits(prompt.schema, wanted) for prompt in model.prompts] == [False, True]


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
    prompt = planning_prompt(State(tools=github), Guidance(tool_tokens=100_000))
    assert len(described(prompt)) == 117
    for name, tool in github.items():
        assert fits(prompt.schema, plan(step("s", name, sample(tool.args)))), name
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
    selection = select(github, goal, (), 6_000)
    assert f"gh.{tool}" in selection.shown
    assert len(selection.shown) + len(selection.listed) == 117
    assert size("\n".join([*selection.shown.values(), *selection.listed])) <= 6_000 * BYTES_PER_TOKEN
