"""Refund an order and tell the customer. The input is `order` and `usd`, and the principal has `tenant`."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from planbus import Action, App, Continue, Intent, Plan, State, Step, SyncContext, ToolError

app = App("refunds")

SCHEMA = Path(__file__).with_name("shop.sql").read_text()


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    """One connection for each call, since calls run in threads. It takes the write lock first."""
    with closing(sqlite3.connect("shop.db", timeout=30)) as db, db:
        db.executescript(f"BEGIN IMMEDIATE; {SCHEMA}")
        yield db


def own_order(db: sqlite3.Connection, order: int, ctx: SyncContext) -> tuple[str, int]:
    """The tenant comes from the principal, which no plan can change."""
    if (tenant := ctx.principal.get("tenant")) is None:
        raise ToolError("the run has no tenant. Give it one with --principal tenant=NAME")
    row = db.execute("SELECT email, usd FROM orders WHERE id = ? AND tenant = ?", [order, tenant]).fetchone()
    if row is None:
        raise ToolError(f"{tenant} has no order {order}")
    return row[0], row[1]


@app.tool(effect="read")
def find_customer(order: int, ctx: SyncContext) -> str:
    """The email address on an order."""
    with transaction() as db:
        return own_order(db, order, ctx)[0]


@app.tool(effect="write", idempotent=True)
def refund(order: int, usd: int, ctx: SyncContext) -> str:
    """Refund part of an order, and return the refund's key. A repeated call adds nothing."""
    with transaction() as db:
        _, paid = own_order(db, order, ctx)
        db.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?, 0)", [ctx.idempotency_key, order, usd])
        query = "SELECT total(usd) FROM refunds WHERE order_id = ? AND NOT reversed"
        if db.execute(query, [order]).fetchone()[0] > paid:
            raise ToolError(f"the refunds of order {order} would pass the {paid} USD that was paid")
    return ctx.idempotency_key


@app.tool(effect="write", idempotent=True)
def reverse(key: str) -> None:
    """Take a refund back."""
    with transaction() as db:
        db.execute("UPDATE refunds SET reversed = 1 WHERE key = ?", [key])


@app.tool(effect="irreversible")
def notify(email: str, text: str) -> str:
    """Stands in for sending an email."""
    if "@" not in email:
        raise ToolError(f'"{email}" is no email address')
    return f"Told {email}: {text}"


@app.planner
def plan(state: State) -> Intent:
    if state.failures:
        return Continue()  # The run fails with that step's own error, and is undone.
    order, undo = "${input.order}", Action(tool="reverse", args={"key": "${pay}"})
    return Plan(
        steps=[
            Step("customer", "find_customer", {"order": order}),
            Step("pay", "refund", {"order": order, "usd": "${input.usd}"}, after=["customer"], undo=undo),
            Step("mail", "notify", {"email": "${customer}", "text": "${input.usd} USD back"}, after=["pay"]),
        ],
        answer="${mail}",
    )
