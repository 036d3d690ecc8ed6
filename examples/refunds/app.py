"""A support agent that looks up orders and refunds them. The principal has `tenant`."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import BaseModel

from planbus import (
    Action,
    Answer,
    App,
    Ask,
    Continue,
    GiveUp,
    Intent,
    Plan,
    State,
    Step,
    SyncContext,
    ToolError,
)

app = App("refunds")

SCHEMA = Path(__file__).with_name("shop.sql").read_text()
REFUSAL = r"\b(never mind|cancel|stop|don\W?t|not|wrong)\b|^no\b[^0-9]*$"
NUMBER = r"-?[0-9](?:[.,]?[0-9])*"
AMOUNT = rf"\$ ?({NUMBER})|({NUMBER}) ?(?:usd|dollars?|\$)"
UNCLEAR = 'Please name one order, and any amount in whole dollars, as in "Refund 10 USD of order 17".'
STARTED = ("running", "succeeded", "unknown")


class Order(BaseModel):
    email: str
    usd: int


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    """One connection for each call, since calls run in threads. It takes the write lock first."""
    with closing(sqlite3.connect("shop.db", timeout=30)) as db, db:
        db.executescript(f"BEGIN IMMEDIATE; {SCHEMA}")
        yield db


def own_order(db: sqlite3.Connection, order: int, ctx: SyncContext) -> Order:
    """The tenant comes from the principal, which no plan can change."""
    if (tenant := ctx.principal.get("tenant")) is None:
        raise ToolError("the run has no tenant. Give it one with --principal tenant=NAME")
    row = db.execute("SELECT email, usd FROM orders WHERE id = ? AND tenant = ?", [order, tenant]).fetchone()
    if row is None:
        raise ToolError(f"tenant {tenant} has no row {order} in orders")
    return Order(email=row[0], usd=row[1])


@app.tool(effect="read")
def find_order(order: int, ctx: SyncContext) -> Order:
    """Look up an order by its number."""
    with transaction() as db:
        return own_order(db, order, ctx)


@app.tool(effect="write", idempotent=True)
def refund(order: int, usd: int, ctx: SyncContext) -> str:
    """Refund an order, or part of it. Returns the refund's key."""
    with transaction() as db:
        paid = own_order(db, order, ctx).usd
        db.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?, 0)", [ctx.idempotency_key, order, usd])
        query = "SELECT total(usd) FROM refunds WHERE order_id = ? AND NOT reversed"
        if db.execute(query, [order]).fetchone()[0] > paid:
            raise ToolError(f"the refunds of order {order} would pass the {paid} USD that was paid")
    return ctx.idempotency_key


@app.tool(effect="write", idempotent=True)
def reverse(key: str) -> None:
    """Take a refund back, by its key."""
    with transaction() as db:
        db.execute("UPDATE refunds SET reversed = 1 WHERE key = ?", [key])


@app.tool(effect="irreversible")
def notify(order: int, text: str, ctx: SyncContext) -> None:
    """Send an email to the address on an order."""
    with transaction() as db:
        if "@" not in (email := own_order(db, order, ctx).email):
            raise ToolError(f'"{email}" is no email address')


@app.planner
def plan(state: State) -> Intent:
    """Goes by a few words. `--model` puts a language model in its place."""
    if state.failures:
        missing = any(key.startswith("order_") for key in state.failures)
        reply = "I cannot find that order." if missing else "Sorry, I could not make that refund."
        return GiveUp("; ".join(each.message for each in state.failures.values()), reply=reply)
    # Each message of this run may correct the ones before it.
    said = [each.content.lower() for each in state.messages[state.messages_before :] if each.role == "user"]
    if state.reason == "message" and state.plan:
        if any(key.startswith("pay_") and now in STARTED for key, now in state.statuses.items()):
            return Continue("That refund is already being made.")
        objects = re.search(rf"{REFUSAL}|^no\b", said[-1])
        if not objects and (said[-1].endswith("?") or not re.search(NUMBER, said[-1])):
            return Continue("I am still working on it.")
    if re.search(REFUSAL, said[-1]):
        return Answer("All right, I will leave it.")
    orders = latest([re.findall(NUMBER, re.sub(AMOUNT, " ", each)) for each in said])
    amounts = latest([["".join(found) for found in re.findall(AMOUNT, each)] for each in said])
    is_whole = all(re.fullmatch("-?[0-9]{1,9}", each) for each in orders + amounts)
    if len(orders) > 1 or len(amounts) > 1 or not is_whole:
        return Answer(UNCLEAR)
    wants_refund = any("refund" in each for each in said)
    if not orders:
        return Ask("Which order?") if wants_refund else Answer("Hello! I can look up an order, or refund it.")
    order = abs(int(orders[0]))
    find, pay = Step(f"order_{order}", "find_order", {"order": order}), f"pay_{order}"
    if not wants_refund:
        return Plan([find], answer=f"Order {order} was for ${{{find.id}.usd}} USD.")
    usd = int(amounts[0]) if amounts else f"${{{find.id}.usd}}"
    made = {"order": order, "usd": usd} | state.corrections.get(pay, {})
    text = f"I have refunded {made['usd']} USD of order {made['order']}."
    undo = Action(tool="reverse", args={"key": f"${{{pay}}}"})
    steps = [
        find,
        Step(pay, "refund", {"order": order, "usd": usd}, after=[find.id], undo=undo),
        Step(f"mail_{order}", "notify", {"order": made["order"], "text": text}, after=[pay]),
    ]
    return Plan(steps, answer=text)


def latest(found: list[list[str]]) -> list[str]:
    """What was found in the last message that had any."""
    return next(filter(None, reversed(found)), [])
