"""Every Python snippet runs, and every file that a page shows loads.

A snippet that only defines a tool, a test or a function is also called, beside the tests of its subject.
"""

import json
import logging
import re
import shlex
import sys
import types
from pathlib import Path

import msgspec
import pytest

from cli.harness import planbus
from deployer.topology import _Services
from manual.pages import FENCE, PAGES, every_snippet, snippets, text_of
from planbus import SyncClient
from planbus.admin.accounts import Description
from planbus.app.definition import AppDefinition
from planbus.common.config import parse_strict
from planbus.common.documents import parse_document
from planbus.console.issuer import load_issuer
from planbus.evals import load_cases
from planbus.hosting.triggers import add_trigger_file
from planbus.models.guidance import guidance_of
from planbus.plans.context import ValidationContext
from planbus.plans.parse import parse_plan
from planbus.plans.validate import validate
from planbus.policy.files import load_grant, load_policy
from planbus.policy.policy import Policy
from planbus.testing import simulate
from planbus_schemas.intents import WireIntent
from planbus_schemas.plans import Limits

PRINTS = {
    "docs/agents.md": "{'usd': 7.0}\n",
    "docs/approvals.md": snippets("docs/approvals.md", "text")[0],
    "docs/client.md": "Hello, world\n",
    "docs/world.md": "5 3 confidence: stocktake is the most confident, at 0.9\n",
}
ANSWERS = {"README.md": ("notes.txt", "2 lines"), "docs/planners.md": ("tea", "tea costs 3.5")}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, "python")])
def test_the_python_of_a_page_runs(page, nats, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    monkeypatch.setattr(logging.getLogger("shop"), "handlers", [])
    monkeypatch.setenv("TRACKER_TOKEN", "a-token")
    Path("mcp.json").write_text(snippets("docs/mcp.md", "json")[0])
    Path("cases.yaml").write_text(snippets("docs/testing.md", "yaml")[0])
    Path("notes.txt").write_text("one\ntwo\n")

    exec(compile("\n".join(snippets(page, "python")), page, "exec"), vars(module))
    if isinstance(client := getattr(module, "client", None), SyncClient):
        client.close()
    assert capsys.readouterr().out == PRINTS.get(page, "")
    if page in ANSWERS:
        goal, answer = ANSWERS[page]
        assert simulate(module.app, goal).answer == answer


def load_plan(data):
    """A page need not define the tools that its plan names."""
    plan, problems = parse_plan(data, Limits())
    problems = problems or validate(plan, ValidationContext("default", {}))
    assert [problem for problem in problems if problem.kind != "unknown_tool"] == []


LOADERS = {
    "issuer": lambda _: load_issuer("snippet.yaml"),
    "steps": load_plan,
    "tools": load_grant,
    "users": lambda data: parse_strict(Description, data, "users"),
    "services": lambda data: parse_strict(_Services, data, "services"),
    "triggers": lambda _: add_trigger_file(AppDefinition("default"), "snippet.yaml"),
    "cases": lambda _: load_cases("snippet.yaml"),
    "instructions": lambda data: guidance_of(**data),
    **dict.fromkeys(Policy.model_fields, load_policy),
}


@pytest.mark.parametrize("text", every_snippet("yaml"))
def test_yaml_loads_as_what_it_is(text):
    Path("snippet.yaml").write_text(text)
    data = parse_document(text, "snippet")
    data = {"steps": data} if isinstance(data, list) else data
    kinds = [key for key in LOADERS if key in data]
    assert kinds, "add a loader for this kind of file"
    LOADERS[kinds[0]](data)


@pytest.mark.parametrize("text", every_snippet("json"))
def test_json_parses(text):
    while text := text.strip():
        value, end = json.JSONDecoder().raw_decode(text)
        if "intent" in value:
            msgspec.convert(value, WireIntent)
        text = text[end:]


@pytest.mark.parametrize("page", PAGES)
def test_no_snippet_escapes_under_another_language(page):
    languages = {language for language, _ in FENCE.findall(text_of(page))}
    assert languages <= {"python", "yaml", "json", "sh", "console", "text", "mermaid"}


@pytest.mark.slow
def test_the_quickstart_goes_as_it_says(monkeypatch):
    page = text_of("docs/quickstart.md").split("## Run an app")[1].split("## Test it")[0]
    blocks = FENCE.findall(page)
    assert [language for language, _ in blocks] == ["sh", "text"] * 3
    codes = {"run desk": 3, "run sofa": 1}
    for (_, script), (_, shown) in zip(blocks[::2], blocks[1::2], strict=True):
        for program, *arguments in map(shlex.split, script.splitlines()):
            if program == "cd":
                monkeypatch.chdir(*arguments)
            else:
                assert program == "planbus"
                printed = planbus(*arguments, code=codes.get(" ".join(arguments[:2]), 0)).stdout
        assert re.sub(r"\s+", " ", shown) in re.sub(r"\s+", " ", printed)
    assert Path("orders.txt").read_text() == "lamp 40\ndesk 300\n"
