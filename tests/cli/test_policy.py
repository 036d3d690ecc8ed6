"""`planbus policy`."""

import json
from pathlib import Path

import pytest

from cli.harness import APP, calls, plan, planbus, step
from planbus_schemas.tools import ToolSpec
from support.parts import a_bus

SEND = step("a", "send", {"text": "hi"})


def write(review):
    Path("policy.yaml").write_text(f"rules: [{{tool: send, review: {review}}}]")
    return "policy.yaml"


@pytest.mark.slow
def test_a_policy_is_applied_shown_listed_and_cleared(nats, command):
    assert "no policy of the namespace" in command("policy", "show").err
    for review in "allow", "allow", "deny":
        command("policy", "apply", write(review), "--by", "ada")
    Path("shown.yaml").write_text(command("policy", "show").out)
    assert "version 2" in command("policy", "apply", "shown.yaml").out
    first = json.loads(command("policy", "show", "--at-version", "1", "--json").out)
    assert (first["policy"], first["by"]) == ({"rules": [{"tool": "send", "review": "allow"}]}, "ada")
    assert "denied" in command("run", *APP, *plan(SEND), code=1).err
    assert "policy apply" in command("run", *APP, *plan(SEND), "--policy", write("allow"), code=2).err
    command("policy", "clear")
    command("run", *APP, *plan(SEND), "--policy", write("allow"))
    assert calls() == ["send hi"]
    listed = command("policy", "history").out.splitlines()[1:]
    assert [line.split()[0] for line in listed] == ["3", "2", "1"]
    assert listed[0].endswith("cleared") and listed[1].endswith("policy apply policy.yaml")


def test_a_commands_policy_is_stored_for_nobody_else(nats, command):
    for review, code in ("allow", 0), ("deny", 1):
        command("run", *APP, *plan(SEND), "--policy", write(review), code=code)
    command("run", *APP, *plan(SEND), code=3)
    assert json.loads(command("policy", "history", "--json").out) == []


def test_bad_input_changes_nothing(nats, command):
    assert "'allow', 'ask' or 'deny'" in command("policy", "apply", write("never"), code=2).err
    assert "no version 7" in command("policy", "show", "--at-version", "7", code=2).err
    assert "no policy" in command("policy", "clear", code=2).err
    assert "app name" in command("policy", "history", "--to", "a b", code=2).err


@pytest.mark.slow
async def test_a_misspelt_rule_is_not_stored(nats):
    async with a_bus() as bus:
        await bus.registry.register([ToolSpec(name="drop_table")])
        Path("typo.yaml").write_text("rules: [{tool: drop_tabel, review: deny}]")
        assert "drop_table" in planbus("policy", "apply", "typo.yaml", code=2).stderr
        assert await bus.policies.get(None) is None
