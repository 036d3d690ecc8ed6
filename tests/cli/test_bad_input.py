import json
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from cli.harness import APP, calls, plan, planbus, report, step

FIRST = step("first", "add", {"a": 1})


def refused(*arguments, saying):
    done = planbus(*arguments, code=2)
    for words in saying:
        assert words in done.stderr
    assert calls() == []
    return done


@pytest.mark.slow
def test_every_problem_of_a_plan_is_named_with_its_fix_and_no_step_runs(nats):
    steps = [
        step("typo", "sned", {"text": "x"}),
        step("hen", "echo", after=["egg"]),
        step("egg", "echo", after=["hen"]),
        step("dangling", "echo", {"value": "${frist}"}),
        step("typed", "add", {"a": "one"}),
    ]
    saying = [
        'plan.json, step "typo": there is no tool "sned". Did you mean "send"?',
        "in a cycle",
        "Remove a reference",
        'plan.json, step "dangling"',
        'Did you mean "first"?',
        'plan.json, step "typed"',
        "integer",
    ]
    refused("run", *APP, *plan(FIRST, *steps), saying=saying)
    refused("check", "plan.json", *APP, saying=saying)


@pytest.mark.slow
def test_a_repeated_id_is_refused(nats):
    refused("run", *APP, *plan(FIRST, FIRST), saying=["this id is repeated", "Give each its own"])


@pytest.mark.slow
def test_a_plan_past_a_limit_is_refused(nats):
    flags = plan(*(step(f"s{n}", "add", {"a": n}) for n in range(10_001)))
    refused("run", *APP, *flags, saying=["plan.json: the plan has 10,001 steps", "raise limits.plan_steps"])


@pytest.mark.slow
def test_a_malformed_plan_is_refused_before_any_server_starts(tmp_path):
    done = refused("run", *plan({**FIRST, "argz": {}}), "--json", saying=['plan.json, step "first"', "argz"])
    found = json.loads(done.stdout)
    assert (found["run_id"], found["status"], found["error"]["code"]) == (None, "failed", "invalid_plan")
    assert not (tmp_path / "planbus-home").exists()


@pytest.mark.slow
def test_a_broken_app_file_is_refused_with_its_line():
    Path("broken.py").write_text("import planbus\nimport no_such_module\n")
    refused("run", "go", "--app", "broken.py", saying=["broken.py, line 2", "no_such_module", "Install it"])


@pytest.mark.slow
def test_a_lifespan_that_raises_is_named(nats):
    Path("living.py").write_text(
        "import planbus\ndef life():\n    raise OSError('no database')\n    yield\n"
        "app = planbus.App(lifespan=life)\n"
    )
    refused("up", "--app", "living.py", saying=["living.py, line 3", "lifespan", "no database"])


@pytest.mark.slow
def test_a_lifespan_that_raises_while_closing_does_not_change_the_result(nats):
    Path("living.py").write_text(
        "import planbus\ndef life():\n    yield\n    raise OSError('stuck')\n"
        "app = planbus.App(lifespan=life)\napp.planner(lambda state: planbus.Answer('done'))\n"
    )
    done = planbus("run", "go", "--app", "living.py")
    assert done.stdout == "done\n"
    assert "lifespan failed while closing: OSError: stuck" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("role", "fix"), [("planner", "@app.planner"), ("executor", "@app.tool")])
def test_a_service_with_nothing_to_serve_says_so(role, fix):
    Path("empty.py").write_text("import planbus\napp = planbus.App()\n")
    refused(role, "--app", "empty.py", saying=["empty.py has no", fix])


@pytest.mark.slow
def test_an_unreachable_server_is_named():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    refused("--nats", f"nats://{address}", "run", *APP, *plan(FIRST), saying=[address, "Start"])


@pytest.mark.slow
def test_a_server_that_is_too_old_is_named():
    def pretend(listener):
        with listener.accept()[0] as peer, peer.makefile("rb") as lines:
            info = {"server_id": "old", "version": "2.9.0", "max_payload": 1 << 20, "headers": True}
            peer.sendall(f"INFO {json.dumps(info | {'jetstream': True, 'proto': 1})}\r\n".encode())
            for line in lines:
                if line.startswith(b"PING"):
                    peer.sendall(b"PONG\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=pretend, args=[listener], daemon=True).start()
        url = f"nats://127.0.0.1:{listener.getsockname()[1]}"
        refused("run", *APP, *plan(FIRST), "--nats", url, saying=["2.9.0", "2.14"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "saying"),
    [
        (["--input", "a=1", "--input", "a=2"], "is repeated"),
        (["--input", "a"], "KEY=VALUE"),
        (["--limit", "stpes=1"], "steps"),
        (["--grant", "grant.yaml"], "Add --app"),
        (["--policy", "policy.yaml"], "Add --app"),
        (["--bogus"], "No such option"),
    ],
)
def test_a_mistake_in_the_flags_still_gives_one_json_value(flags, saying):
    assert saying in report("run", "go", *flags, code=2)["error"]["message"]


@pytest.mark.slow
def test_a_repeated_yaml_key_is_refused():
    Path("plan.yaml").write_text("steps: []\nsteps: []\n")
    refused("run", "--plan", "plan.yaml", saying=["plan.yaml, line 2", "repeated", "Keep one"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "encoding"), [("bom.yaml", "utf-8-sig"), ("UPPER.YAML", "utf-8")])
def test_a_plan_reads_the_same_however_it_was_saved(nats, name, encoding):
    text = "steps:\r\n- {id: a, tool: echo, args: {value: [no, 2026-01-02, é]}}\r\nanswer: ${a}\r\n"
    Path(name).write_bytes(text.encode(encoding))
    assert report("run", *APP, "--plan", name)["answer"] == ["no", "2026-01-02", "é"]


@pytest.mark.slow
def test_a_plan_in_utf16_is_refused_with_the_fix():
    Path("plan.yaml").write_text("steps: []\n", encoding="utf-16")
    refused("run", "--plan", "plan.yaml", saying=["plan.yaml", "UTF-16", "Save the file as UTF-8"])


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "planbus", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"pydantic", "nats", "rich.console", "msgspec", "asyncio"}
    assert planbus("--version").stdout.startswith("planbus 0.")
