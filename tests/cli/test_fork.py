"""`fork`, `fill` and a child run's questions at the command line."""

import json
from pathlib import Path

import pytest

from cli.harness import APP, calls, plan, step
from support.model_server import ModelServer

STEPS = [step("one", "add", {"a": 1}), step("two", "add", {"a": "${one}"})]
NESTING = """
from planbus import App, Plan, Step

app = App()
app.tool(name="send")(lambda: "sent")
app.planner(lambda state: Plan([Step("a", "send")], answer="${a}"))
"""


@pytest.mark.slow
def test_a_fork_reuses_names_what_it_repeats_and_waits_for_a_person(nats, command):
    command(
        "run", *APP, *plan(*STEPS, step("end", "echo", {"value": "bad"}, after=["two"])), "--id", "r", code=1
    )
    fixed = plan(*STEPS, step("end", "echo", {"value": "${two}"}))
    dry = json.loads(command("fork", "r", *fixed, "--dry-run", "--json").out)
    assert (dry["reused"], dry["to_run"], dry["repeats"]) == (["one", "two"], ["end"], [])
    assert command("fork", "r", *APP, *fixed).out == "3\n"
    said = command("fork", "r", *APP, *fixed, "--before", "two", "--id", "f", code=3).err
    assert 'two: add {"a": 2}, which took effect' in said and "planbus approve f q1" in said
    assert calls() == ["add 1", "add 2"]
    command("wait", "f", *APP, "--yes")
    assert calls() == ["add 1", "add 2", "add 2"]
    assert "No difference." in command("diff", "f", fixed[-1]).out
    assert 'Did you mean "two"?' in command("fork", "r", "--before", "twoo", code=2).err
    assert 'There is no run "nope"' in command("fork", "nope", code=2).err


def test_a_fork_asks_about_what_another_fork_of_the_family_has_done(nats, command):
    command("run", *APP, *plan(step("end", "echo", {"value": "bad"})), "--id", "r", code=1)
    command("fork", "r", *APP, "--id", "f", code=1)
    command("fork", "f", *APP, *plan(STEPS[0]), "--id", "g")
    said = command("fork", "r", *APP, *plan(STEPS[0]), code=3).err
    assert 'one: add {"a": 1}, which took effect in run g' in said and calls() == ["add 1"]


@pytest.mark.slow
def test_a_plan_file_is_filled_by_the_model_that_run_is_given(nats, command):
    job = plan(step("say", "echo", fill=["value"], why="greet"))
    with ModelServer({"value": "${input.hello}"}) as server:
        assert command("run", *APP, *job, "--model", server.name).out == "${input.hello}\n"


def test_run_exits_on_a_childs_question_and_wait_goes_on_after_a_response_to_the_child(nats, command):
    Path("nesting.py").write_text(NESTING)
    job = plan({"id": "sub", "app": "default", "goal": "send it"})
    parked = json.loads(command("run", "--app", "nesting.py", *job, "--json", code=3).out)
    command("approve", parked["questions"][0]["child"]["run_id"])
    assert command("wait", parked["run_id"], "--app", "nesting.py").out == "sent\n"
