"""Secrets are planted, and the output of each command is searched for any piece of them."""

import json
import re
from pathlib import Path

import pytest

from cli.harness import plan, step
from planbus.cli.render.live import LiveTree
from planbus.cli.run import watcher

VAULT = ["--app", str(Path(__file__).with_name("vault.py"))]
# Long enough to be cut by a preview, and with what JSON, Python and YAML each escape.
FIRST = 'zqj"é\\ zqj\n' + "zqj-" * 70
SECOND = "xvk-xvk-xvk"
INPUTS = ["--input", f"first={FIRST}", "--input", f"second={SECOND}"]


@pytest.fixture
def shown(nats, command):
    def shown(*arguments, code=0, masks=True):
        said = command(*arguments, code=code)
        text = said.out + said.err
        assert not re.search(r'zqj|xvk|pin"?: 731', text), text
        assert "***" in text or not masks, text
        if "--json" in arguments:
            json.loads(said.out)
        return text

    return shown


@pytest.mark.slow
def test_no_command_shows_a_secret_and_the_tool_gets_it_whole(shown, monkeypatch):
    Path("policy.json").write_text(
        json.dumps({"rules": [{"tool": "*", "review": "ask"}], "retries": {"backoff": 0.001}})
    )
    asks = shown("run", "go", *VAULT, *INPUTS, "--id", "r", "--policy", "policy.json", code=3)
    assert '"user": "ann"' in asks and '"password": "***"' in asks and '"pin": "***"' in asks
    shown("show", "r")
    shown("show", "r", "--json")
    shown("explain", "r")
    shown("approve", "r", "--json")
    assert "in child run" in shown("wait", "r", *VAULT, code=3)
    assert Path("seen").read_text() == FIRST
    shown("deny", "r", masks=False)

    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    monkeypatch.setattr(watcher, "_display", LiveTree)
    assert "ValueError: cannot burn *** for ann" in shown("wait", "r", *VAULT, "--yes", "-v", code=3)
    shown("cancel", "r", "--json")
    shown("wait", "r", *VAULT, "--json", code=1)
    child = next(run["run_id"] for run in json.loads(shown("runs", "--json", masks=False)) if run["parent"])
    for arguments in (
        ["show", "r"],
        ["show", "r", "--events"],
        ["show", child, "--events"],
        ["explain", "r", "--all"],
        ["trace", "r", "--all"],
        ["diff", "r"],
        ["fork", "r", "--before", "store", "--dry-run"],
        ["world", "why", "stored"],
    ):
        shown(*arguments)
        shown(*arguments, "--json")


def test_errors_of_validation_and_of_a_grant_name_the_argument_and_not_its_value(shown):
    literal = plan(step("a", "store", {"logins": [{"user": "ann", "password": ["zqj-zqj"], "pin": 997}]}))
    for verb in (["check", literal[1]], ["run", *literal, "--id", "bad"]):
        text = shown(*verb, *VAULT, code=2)
        assert "logins[0].pin: *** is greater" in text
    assert "997 " not in shown("show", "bad", "--events")
    Path("grant.json").write_text(
        json.dumps({"tools": {"burn": {"args": {"properties": {"token": {"maxLength": 3}}}}}})
    )
    referring = plan(step("a", "burn", {"token": "${input.first}"}))
    text = shown(
        "run",
        *referring,
        *VAULT,
        *INPUTS[:2],
        "--yes",
        "--grant",
        "grant.json",
        "--limit",
        "replans=0",
        code=1,
    )
    assert "outside this executor's grant: token" in text


def test_a_goal_that_spells_a_secret_out_is_masked_once_a_plan_passes_it(shown):
    literal = plan(step("a", "burn", {"token": SECOND}))
    shown("run", f"burn {SECOND}", *literal, *VAULT, code=3)
    shown("runs")


@pytest.mark.parametrize(
    "mistake", [pytest.param({"tool": "brun"}, marks=pytest.mark.slow), {"after": ["nothing"]}]
)
def test_a_rejected_plans_inputs_are_masked(shown, mistake):
    rejected = plan(step("a", "burn", {"token": "${input.second}"}) | mistake)
    shown("run", *rejected, *VAULT, *INPUTS[2:], "--id", "bad", code=2, masks=False)
    shown("show", "bad", "--events")


def test_a_secret_result_is_masked_in_a_plain_argument_and_in_the_answer(shown, caplog):
    steps = [step("t", "issue"), step("u", "spend", {"text": "${t[0].token}"})]
    Path("plan.json").write_text(json.dumps({"steps": steps, "answer": "${t[0].token} has ${u}"}))
    ran = shown("run", "--plan", "plan.json", *VAULT, "--id", "r", "--yes")
    assert "*** has 16" in ran and "spending '***'" in ran + caplog.text
    for arguments in (
        ["show", "r"],
        ["show", "r", "--events"],
        ["show", "r", "--json"],
        ["explain", "r", "--all"],
    ):
        shown(*arguments, masks="--events" in arguments)


def test_an_evaluation_shows_no_secret(shown):
    case = {"name": "c", "goal": "go", "input": {"first": FIRST, "second": SECOND}, "expect": {"answer": 2}}
    case["run"] = {"stubs": {"store": {"echo": FIRST}, "burn": None}}
    Path("cases.json").write_text(json.dumps({"cases": [case]}))
    assert "store#1 returned" in shown("eval", "cases.json", *VAULT, "--json", code=1)
