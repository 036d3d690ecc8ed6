import json
import shlex

import pytest

from cli.harness import APP, calls, plan, planbus, report, step

SEND = step("a", "send", {"text": "hi"})


@pytest.mark.slow
def test_a_waiting_run_goes_on_by_the_commands_that_it_prints(nats):
    parked = planbus("--namespace", "other", "run", *APP, *plan(SEND), "--id", "it's", code=3).stderr
    assert '{"text": "hi"}' in parked
    assert calls() == []
    approve, _, wait = (shlex.split(line)[1:] for line in parked.splitlines() if " planbus " in line)
    assert "--app FILE" in planbus(*approve, "--by", "ada", "--reason", "looks right").stderr
    assert planbus(*wait).stdout == "sent\n"
    shown = planbus("show", "it's", "--namespace", "other").stdout
    assert 'approved by ada (looks right): a, send {"text": "hi"}' in shown
    lines = planbus("show", "it's", "--events", "--namespace", "other").stdout.splitlines()
    assert json.loads(lines[-1])["status"] == "succeeded"


@pytest.mark.slow
def test_a_denied_call_never_runs(nats):
    (question,) = report("run", *APP, *plan(SEND), "--id", "r", code=3)["questions"]
    assert (question["kind"], question["tool"], question["args"]) == ("approval", "send", {"text": "hi"})
    planbus("deny", "r")
    assert "a: failed: denied" in planbus("wait", "r", *APP, "--yes", code=1).stderr
    assert calls() == []


@pytest.mark.slow
def test_yes_gives_approvals_only_and_answers_take_the_form_that_fits(nats):
    asks = [step(kind, "ask", {"kind": kind}) for kind in ("integer", "string")]
    steps = plan(SEND, *asks, step("both", "echo", {"value": ["${integer}", "${string}"]}))
    parked = report("run", *APP, *steps, "--id", "r", "--yes", code=3)
    ids = {question["step"]: question["id"] for question in parked["questions"]}
    assert (ids.keys(), calls()) == ({"integer", "string"}, ["send hi"])
    assert "does not fit" in planbus("answer", "r", ids["integer"], "many", code=2).stderr
    planbus("answer", "r", ids["integer"], "-5")
    planbus("answer", "r", ids["string"], "12345")
    assert report("wait", "r", *APP)["answer"] == [-5, "12345"]


@pytest.mark.slow
def test_an_unknown_outcome_is_resolved_by_a_persons_answer(nats):
    parked = planbus("run", *APP, *plan(step("a", "crash")), "--id", "r", "--yes", code=3, crashes=True)
    assert "planbus answer r q1 succeeded" in parked.stderr
    planbus("answer", "r", "q1", "succeeded")
    assert report("wait", "r", *APP)["status"] == "succeeded"


@pytest.mark.slow
def test_a_cancellation_is_stored_with_no_router(nats):
    planbus("run", *APP, *plan(SEND), "--id", "r", code=3)
    assert "is stored" in planbus("cancel", "r", "--by", "ada").stdout
    assert "Cancelled by ada" in planbus("wait", "r", *APP, code=1).stderr
