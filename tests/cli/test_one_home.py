"""Commands and app files that share one embedded server and, as most do, one app name."""

import json
from pathlib import Path

import pytest

from cli.harness import APP, calls, plan, planbus, report, step

APP_FILE = """
import os
from planbus import *
app = App()

@app.tool(effect="{effect}")
def whose(n: int = 0) -> str:
    return "{name}" + os.environ.get("MARK", "")

@app.planner
def plan(state):
    if state.results:
        return Answer(["{name}", *set(state.results["a"])])
    each = list(range({items}))
    return Plan([Step("a", "whose", {{"n": "${{item}}"}}, for_each=each, concurrency=1, delay={delay})])
"""
TOOLS_ONLY = (
    "from planbus import App\napp = App()\n@app.tool(effect='read')\ndef hi() -> str:\n    return 'hi'\n"
)


def app_file(name, effect="write", items=1, delay=0):
    Path(f"{name}.py").write_text(APP_FILE.format(name=name, effect=effect, items=items, delay=delay))
    return ["--app", f"{name}.py"]


@pytest.mark.slow
def test_commands_that_run_at_once_each_use_their_own_code(start):
    commands = {
        name: start("run", "go", *app_file(name, items=20, delay=2), "--json")
        for name in ("one", "two", "three")
    }
    for name, command in commands.items():
        assert json.loads(command.finish())["answer"] == [name, name]


@pytest.mark.slow
def test_another_files_command_does_not_go_on_with_a_waiting_run():
    one = app_file("one", "irreversible")
    planbus("run", "go", *one, "--id", "r", code=3)
    assert report("approve", "r")["run_id"] == "r"
    assert report("run", "go", *app_file("two", "irreversible", delay=0.5), "--yes")["answer"] == [
        "two",
        "two",
    ]
    assert report("wait", "r", *one)["answer"] == ["one", "one"]


@pytest.mark.slow
def test_a_file_with_no_planner_or_check_does_not_wait_for_an_earlier_files():
    planbus("run", *APP, *plan(step("a", "add", {"a": 1})))
    Path("other.py").write_text(TOOLS_ONLY)
    Path("hi.json").write_text(json.dumps({"steps": [step("a", "hi")]}))
    assert report("run", "--app", "other.py", "--plan", "hi.json")["status"] == "succeeded"
    assert report("tools") == []


@pytest.mark.slow
def test_a_response_that_can_no_longer_count_is_refused_with_no_router_running():
    flags = [*APP, *plan(step("a", "send", {"text": "hi"}))]
    Path("policy.yaml").write_text("rules: [{tool: sned, review: deny}]")
    assert 'Did you mean "send"' in planbus("run", *flags, "--policy", "policy.yaml", code=2).stderr
    Path("policy.yaml").write_text("rules: [{tool: send, review: ask}]")
    planbus("run", *flags, "--id", "r", "--policy", "policy.yaml", code=3)
    Path("policy.yaml").write_text("rules: [{tool: send, review: deny}]")
    assert "keeps the policy" in planbus("wait", "r", *APP, "--policy", "policy.yaml", code=2).stderr
    assert report("cancel", "r")["stopping"]
    assert "has been cancelled" in planbus("approve", "r", code=2).stderr
    assert report("wait", "r", *APP, code=1)["status"] == "cancelled"
    assert calls() == []
