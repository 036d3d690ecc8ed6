"""The publish example through the real command, with its monitor up and down."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from manual.pages import snippets
from support.servers import until

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "publish"
BIN = Path(sys.executable).parent


def planbus(*words):
    return subprocess.run([BIN / "planbus", *words], stdin=subprocess.DEVNULL, capture_output=True, text=True)


def feed(site):
    return [json.loads(line) for line in (site / "feed.jsonl").read_text().splitlines()]


@pytest.fixture
def web(tmp_path):
    """The address at which the working folder is served."""
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def monitor(nats):
    with subprocess.Popen([BIN / "planbus", "executor", "--app", EXAMPLE / "monitor.py"]) as process:
        try:
            until(lambda: "confirm_live" in planbus("tools").stdout, what="the monitor")
            yield process
        finally:
            process.terminate()


@pytest.fixture
def publish(tmp_path):
    shutil.copytree(EXAMPLE / "posts", tmp_path / "posts")
    shutil.copy(EXAMPLE / "grant.yaml", tmp_path)

    def publish(post, url):
        done = planbus(
            *("run", "--app", EXAMPLE / "app.py", "--plan", EXAMPLE / "plan.yaml", "--json"),
            *("--policy", EXAMPLE / "policy.yaml", "--grant", tmp_path / "grant.yaml"),
            *("--input", f"post={tmp_path}/posts/{post}", "--input", f"site={tmp_path}/site"),
            *("--input", f"url={url}"),
        )
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    return publish


@pytest.mark.slow
def test_the_readme_publishes_one_post_confirmed_and_one_not(tmp_path):
    script = "".join(snippets("examples/publish/README.md", "sh"))
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    shell = subprocess.Popen(
        ["bash", "-ec", script], cwd=ROOT, env=env, stdin=subprocess.DEVNULL, start_new_session=True
    )
    try:
        assert shell.wait(100) == 0
    finally:
        # A script that stops early leaves its monitor behind.
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)
    assert [entry["confirmed"] for entry in feed(next(tmp_path.glob("*/site")))] == [True, None]


@pytest.mark.slow
def test_with_the_monitor_down_the_rest_finishes_and_nobody_is_asked(monitor, publish, web, tmp_path):
    monitor.terminate()
    monitor.wait()
    report = publish("opening.txt", f"{web}/site")
    assert (report["status"], report["questions"], report["plan_version"]) == ("succeeded", [], 1)
    assert report["answer"] == {"url": f"{web}/site/opening.html", "confirmed": None}

    recorded = json.loads(planbus("show", report["run_id"], "--json").stdout)["steps"]
    assert recorded.pop("confirm")["error"]["code"] == "unavailable"
    assert {step["status"] for step in recorded.values()} == {"succeeded"}
    site = tmp_path / "site"
    assert "Bring a bicycle &amp; we" in (site / "opening.html").read_text()
    assert 'href="opening.html"' in (site / "index.html").read_text()
    assert feed(site) == [{"title": "The workshop opens on Monday", **report["answer"]}]


@pytest.mark.slow
def test_with_the_monitor_up_a_live_page_is_confirmed_and_any_other_undone(monitor, publish, web, tmp_path):
    assert publish("opening.txt", f"{web}/site")["answer"]["confirmed"] is True
    site = tmp_path / "site"
    before = {path.name: path.read_bytes() for path in site.iterdir()}

    shutil.copytree(site, tmp_path / "stale-mirror")
    (tmp_path / "posts" / "opening.txt").write_text("The workshop opens on Tuesday")
    for changed_or_new in ("opening.txt", "hours.txt"):
        report = publish(changed_or_new, f"{web}/stale-mirror")
        assert (report["error"]["code"], report["steps"]["upload"]["status"]) == ("contradiction", "undone")
        assert {path.name: path.read_bytes() for path in site.iterdir()} == before
