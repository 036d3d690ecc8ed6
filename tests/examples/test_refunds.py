"""The refunds example: its README's cases, through its own web handler and approver."""

import asyncio
import json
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


async def test_only_the_approved_refund_stands(nats, app):
    approving = asyncio.create_task(runpy.run_path(EXAMPLE / "approver.py")["main"]())
    web = subprocess.Popen([sys.executable, EXAMPLE / "web.py", "0"], stdout=subprocess.PIPE, text=True)
    try:
        url = (await asyncio.to_thread(web.stdout.readline)).split()[-1]
        serving = app.serve(policy=EXAMPLE / "policy.yaml", grant=EXAMPLE / "grant.yaml")
        async with serving, httpx2.AsyncClient(base_url=url, timeout=60, trust_env=False) as http:
            for tenant, text, reply in CASES:
                lines = map(json.loads, (await http.post(f"/{tenant}/1", content=text)).text.splitlines())
                assert "".join(line["text"] for line in lines if line["kind"] == "text") == reply
            assert len((await http.get("/trial/1")).text.splitlines()) == 4
            assert (await http.post("/acme/1", content=b"\xff")).status_code == 400
    finally:
        web.kill()
        web.communicate()
        approving.cancel()
        await asyncio.wait([approving])
    assert refunds() == [(2, 30, 1), (17, 40, 0)]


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
