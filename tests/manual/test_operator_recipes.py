"""The recipes that open tenants.md and releases.md, and what releases.md says of a change."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from manual.pages import rows, snippets
from planbus import App
from support.cluster import free_port

pytestmark = pytest.mark.slow

RELEASES = "docs/releases.md"


def shell(script, folder):
    """Runs a script that may leave services behind. In it, `ready N` waits until N of them have started."""
    ready = 'ready() { until [ "$(grep -c "planbus is ready" "$LOG")" -ge $1 ]; do sleep 0.1; done; }'
    log, out = folder / "stderr", folder / "stdout"
    env = os.environ | {"LOG": str(log), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with log.open("w") as stderr, out.open("w") as stdout:
        process = subprocess.Popen(
            ["bash", "-ec", f"{ready}\n{script}"],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        assert process.wait(120) == 0, log.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return out.read_text()


def test_two_tenants_are_budgeted_kept_apart_and_erased(nats, tmp_path):
    page, title = "docs/tenants.md", "# Serving tenants"
    (tmp_path / "app.py").write_text(*snippets(page, "python", title))
    (tmp_path / "policy.yaml").write_text(*snippets(page, "yaml", title))
    up = "planbus up --app app.py --policy policy.yaml --listen 127.0.0.1:8420 &\nready 1\n"
    script = up + "".join(snippets(page, "sh", title))

    printed = shell(script.replace("8420", str(free_port())), tmp_path)

    *_, first, third, other = map(json.loads, re.findall(r"^\{.*", printed, re.M))
    assert first["answer"] == "invoices: 3 hits in the documents of acme"
    assert (third["error"]["code"], other["error"]["code"]) == ("budget_exceeded", "not_found")
    assert re.search(r"acme +\$1.00 per day +\$0.80", printed) and "Erased 3 runs" in printed


def test_a_parked_run_finishes_on_the_next_release(nats, tmp_path):
    title = "# Deploying new code under parked runs"
    start, deploy, finish = snippets(RELEASES, "sh", title)

    printed = shell(f"{start}ready 1\n{deploy}ready 2\n{finish}", tmp_path)

    assert printed.endswith(*snippets(RELEASES, "text", title))
    assert (tmp_path / "shop/orders.txt").read_text() == "desk 300\n"


def release(pay, effect="write"):
    app = App()
    app.tool(name="pay", effect=effect)(pay)
    return app


def pay(usd: int) -> int:
    return usd


def pay_renamed(amount: int) -> int:
    return amount


ASK = {"rules": [{"tool": "pay", "review": "ask"}]}
CHANGES = {
    "The planned arguments no longer fit": (release(pay_renamed), ASK, "tool_changed"),
    "A stricter `effect`": (release(pay, "irreversible"), ASK, "tool_changed"),
    "A rule now denies": (release(pay), {"rules": [{"tool": "pay", "review": "deny"}]}, "denied"),
    "`allowed_tools` no longer lists": (release(pay), ASK | {"allowed_tools": ["other"]}, "denied"),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_a_run_that_waits_for_approval_meets_a_change_as_the_page_says(client, change):
    app, policy, code = CHANGES[change]
    async with release(pay).serve(policy=ASK):
        run = await client.submit(plan={"steps": [{"id": "a", "tool": "pay", "args": {"usd": 7}}]})
        async with contextlib.aclosing(client.questions()) as questions:
            await anext(questions)
    async with app.serve(policy=policy):
        await run.approve()
        outcome = await run.result(timeout=30)

    assert outcome.error.code == code
    table = rows(RELEASES, "## What a parked run does after a change")
    (says,) = (row[1] for row in table if change in row[0])
    assert f"fails with `{code}`" in says
