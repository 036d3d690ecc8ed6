import json
import signal
from pathlib import Path

import pytest

from cli.harness import APP, calls, plan, planbus, report, step
from support.servers import until


@pytest.mark.slow
def test_a_client_says_what_to_start_and_separate_services_finish_its_run(nats, start):
    executor = start("executor", *APP).expect("ready")
    (add,) = [tool for tool in report("tools") if tool["name"] == "add"]
    assert (add["executors"], add["effect"], add["args"]["required"]) == (1, "write", ["a"])
    assert "still served" in planbus("tools", "--forget", "default:add", code=2).stderr
    executor.process.terminate()
    executor.finish()

    client = start("run", *plan(step("a", "add", {"a": 1}))).expect("No router is running")
    services = [start("router"), start("planner", *APP)]
    client.expect('No executor serves "add"')
    services.append(start("executor", *APP))
    assert client.finish() == "2\n"
    for service in services:
        service.expect("ready").process.terminate()
    for service in services:
        service.finish()

    assert [run["status"] for run in report("runs", "--status", "succeeded")] == ["succeeded"]
    planbus("tools", "--forget", "default:add")
    assert report("check", "plan.json", code=2)["problems"][0]["kind"] == "unknown_tool"


@pytest.mark.slow
def test_the_first_signal_lets_a_call_finish(nats, start):
    up = start("up", *APP).expect("ready")
    client = start("run", *plan(step("a", "hold")), "--json")
    until(calls)
    up.process.terminate()
    up.expect("Finishing")
    Path("go").touch()
    up.finish()
    assert json.loads(client.finish())["answer"] == "held"


@pytest.mark.slow
def test_cancel_says_what_still_runs_and_a_second_signal_aborts(nats, start):
    up = start("up", *APP).expect("ready")
    planbus("run", *plan(step("a", "hold")), "--id", "r", "--detach")
    until(calls)
    assert ": a." in planbus("cancel", "r").stdout
    up.process.terminate()
    up.expect("Finishing").process.terminate()
    up.finish(128 + signal.SIGTERM)


@pytest.mark.slow
def test_a_router_services_policy_cannot_be_overridden_and_outlives_it(nats, start):
    Path("policy.yaml").write_text("rules: [{tool: send, review: allow}]")
    flags = [*APP, *plan(step("a", "send", {"text": "hi"}))]
    router = start("router", "--policy", "policy.yaml").expect("ready")
    Path("other.yaml").write_text("rules: [{review: allow}]")
    assert "this one differs" in planbus("run", *flags, "--policy", "other.yaml", code=2).stderr
    router.process.terminate()
    router.finish()
    assert "Applying the policy" in planbus("run", *flags).stderr
    assert calls() == ["send hi"]


@pytest.mark.slow
def test_check_and_tools_need_no_server_with_an_app(tmp_path):
    plan(step("a", "send", {"text": "spam"}))
    assert "spam is not sent" in planbus("check", "plan.json", *APP, code=2).stderr
    plan(step("a", "send", {"text": "ham"}))
    assert report("check", "plan.json", *APP) == {"ok": True, "problems": []}
    assert "Add two numbers." in planbus("tools", *APP).stdout
    assert not (tmp_path / "planbus-home").exists()
