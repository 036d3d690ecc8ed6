"""The refunds example: its README's cases, with its own approver and client."""

import asyncio
import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "refunds"
CASES = {
    "acme 1 30": "Told ann@example.com: 30 USD back",
    "acme 1 300": "denied by refund-desk: over 100 USD",
    "trial 3 15": "denied by refund-desk: over 10 USD",
    "trial 3 50": "the policy denies this call",
    "trial 1 5": "trial has no order 1",
    "acme 1 -5": "outside this executor's grant",
    "acme 2 90": "would pass the 80 USD",
    "acme 2 30": "is no email address",
}


async def test_only_the_approved_refund_stands(nats, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    app, approver, client = (runpy.run_path(EXAMPLE / f"{name}.py") for name in ("app", "approver", "client"))
    async with app["app"].serve(policy=EXAMPLE / "policy.yaml", grant=EXAMPLE / "grant.yaml"):
        approving = asyncio.create_task(approver["main"]())
        try:
            for arguments, said in CASES.items():
                await client["main"](*arguments.split())
                assert said in capsys.readouterr().out
        finally:
            approving.cancel()
            await asyncio.wait([approving])
    with closing(sqlite3.connect("shop.db")) as db:
        refunds = db.execute("SELECT order_id, usd, reversed FROM refunds ORDER BY order_id").fetchall()
    assert refunds == [(1, 30, 0), (2, 30, 1)]
