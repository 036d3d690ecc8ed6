import json
import socket
from pathlib import Path

import pytest

from planbus.common.jsonschema.validate import fits
from planbus.hosting.app import definition_of
from planbus.hosting.loading import specs_of
from planbus.mcp.config import parse_servers
from planbus.mcp.tool_specs import parse_tool
from planbus.plans.context import ValidationContext
from planbus.plans.parse import parse_plan
from planbus.plans.validate import validate
from planbus_schemas.errors import BadInput
from planbus_schemas.plans import Limits
from support.calls import outcome_of, serving
from support.fake_mcp import READ, WRITE, FakeServer, takes, tool

GITHUB = Path(__file__).parents[3] / "shared/data/mcp-github/tools.jsonl"
TREE = {
    **takes(root={"$ref": "#/$defs/Node"}),
    "$defs": {"Node": takes(size={"type": "integer"}, children={"items": {"$ref": "#/$defs/Node"}})},
}


def spec_of(raw, **entry):
    (config,) = parse_servers({"s": {"command": "run", **entry}}, "mcp.json", Path(), {})
    return parse_tool(raw, config, "default").spec


def problems(specs, *steps):
    plan, found = parse_plan({"steps": list(steps)}, Limits())
    found += validate(plan, ValidationContext("default", {spec.pool: spec for spec in specs}, {}, Limits()))
    return [problem.message for problem in found]


@pytest.mark.parametrize(
    ("hints", "override", "effect", "idempotent"),
    [
        ({}, {}, "irreversible", False),
        (READ | {"idempotentHint": False}, {}, "read", True),
        (WRITE, {}, "write", False),
        (WRITE | {"idempotentHint": True}, {}, "write", True),
        ({"destructiveHint": False}, {}, "irreversible", False),
        ({"openWorldHint": False}, {}, "irreversible", False),
        ({}, {"effect": "read"}, "read", True),
        (READ, {"effect": "irreversible"}, "irreversible", False),
        (READ, {"idempotent": False}, "read", False),
    ],
)
def test_hints_are_read_cautiously_and_an_override_wins(hints, override, effect, idempotent):
    spec = spec_of(tool("t", hints), overrides={"t": override})
    assert (spec.name, spec.effect, spec.idempotent) == ("s.t", effect, idempotent)


def test_a_tool_s_own_override_beats_patterns_and_the_first_pattern_beats_the_rest():
    overrides = {"g*": {"timeout": 5}, "*": {"effect": "read", "timeout": 9}, "s.get": {"effect": "write"}}
    spec = spec_of(tool("get"), overrides=overrides)
    assert (spec.effect, spec.timeout) == ("write", 5)


async def test_an_override_that_names_no_tool_stops_the_start(tmp_path):
    fake = FakeServer(tmp_path, tool("get_env", READ), overrides={"get_evn": {"effect": "irreversible"}})
    with pytest.raises(BadInput, match=r'overrides: "get_evn" matches no tool.*Did you mean "get_env"'):
        await specs_of(definition_of(fake.app))


async def test_an_operator_chooses_the_tools_and_is_warned_of_unused_patterns(tmp_path, caplog):
    choices = {"includeTools": ["a*", "z*"], "excludeTools": ["s.ab"], "disabledTools": ["ac"]}
    fake = FakeServer(tmp_path, *map(tool, ["aa", "ab", "ac", "b"]), **choices)
    assert [spec.name for spec in await specs_of(definition_of(fake.app))] == ["s.aa"]
    assert '"z*" matches no tool' in caplog.text


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_a_malformed_tool_spoils_no_other_and_a_remote_ref_is_not_fetched(tmp_path, caplog, era):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        remote = takes(x={"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"})
        bad = [
            *(7, {"inputSchema": {}}, tool("first", READ), tool("own")),
            tool("list", inputSchema={"type": "array"}),
            tool("half", description="\ud83d"),
        ]
        odd = [
            {"name": "bare"},
            tool("text", inputSchema="object", outputSchema=[], annotations=7),
            tool("typo", inputSchema=takes(x={"type": "text"})),
            tool("dangling", inputSchema=takes(x={"$ref": "#/$defs/None"})),
            tool("hint", {"readOnlyHint": "yes"}),
            tool("huge", description="x" * 300_000),
            tool("far_in", inputSchema=remote),
            tool("far_out", outputSchema=remote),
        ]
        fake = FakeServer(tmp_path, tool("first"), *bad, *odd, tool("tree", inputSchema=TREE), era=era)
        fake.app.tool(name="s.own")(lambda: None)
        specs = await specs_of(definition_of(fake.app))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert {spec.name[2:] for spec in specs} == {"first", "own", "tree", *(each["name"] for each in odd)}
    assert {spec.effect for spec in specs} == {"irreversible"}
    assert caplog.text.count("Skipped the tool") == len(bad)
    assert caplog.text.count('Schema: properties.x["$ref"]') == 3
    assert next(spec.args for spec in specs if spec.name == "s.tree") == TREE


def test_recursive_schemas_are_checked_at_depth_in_arguments_and_in_unwrapped_results():
    wrapped = {**takes(result={"$ref": "#/$defs/Node"}), "required": ["result"], "$defs": TREE["$defs"]}
    specs = [spec_of(tool("t", READ, inputSchema=TREE, outputSchema=wrapped))]

    def second(size):
        args = {"root": {"children": [{"children": [{"size": size}]}]}}
        return problems(specs, {"id": "a", "tool": "s.t"}, {"id": "b", "tool": "s.t", "args": args})

    assert second("${a.children[0].size}") == []
    assert "must be an integer" in second("big")[0]
    assert 'Did you mean "size"' in second("${a.sise}")[0]
    assert not fits(specs[0].result, {"children": [{"size": "big"}]})


def test_a_misspelt_argument_is_caught_though_the_schema_admits_others():
    specs = [spec_of(tool("t", inputSchema=takes(dryRun={"type": "boolean"})))]
    assert (
        'Did you mean "dryRun"' in problems(specs, {"id": "a", "tool": "s.t", "args": {"dry_run": True}})[0]
    )
    assert problems(specs, {"id": "a", "tool": "s.t", "args": {"colour": "red"}}) == []


def test_a_tool_with_no_arguments_may_say_so_loosely():
    for schema in ({}, {"type": "object", "properties": None, "required": None}):
        assert spec_of(tool("t", inputSchema=schema)).args == {"type": "object"}


def test_no_secret_is_registered():
    raw = tool("t", description="Uses hunter22.", inputSchema=takes(key={"default": "hunter22"}))
    assert "hunter22" not in repr(spec_of(raw, env={"DB_PASSWORD": "hunter22"}))


@pytest.mark.parametrize(
    "env", [{"AUTH_METHOD": "password"}, {"URL": "postgres://postgres:password@db/shop"}, {"KEY": "string"}]
)
def test_masking_changes_nothing_that_a_schema_requires_or_allows(env):
    method = {"enum": ["password", "key"], "default": "password"}
    schema = takes(
        password={"$ref": "#/$defs/password"},
        method=method,
        description={"const": {"description": "password"}},
        title={"type": "string", "pattern": "^password", "format": "password"},
    ) | {
        "required": ["password"],
        "dependentRequired": {"method": ["password"]},
        "$defs": {"password": {"type": "string"}},
    }
    spec = spec_of(tool("t", inputSchema=schema, outputSchema=schema), env=env)
    assert spec.args == spec.result == schema


def test_a_secret_is_masked_in_every_annotation_of_a_schema():
    annotations = {"title": "hunter22", "description": "?key=%68unter22", "examples": [{"type": "hunter22"}]}
    schema = takes(required={"anyOf": [annotations | {"x-note": ["hunter22"]}]}, enum={"items": annotations})
    assert "unter22" not in repr(spec_of(tool("t", inputSchema=schema), env={"DB_PASSWORD": "hunter22"}))


def sample(schema):
    if "enum" in schema:
        return schema["enum"][0]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return sample({key: schema[key] for key in schema.keys() & {"type"}} | options[0])
    kind = schema.get("type", "string")
    kind = kind if isinstance(kind, str) else kind[0]
    if kind == "object":
        return {name: sample(schema["properties"][name]) for name in schema.get("required", ())}
    if kind == "array":
        return [sample(schema["items"])]
    return {"string": "x" * schema.get("minLength", 1), "boolean": True}.get(kind, schema.get("minimum", 1))


@pytest.mark.slow
@pytest.mark.skipif(not GITHUB.exists(), reason="needs the GitHub MCP server's tools")
async def test_all_of_github_s_tools_register_and_run_in_one_plan(tmp_path, nats):
    tools = [json.loads(line) for line in GITHUB.read_text().splitlines()]
    fake = FakeServer(tmp_path, *tools, overrides={"*": {"text": True}})
    async with serving(fake.app) as client:
        specs = await client.tools()
        assert len(specs) == len(tools) == 117
        steps = [{"id": spec.name[2:], "tool": spec.name, "args": sample(spec.args)} for spec in specs]
        outcome = await (await client.submit(plan={"steps": steps})).result(60)
        assert outcome.status == "succeeded", outcome
        assert "owner is missing" in (await outcome_of(client, "s.list_issues")).error.message
    assert {entry["tool"] for entry in fake.noted("call")} == {each["name"] for each in tools}
