"""The refunds example: its README's cases, through its own web handler and approver."""

import json
import os
import re
import runpy
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx2
import pytest

from planbus import Continue, Message, Plan, State
from planbus.hosting.app import definition_of
from planbus.testing import simulate
from support.servers import until
from support.services import Services

EXAMPLE = Path(__file__).parents[2] / "examples" / "refunds"
SORRY = "Sorry, I could not make that refund."
CASES = [
    ("acme", "Hi", "Hello! I can look up an order, or refund it."),
    ("acme", "What about order 17?", "Order 17 was for 40 USD."),
    ("acme", "And order 99?", "I cannot find that order."),
    ("acme", "I want a refund", "Which order?"),
    ("acme", "17", "I have refunded 40 USD of order 17."),
    ("acme", "Refund 300 USD of order 1", SORRY),
    ("trial", "Refund 50 USD of order 3", SORRY),
    ("trial", "Refund order 1", "I cannot find that order."),
    ("acme", "Refund -5 USD of order 1", SORRY),
    ("acme", "Refund 90 USD of order 2", SORRY),
    ("acme", "Refund 30 USD of order 2", SORRY),
]


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runpy.run_path(EXAMPLE / "app.py")["app"]


def refunds():
    with closing(sqlite3.connect("shop.db")) as db:
        return db.execute("SELECT order_id, usd, reversed FROM refunds ORDER BY order_id").fetchall()


@pytest.fixture
def services(app, nats, tmp_path):
    services = Services(tmp_path)
    yield services
    services.kill_all()


def token_for(name, role, *flags):
    command = [sys.executable, "-m", "planbus", "tokens", "create", name, "--tenant", name.partition("-")[0]]
    return subprocess.run(
        [*command, "--role", role, *flags], capture_output=True, text=True, check=True
    ).stdout.strip()


def script(services, name, *args, **env):
    command = [sys.executable, EXAMPLE / name, *args]
    services.processes.append(
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | env)
    )
    return services.processes[-1]


@pytest.mark.slow
def test_two_tenants_each_with_a_token_a_budget_and_an_approver(services):
    files = [part for name in ("policy", "grant") for part in (f"--{name}", EXAMPLE / f"{name}.yaml")]
    [up] = services.ready(
        services.spawn("up", "--app", EXAMPLE / "app.py", *files, "--listen", "127.0.0.1:0")
    )
    console = until(lambda: re.search(r"http://127.0.0.1:\d+", up.log.read_text()))[0]
    api = {}
    for tenant, most in ("acme", "100"), ("trial", "10"):
        script(services, "approver.py", most, console, TOKEN=token_for(f"{tenant}-desk", "approver"))
        token = token_for(f"{tenant}-site", "client", "--to", "refunds", "--goals-only")
        headers = {"Authorization": f"Bearer {token}"}
        api[tenant] = httpx2.Client(
            base_url=f"{console}/api/v1", headers=headers, timeout=60, trust_env=False
        )
    web = script(services, "web.py", "0").stdout.readline().split()[-1]

    def say(tenant, text):
        run = api[tenant].post("/threads/1/messages", json={"app": "refunds", "text": text}).json()["run_id"]
        return run, api[tenant].get(f"/runs/{run}/events").text, api[tenant].get(f"/runs/{run}").json()

    with httpx2.Client(base_url=web, timeout=60, trust_env=False) as http, api["acme"], api["trial"]:
        for tenant, text, reply in CASES:
            lines = map(json.loads, http.post(f"/{tenant}/1", content=text).text.splitlines())
            assert "".join(line["text"] for line in lines if line["kind"] == "text") == reply
        assert len(http.get("/trial/1").text.splitlines()) == 4
        assert http.post("/acme/1", content=b"\xff").status_code == 400

        _, events, report = say("trial", "Refund 5 USD of order 3")
        assert report["reply"] == "I have refunded 5 USD of order 3." and '"by":"trial-desk"' in events
        assert "3 runs per day" in say("trial", "Hi")[2]["error"]["message"]
        run, events, report = say("acme", "Refund order 18")
        assert report["principal"] == {"tenant": "acme", "user": "acme-site"} and '"by":"acme-desk"' in events
        assert api["trial"].get(f"/runs/{run}").status_code == 404
    assert refunds() == [(2, 30, 1), (3, 5, 0), (17, 40, 0), (18, 25, 0)]


def test_the_customer_is_told_the_amount_that_the_approver_corrected(app):
    with simulate(
        app, "Refund order 17", principal={"tenant": "acme"}, policy=EXAMPLE / "policy.yaml"
    ) as run:
        assert run.approve(args={"usd": 10}).answer == "I have refunded 10 USD of order 17."
    assert refunds() == [(17, 10, 0)]


@pytest.mark.parametrize(
    ("then", "made"),
    [
        *((text, [(18, 25, 0)]) for text in ("No, order 18", "No, 18", "No, I meant 18", "No, order 18?")),
        *((text, []) for text in ("Never mind", "No", "No, wrong order", "Not order 17", "Don\u2019t")),
        *((text, []) for text in ("Make it 10.25 USD", "Only 5 of order 17")),
        *((text, [(17, 5, 0)]) for text in ("Only $5", "Only 5 dollars of order #17")),
        ("Make it 0 USD", [(17, 0, 0)]),
        ("And order 18?", [(17, 40, 0)]),
    ],
)
def test_a_message_while_the_refund_waits(app, then, made):
    options = {"principal": {"tenant": "acme"}, "policy": EXAMPLE / "policy.yaml"}
    with simulate(app, "Refund order 17", thread="t", **options) as chat:
        if chat.send(then).questions:
            chat.approve()
        assert (chat.status, refunds()) == ("succeeded", made)


def test_a_refund_that_has_started_is_not_called_off(app):
    said = [Message("user", text) for text in ("Refund order 17", "Never mind")]
    state = State(messages=said, reason="message", plan=Plan([]), statuses={"pay_17": "running"})
    assert definition_of(app).planner(state) == Continue("That refund is already being made.")
