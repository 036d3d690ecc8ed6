"""What a newcomer is told after a typo in a policy, a forgotten process or a wrong folder."""

from pathlib import Path

import pytest

from cli.harness import APP, plan, planbus, report, step

MISSPELT = "rules: [{tool: sned, review: deny}, {tool: add, review: allow}]"


@pytest.mark.slow
def test_a_router_refuses_a_misspelt_rule_once_tools_are_registered(nats, command):
    Path("policy.yaml").write_text(MISSPELT)
    planbus("executor", *APP, "--register")
    told = command("router", "--policy", "policy.yaml", code=2).err
    assert 'rules[0]: "sned" matches no tool. Did you mean "send"?' in told


def test_check_refuses_a_misspelt_rule(command):
    Path("policy.yaml").write_text(MISSPELT)
    _, file = plan(step("a", "add", {"a": 1}))
    assert 'Did you mean "send"?' in command("check", file, *APP, "--policy", "policy.yaml", code=2).err


@pytest.mark.slow
def test_a_goal_with_no_planner_says_how_to_serve_an_apps_own(nats, command):
    assert "start `planbus planner --app FILE`" in command("run", "anything", code=2).err


@pytest.mark.slow
def test_a_missing_run_may_be_in_another_folder(monkeypatch):
    for name in ("NATS_URL", "PLANBUS_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert "Each folder has its own embedded server" in planbus("show", "elsewhere", code=2).stderr


@pytest.mark.slow
def test_an_approver_can_see_who_a_run_is_for(nats, command):
    sending = plan(step("a", "send", {"text": "hi"}))
    parked = report("run", *sending, *APP, "--principal", "tenant=acme", code=3)
    assert parked["principal"] == {"tenant": "acme"}
    assert 'For: {"tenant": "acme"}' in command("show", parked["run_id"]).out
