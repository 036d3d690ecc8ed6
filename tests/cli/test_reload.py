"""`up --reload`, with real processes and the embedded server."""

import contextlib
import json
import os
import re
import signal
import sys
import urllib.request
from pathlib import Path

import pytest

import planbus
from cli import harness
from support.servers import until

pytestmark = pytest.mark.slow

APP = """
import os, time
from pathlib import Path
from planbus import App
from lib import words

app = App()

@app.tool(effect="read")
def greet() -> str:
    return words.GREETING

@app.tool(effect="read")
def pid() -> int:
    return os.getpid()

@app.tool(effect="write", idempotent=True)
def slow() -> str:
    with open("calls", "a") as calls:
        calls.write("began\\n")
    while not Path("go").exists():
        time.sleep(0.01)
    return words.GREETING

@app.tool
def pay() -> str:
    return words.GREETING
"""


def save(name, text):
    """As many editors do: by a rename."""
    Path(f"{name}.tmp").write_text(text)
    os.replace(f"{name}.tmp", name)


def calling(tool):
    return {"steps": [{"id": "a", "tool": tool}], "answer": "${a}"}


def ready(up, times):
    until(lambda: up.log.read_text().count("planbus is ready") >= times, what=f"start {times}")


def has_ended(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, 0)
        status = Path(f"/proc/{pid}/stat")
        return status.exists() and ") Z " in status.read_text()
    return True


@pytest.fixture(autouse=True)
def files(own_folder, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    Path("lib").mkdir()
    Path("lib/words.py").write_text("GREETING = 'one'")
    Path("app.py").write_text(APP)


@pytest.fixture
def client():
    with planbus.connect_sync() as client:
        client.answer = lambda tool: client.submit(plan=calling(tool)).result(60).answer
        yield client


def test_a_save_serves_the_new_code_and_keeps_the_console_the_server_and_parked_runs(start):
    up = start("up", "--app", "app.py", "--reload", "--listen", "127.0.0.1:0").expect("is ready")
    link, token = re.search(r"(http://\S+)#token=(\S+)", up.log.read_text()).groups()
    addresses = {path: path.read_bytes() for path in Path(os.environ["PLANBUS_HOME"]).glob("*.json")}
    assert addresses

    def api(path):
        request = urllib.request.Request(link + path, headers={"Authorization": f"Bearer {token}"})
        with urllib.request.urlopen(request) as reply:
            return reply.read().decode()

    parked = harness.report("run", *harness.plan(harness.step("a", "pay")), code=3)["run_id"]
    # The same size and time, by which alone Python checks its cache.
    before = os.stat("lib/words.py")
    Path("lib/next").write_text("GREETING = 'two'")
    os.utime("lib/next", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.replace("lib/next", "lib/words.py")
    ready(up, 2)
    assert parked in api("api/v1/runs")
    assert addresses == {path: path.read_bytes() for path in addresses}
    harness.planbus("approve", parked)
    assert harness.report("wait", parked)["answer"] == "two"
    Path("notes.py").write_text("# No part of the app.")
    up.process.send_signal(signal.SIGINT)
    up.finish()
    assert up.log.read_text().count("Reloading") == 1


def test_an_error_is_printed_and_the_next_save_recovers(start, client):
    save("lib/words.py", "GREETING = (")
    up = start("up", "--app", "app.py", "--reload", "--no-console").expect("Save a file")
    assert "words.py, line 1: SyntaxError" in up.log.read_text()
    waiting = client.submit(plan=calling("greet"))
    save("lib/words.py", "from lib.more import GREETING")
    up.expect("No module named 'lib.more'")
    until(lambda: up.log.read_text().count("Save a file") == 2, what="the second failure")
    Path("lib/more.py").write_text("GREETING = 'more'")
    assert waiting.result(60).answer == "more"
    os.rename("app.py", "app.py~")
    up.expect("There is no app file")
    Path("app.py").write_text(APP.replace("words.GREETING", "'back'"))
    ready(up, 2)
    assert client.answer("greet") == "back"


def test_a_call_under_way_is_finished_and_not_repeated(start, client):
    up = start("up", "--app", "app.py", "--reload", "--no-console")
    up.expect("is ready")
    run = client.submit(plan=calling("slow"))
    until(harness.calls, what="the call")
    save("lib/words.py", "GREETING = 'two'")
    up.expect("Waiting for the work")
    save("lib/words.py", "GREETING = 'three'")
    Path("go").touch()
    ready(up, 2)
    assert (run.result(60).answer, harness.calls(), client.answer("greet")) == ("one", ["began"], "three")


def test_the_files_of_flags_are_watched(start, client):
    plan = json.dumps(calling("greet"))
    server = Path(__file__).with_name("notes_server.py")
    servers = {"mcpServers": {"notes": {"command": sys.executable, "args": [str(server)]}}}
    given = {
        "policy.yaml": ["{}", "rules: [{tool: greet, review: deny}]"],
        "grant.yaml": ["tools: {'*': {}}", "tools: {greet: {}}"],
        "triggers.yaml": ["triggers: {}", "triggers: {t: {fact: k, plan: plan.json}}"],
        "plan.json": [plan, plan + "\n"],
        "mcp.json": [json.dumps(servers), json.dumps(servers, indent=1)],
    }
    flags = []
    for name, (first, _) in given.items():
        save(name, first)
        flags += [] if name == "plan.json" else [f"--{Path(name).stem}", name]
    up = start("up", "--app", "app.py", "--reload", "--no-console", *flags)
    for number, (name, (_, second)) in enumerate(given.items(), 1):
        ready(up, number)
        save(name, second)
        up.expect(f"change to {name}")
    ready(up, len(given) + 1)
    assert 'executor of 1 tool of "default", 1 trigger' in up.log.read_text()
    assert client.submit(plan=calling("greet")).result(60).error.code == "denied"


@pytest.mark.parametrize("how", ["ctrl-c", "ctrl-c twice", "kill"])
def test_no_process_is_left(terminal, how):
    up = terminal("up", "--app", "app.py", "--reload", "--listen", "127.0.0.1:0")
    up.expect("is ready")
    with planbus.connect_sync() as client:
        child = client.submit(plan=calling("pid")).result(60).answer
        client.submit(plan=calling("slow"))
    until(harness.calls, what="the call")
    os.killpg(up.process.pid, signal.SIGKILL if how == "kill" else signal.SIGINT)
    if how != "kill":
        up.expect("Finishing the work")
        assert not has_ended(child)
        Path("go").touch() if how == "ctrl-c" else os.killpg(up.process.pid, signal.SIGINT)
    up.finish({"ctrl-c": 0, "ctrl-c twice": 130, "kill": -9}[how])
    until(lambda: has_ended(child), what="the serving process to end")
    until(lambda: not any(Path(os.environ["PLANBUS_HOME"]).glob("*.json")), what="the server to stop")


def test_a_mistake_that_no_save_can_fix_ends_the_command(nats):
    assert "no file to watch" in harness.planbus("up", "--reload", code=2).stderr
    assert "no app file" in harness.planbus("up", "--reload", "--no-console", "--app", "ap.py", code=2).stderr
