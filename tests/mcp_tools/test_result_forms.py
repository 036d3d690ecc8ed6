"""Lists that come in pieces, and secrets in a result whose form an override changes."""

import json
from pathlib import Path

import pytest

from planbus.common.jsonschema.marks import marked_values
from planbus.mcp.config import parse_servers
from planbus.mcp.results import result_value
from planbus.mcp.tool_specs import parse_tool
from planbus.testing import simulate
from support.fake_mcp import READ, FakeServer, takes, tool

ROWS = {"type": "array", "items": {"type": "object"}}


def entry_of(output, **override):
    (config,) = parse_servers({"s": {"command": "run", "overrides": {"*": override}}}, "mcp.json", Path(), {})
    return parse_tool(tool("t", outputSchema=output), config, "default")


def blocks(*values):
    return {"content": [{"type": "text", "text": json.dumps(value)} for value in values]}


@pytest.mark.parametrize("output", [ROWS, takes(result=ROWS) | {"required": ["result"]}])
@pytest.mark.parametrize("count", [0, 1, 2])
def test_an_output_schema_of_a_list_needs_no_override(output, count):
    rows, entry = [{"id": n} for n in range(count)], entry_of(output)
    assert result_value(blocks(*rows), entry) == rows
    assert result_value(blocks({"result": rows} if entry.wrapped else rows), entry) == rows


def test_for_each_names_the_override_that_would_make_a_list(tmp_path):
    steps = [
        {"id": "a", "tool": "s.reply", "args": {"reply": blocks({"id": 1})}},
        {"id": "b", "tool": "s.echo", "for_each": "${a}"},
    ]
    run = simulate(FakeServer(tmp_path, tool("reply", READ), tool("echo", READ)).app, plan={"steps": steps})
    assert '"s.reply" is an MCP tool that returns a list, set "list": true' in run.error.message


@pytest.mark.parametrize("override", ["list", "content", "text"])
@pytest.mark.parametrize("key", [{"writeOnly": True}, {"$ref": "#/$defs/Key"}, {"$ref": "#/properties/old"}])
def test_a_secret_in_a_result_stays_one_under_an_override(override, key):
    output = takes(key=key, old={"writeOnly": True}) | {"$defs": {"Key": {"writeOnly": True}}}
    entry, result = entry_of(output, **{override: True}), {"key": "hunter22"}
    value = result_value(blocks(result) | {"structuredContent": result}, entry)
    assert any("hunter22" in secret for secret in marked_values(entry.spec.result, value))
