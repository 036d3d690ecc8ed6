"""Filters, bulk actions and corrected approvals at the command line."""

import json
from pathlib import Path

import pytest

from cli.harness import APP, calls, plan, step

ACME = ["--principal", "tenant=acme"]
SENDER = """
from planbus import App

app = App()


@app.tool
def send(text: str) -> None:
    with open("calls", "a") as calls:
        print("send", text, file=calls)
"""


def park(command, run_id, text, tenant="acme", app=APP):
    steps = plan(step("a", "send", {"text": text}))
    command("run", *app, *steps, "--id", run_id, "--principal", f"tenant={tenant}", code=3)


@pytest.mark.slow
def test_failures_are_listed_retried_once_and_deleted(nats, command):
    steps = plan(step("one", "add", {"a": 1}), step("end", "echo", {"value": "bad"}, after=["one"]))
    for run_id, tenant in ("a", "acme"), ("b", "globex"):
        command("run", *APP, *steps, "--id", run_id, "--principal", f"tenant={tenant}", code=1)
    night = [*ACME, "--since", "12h"]
    head, row = command("runs", *night, "--status", "failed", "--tool", "add").out.splitlines()
    assert head.split() == ["RUN", "STATUS", "STARTED", "APP", "TENANT", "ERROR", "GOAL"]
    assert (row.split()[0], row.split()[-2:]) == ("a", ["acme", "gave_up"])
    assert "No run matches" in command("runs", "--until", "yesterday").err

    assert "Would retry 1 run." in command("retry", *night, "--dry-run").out
    [item] = json.loads(command("retry", *night, "--json").out)["done"]
    new = item["retried_as"]
    assert "planbus wait" in item["note"]
    assert "Retried 0 runs. Skipped: 1." in command("retry", *night).out
    assert command("retry", "a").out == f"Run a has already been retried as {new}.\n"
    command("wait", new, *APP, code=1)
    assert calls() == ["add 1", "add 1"]
    assert f"Retried as: {new}" in command("show", "a").out and "A retry of: a" in command("show", new).out
    assert f"(retried as {new})" in command("runs").out
    assert "Reuses: one" in command("retry", "b", "--dry-run").err
    assert "Deleted 2 runs." in command("delete", *ACME, "--error", "gave_up").out


@pytest.mark.slow
def test_a_tenant_that_looks_like_a_number_is_not_taken_for_another(nats, command):
    for run_id, tenant in ("a", "1.1"), ("b", "1.10"):
        principal = "--principal", f"tenant={tenant}", "--principal", "credit=2.50"
        command("run", *APP, *plan(step("one", "add", {"a": 1})), "--id", run_id, *principal)
    [run] = json.loads(command("runs", "--principal", "tenant=1.10", "--json").out)
    assert (run["run_id"], run["principal"]) == ("b", {"tenant": "1.10", "credit": 2.5})
    assert json.loads(command("erase", "--principal", "tenant=1.10", "--json").out)["runs"] == ["b"]
    assert [run["run_id"] for run in json.loads(command("runs", "--json").out)] == ["a"]


@pytest.mark.parametrize("verb", ["retry", "cancel", "delete", "approve", "deny"])
def test_a_command_needs_either_a_run_or_a_filter(command, verb):
    assert "Name a run, or give a filter" in command(verb, code=2).err
    assert "not both" in command(verb, "r", *ACME, code=2).err
    assert "empty value" in command(verb, "--principal", "tenant=", code=2).err
    if verb != "retry":
        assert "Nothing was done" in command(verb, "r", "--dry-run", code=2).err


@pytest.mark.slow
def test_many_approvals_are_shown_and_only_those_are_given(nats, command, terminal):
    park(command, "a", "first")
    park(command, "b", "theirs", "globex")
    shown = command("approve", *ACME, "--tool", "send", "--dry-run").out
    assert '"first"' in shown and "theirs" not in shown and "Would approve 1 question." in shown
    assert "Add --yes" in command("approve", *ACME, code=2).err
    screen = terminal("approve", *ACME)
    screen.expect("Approve 1 question, as above?")
    park(command, "c", "unseen")
    screen.type("yes\n")
    assert "Approved 1 question." in screen.finish()
    command("wait", "a", *APP)
    command("wait", "c", *APP, code=3)
    assert "Denied 1 question." in command("deny", "--principal", "tenant=globex", "--yes").out
    command("wait", "b", *APP, code=1)
    assert "Cancelled 1 run." in command("cancel", "--status", "waiting").out
    command("wait", "c", *APP, code=1)
    assert calls() == ["send first"]


@pytest.mark.slow
def test_an_approval_corrects_its_call(nats, command, terminal):
    Path("sender.py").write_text(SENDER)
    app = ["--app", "sender.py"]
    for run_id, flags in ("a", ["--arg", "text=42"]), ("b", ["--args", '{"text": "right"}']):
        park(command, run_id, "wrong", app=app)
        assert "not a JSON object" in command("approve", run_id, "--args", "{}", code=2).err
        assert "with text corrected" in command("approve", run_id, *flags).out
        command("wait", run_id, *app)
    screen = terminal("run", *app, *plan(step("a", "send", {"text": "wrong"})))
    screen.expect("Approve? [yes/no]")
    screen.type("yes please\n")
    screen.expect("type yes KEY=VALUE")
    screen.type("yes text='two words'\n")
    screen.finish()
    assert calls() == ["send 42", "send right", "send two words"]
