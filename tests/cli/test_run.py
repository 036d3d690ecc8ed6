import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from cli.harness import APP, COMMAND, calls, plan, planbus, report, step
from support.servers import until


@pytest.mark.slow
def test_a_goal_is_planned_revised_and_answered_as_text(nats):
    done = planbus("run", *APP, "--id", "r", "--", "--odd [b]goal\x1b")
    assert done.stdout == "--odd [b]goal\x1b\n"
    assert "[bold]no[/bold] \\u001b[2J\\u202e good" in done.stderr
    assert "plan revised to v2" in done.stderr
    assert "\x1b" not in done.stderr
    assert '~ args.value: "bad" →' in planbus("diff", "r").stdout
    plan(step("fetch", "echo", {"value": "bad"}), step("more", "echo"))
    assert [added["id"] for added in report("diff", "r@1", "plan.json")["added"]] == ["more"]
    assert "from 1 to 2" in planbus("diff", "r@3", "r", code=2).stderr


@pytest.mark.slow
def test_inputs_are_json_only_where_they_strictly_are(nats):
    given = {"a": "1", "b": "007", "c": "NaN", "d": '{"x": [1]}', "e": "x=y", "f": "1e999", "g": "é"}
    flags = [word for key, value in given.items() for word in ("--input", f"{key}={value}")]
    steps = plan(step("a", "echo", {"value": {key: f"${{input.{key}}}" for key in given}}))
    done = planbus("run", *APP, *steps, *flags, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert json.loads(done.stdout) == given | {"a": 1, "d": {"x": [1]}}


@pytest.mark.slow
def test_what_tools_print_stays_out_of_the_json(nats):
    done = planbus("run", *APP, *plan(step("a", "noisy")), "--json")
    assert json.loads(done.stdout)["answer"] == "quiet"
    assert "printed by the tool" in done.stderr
    assert "printed by its child" in done.stderr


@pytest.mark.slow
def test_decisions_are_printed_with_their_rules_and_a_fan_out_in_counts(nats):
    steps = plan(
        step("fan", "echo", {"value": "${item}"}, for_each=list(range(300))),
        step("a", "busy", fallbacks=[{"tool": "echo", "args": {"value": "bad"}}], after=["fan"]),
    )
    done = planbus("run", *APP, *steps, code=1)
    for words in ("300 of 300 items", "a: retry in", "[default retries]", "a: fallback to echo", "stopping"):
        assert words in done.stderr
    assert "(gave_up, in the planner layer)" in done.stderr
    assert len(done.stderr.splitlines()) < 40
    assert done.stdout == ""


@pytest.mark.slow
def test_closed_pipes_do_not_fail_a_run(nats):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "run", *APP, *plan(step("a", "add", {"a": 1}))]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=writer, stderr=writer, timeout=60)
    os.close(writer)
    assert (done.returncode, calls()) == (0, ["add 1"])


@pytest.mark.slow
def test_the_same_id_joins_a_run_and_another_submission_is_refused(nats):
    command = ["run", *APP, *plan(step("a", "add", {"a": 1})), "--id", "once"]
    assert planbus(*command).stdout == planbus(*command).stdout == "2\n"
    assert "Choose another id" in planbus(*command, "--input", "x=1", code=2).stderr
    assert calls() == ["add 1"]


@pytest.mark.slow
def test_a_detached_run_keeps_its_policy_until_a_wait_picks_it_up(nats):
    Path("policy.yaml").write_text("rules: [{principal: {tier: gold}, review: allow}]")
    flags = [*plan(step("a", "send", {"text": "hi"})), "--policy", "policy.yaml", "--principal", "tier=gold"]
    run_id = planbus("run", *APP, *flags, "--detach").stdout.strip()
    assert calls() == []
    assert planbus("wait", run_id, *APP).stdout == "sent\n"


@pytest.mark.slow
def test_ctrl_c_leaves_the_run_to_be_waited_for(nats, start):
    command = start("run", *APP, *plan(step("a", "tick")), "--id", "r", "--json").expect("3/7 chewing")
    command.process.send_signal(signal.SIGINT)
    assert json.loads(command.finish(130))["status"] == "running"
    command.expect("planbus wait r --app").expect("planbus cancel r")
    Path("go").touch()
    assert report("wait", "r", *APP)["status"] == "succeeded"


@pytest.mark.slow
def test_two_commands_share_the_embedded_server_and_leave_no_process(start, tmp_path):
    def users_of_the_home():
        listing = subprocess.run(["ps", "-Aww", "-o", "args"], capture_output=True, text=True, check=True)
        return [line for line in listing.stdout.splitlines() if str(tmp_path / "planbus-home") in line]

    flags = plan(step("a", "hold"))
    commands = [start("run", *APP, *flags) for _ in range(2)]
    until(lambda: calls() == ["hold", "hold"])
    assert users_of_the_home()
    Path("go").touch()
    assert [command.finish() for command in commands] == ["held\n", "held\n"]
    until(lambda: not users_of_the_home(), what="the server to leave")
