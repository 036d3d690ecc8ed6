"""Schemas that their own servers accept, and that do not compile as they stand."""

from pathlib import Path

import pytest

from planbus.common.jsonschema.marks import secret_names
from planbus.common.jsonschema.validate import fits, schema_error
from planbus.mcp.config import parse_servers
from planbus.mcp.elicitation import clarification
from planbus.mcp.tool_specs import parse_tool
from planbus.policy.grant import Grant
from planbus.policy.policy import Policy
from planbus.policy.rule import RuleInput
from planbus.testing import simulate
from planbus_schemas.errors import BadInput
from support.fake_mcp import READ, FakeServer, takes, tool

# JavaScript takes it.
ODD = "^[^]{1,8}$"
TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def entry_of(schema, **override):
    servers = {"s": {"command": "run", "overrides": {"*": override}}}
    (config,) = parse_servers(servers, "mcp.json", Path(), {})
    return parse_tool(tool("t", inputSchema=schema, outputSchema=schema), config, "default")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^[\w-.]+$"}, "a-b.c", "a b"),
        ({"pattern": r"^[.-\d]\[\w-.\][\w-]$"}, "-[a-x]-", "/[a-x]-"),
        (takes(a=TEXT | {"description": None}) | {"required": None}, {}, {"a": 1}),
        (takes(a=TEXT | {"required": True}, b=TEXT | {"required": False}), {"a": ""}, {"b": ""}),
        (takes(required=TEXT, nullable=TEXT) | {"required": ["required"] * 2}, {"required": ""}, {}),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 1, "exclusiveMaximum": False}, 1, 0),
        (TEXT | {"nullable": True, "enum": ["a"]}, None, "b"),
        ({"nullable": True, "allOf": [TEXT]}, None, 1),
        ({"nullable": True, "anyOf": [TEXT]}, None, 1),
        (TEXT | {"nullable": False}, "", None),
        ({"items": [NUMBER, {"$ref": "#/properties/x/items/0"}], "additionalItems": False}, [1, 2], [1, ""]),
        ({"type": "object", "properties": []}, {}, 1),
        ({"const": None, "default": None}, None, 1),
    ],
)
def test_another_spelling_is_checked_as_it_is_meant(schema, good, bad):
    entry = entry_of(takes(x=schema) | {"$schema": "https://spec.openapis.org/oas/3.1/dialect/base"})
    for each in (entry.spec.args, entry.spec.result):
        assert (fits(each, {"x": good}), fits(each, {"x": bad})) == (True, False)
    assert entry.dropped == []


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT | {"pattern": ODD}, "a", 1),
        (TEXT | {"pattern": r"^(\p{L}{1,100}){1,100}$"}, "a", 1),
        ({"type": "text", "maxLength": 1}, "a", "aa"),
        (TEXT | {"$ref": "#/$defs/Missing"}, "a", 1),
        (takes(a="string", b=TEXT), {"a": ""}, {"b": 1}),
        # Each of these would reject the good value, were only the pattern dropped.
        (TEXT | {"not": {"pattern": ODD}}, "a" * 9, 1),
        (TEXT | {"not": {"$ref": "#/$defs/Odd"}}, "a" * 9, 1),
        (TEXT | {"oneOf": [{"pattern": ODD}, {"minLength": 9}]}, "a" * 9, 1),
        (TEXT | {"if": {"pattern": ODD}, "then": False}, "a" * 9, 1),
        (takes(b=TEXT) | {"patternProperties": {ODD: {}}, "additionalProperties": False}, {"a": 1}, {"b": 1}),
        ({"allOf": [{"patternProperties": {ODD: {}}}, takes()], "unevaluatedProperties": False}, {"a": 1}, 1),
        ({"contains": {"pattern": ODD}, "maxContains": 1}, ["a", "a" * 9], []),
    ],
)
def test_a_keyword_is_dropped_and_the_rest_is_checked_and_no_good_value_is_lost(schema, good, bad):
    whole = takes(x=schema, pattern={"pattern": ODD}, other=NUMBER) | {"$defs": {"Odd": {"pattern": ODD}}}
    spec = entry_of(whole).spec
    for each in (spec.args, spec.result):
        assert [fits(each, value) for value in ({"x": good}, {"x": bad}, {"other": ""})] == [
            True,
            False,
            False,
        ]
    assert sorted(spec.args["x-unchecked"]) == ["pattern", "x"]


@pytest.mark.parametrize("count", [3_000, 30_000])
def test_a_vast_schema_is_cut_to_its_top_level_and_keeps_its_secrets(count):
    vast = takes(**{f"f{n}": {"pattern": f"{ODD}{n}"} for n in range(count)})
    spec = entry_of(takes(vast=vast, size=NUMBER, login=takes(key={"writeOnly": True}))).spec
    assert fits(spec.args, {"vast": {"f1": "a"}}) and not fits(spec.args, {"size": ""})
    assert secret_names(spec.args) == ["login"] and list(spec.args["x-unchecked"]) == ["*"]


def test_a_schema_that_is_too_costly_only_as_a_whole_is_cut_too():
    chain = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(30)} | {"d30": TEXT}
    spec = entry_of(takes(a={"$ref": "#/$defs/d0"}, size=NUMBER) | {"$defs": chain}).spec
    assert fits(spec.args, {"a": ""}) and not fits(spec.args, {"size": ""})
    assert list(spec.args["x-unchecked"]) == ["*"]


def test_a_secret_in_a_dropped_keyword_stays_secret():
    assert secret_names(entry_of(takes(x={"patternProperties": {ODD: {"writeOnly": True}}})).spec.args) == [
        "x"
    ]


def test_a_question_with_an_odd_form_is_still_asked():
    _, form = clarification({"message": "Who?", "requestedSchema": takes(name=TEXT | {"pattern": ODD})})
    assert schema_error(form) is None and not fits(form, {"name": 1})


PUSH = takes(branch={"$ref": "#/$defs/Name"}, force={"type": "boolean", "examples": 1}, path={"type": "file"})
PUSH |= {"$defs": {"Name": {"type": "name", "pattern": ODD}}}
MAIN = {"properties": {"branch": {"const": "main"}}}
NOT_MAIN = {"properties": {"branch": {"not": {"const": "main"}}}}
FORCE = {"properties": {"force": {"const": True}}}


def review(spec, rule, **args):
    policy, case = Policy.parse({"rules": [rule]}), RuleInput({}, spec, args)
    refusal = policy.refusal(case, {spec.pool: spec})
    return "in doubt" if refusal else policy.setting("review", case)[0]


@pytest.mark.parametrize(
    ("rule", "args", "verdict"),
    [
        ({"args": MAIN, "review": "deny"}, {"branch": ["main"]}, "in doubt"),
        ({"args": MAIN, "review": "ask"}, {"branch": "main "}, "in doubt"),
        ({"args": {"anyOf": [MAIN]}, "review": "deny"}, {"branch": "main "}, "in doubt"),
        ({"args": {"additionalProperties": {"const": "main"}}, "review": "deny"}, {"branch": 1}, "in doubt"),
        ({"args": NOT_MAIN, "review": "allow"}, {"branch": ["main"]}, "in doubt"),
        ({"args": MAIN, "review": "deny"}, {"branch": "main"}, "deny"),
        ({"args": NOT_MAIN, "review": "allow"}, {"branch": "main"}, "ask"),
        ({"args": MAIN | {"required": ["branch"]}, "review": "deny"}, {}, "ask"),
        ({"args": FORCE, "review": "deny"}, {"branch": "a", "force": False}, "ask"),
        ({"args": FORCE, "review": "allow"}, {"branch": "a", "force": True}, "allow"),
        ({"tool": "s.t", "review": "allow"}, {"branch": "a"}, "allow"),
    ],
)
def test_no_rule_is_slipped_past_by_an_argument_that_lost_a_check(rule, args, verdict):
    assert review(entry_of(PUSH).spec, rule, **args) == verdict


def test_a_check_that_is_lost_at_the_top_puts_every_bound_in_doubt():
    spec = entry_of(takes(force={}) | {"patternProperties": {ODD: TEXT}, "additionalProperties": False}).spec
    assert review(spec, {"args": FORCE, "review": "deny"}, force=False, also_force=True) == "in doubt"


def test_nor_is_a_grant_whose_paths_need_no_schema(tmp_path):
    spec = entry_of(PUSH).spec

    def objection(entry, **args):
        return Grant({"tools": {"s.t": entry}}).objection(spec, args)

    assert '"branch", and the tool\'s schema cannot' in objection({"args": NOT_MAIN}, branch=["main"])
    assert objection({"args": FORCE}, branch="a", force=True) is None
    confined = {"paths": {"path": [str(tmp_path)]}}
    assert objection(confined, path=str(tmp_path / "a")) is None
    assert "confines" in objection(confined, path={"to": "/"})


def test_the_operator_s_own_schema_lifts_the_doubt():
    spec = entry_of(PUSH, inputSchema=takes(branch=TEXT)).spec
    assert review(spec, {"args": NOT_MAIN, "review": "allow"}, branch="dev") == "allow"
    with pytest.raises(BadInput, match=r"inputSchema.*regex"):
        entry_of(PUSH, inputSchema={"pattern": ODD})


def test_such_a_tool_runs_with_a_warning_and_a_call_in_doubt_never_reaches_the_server(tmp_path, caplog):
    fake = FakeServer(tmp_path, tool("push", READ, inputSchema=PUSH))
    plan = {"steps": [{"id": "a", "tool": "s.push", "args": {"branch": ["main"]}}]}
    assert simulate(fake.app, plan=plan).status == "succeeded"
    assert '"s.push" is served without' in caplog.text and "Name.pattern" in caplog.text
    run = simulate(fake.app, plan=plan, policy={"rules": [{"args": MAIN, "review": "deny"}]})
    assert '"inputSchema" in the overrides' in run.error.message
    assert len(fake.noted("call")) == 1
