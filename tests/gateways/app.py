"""An app for outside clients. The first word of a message says what its planner does."""

import asyncio
import json
import os
from pathlib import Path

from pydantic import BaseModel, SecretStr

from planbus import Answer, App, Ask, Context, Continue, GiveUp, Plan, State, Step, ToolError


class Order(BaseModel):
    order: int = 0


app = App("shop", input=Order)


def note(event, **more):
    with Path(os.environ["LEDGER"], "ledger.jsonl").open("a") as ledger:
        print(json.dumps({"event": event, **more}), file=ledger)


class Item(BaseModel):
    name: str
    usd: float


@app.tool(effect="read")
def item(name: str) -> Item:
    """Look an item up."""
    if name == "sofa":
        raise ToolError("we sell no sofa")
    return Item(name=name, usd=3.5)


@app.tool(effect="read")
def login(password: SecretStr) -> str:
    raise ToolError(f"{password.get_secret_value()} is wrong")


@app.tool
def refund(order: int) -> str:
    note("refund", order=order)
    return f"refunded {order}"


@app.tool(effect="write")
async def ship(ctx: Context) -> str:
    return f"{await ctx.ask('How many?', {'type': 'integer', 'minimum': 1})} shipped"


@app.tool(effect="write")
async def work(ctx: Context, gate: str) -> str:
    note("start", gate=gate)
    ctx.stream("Working")
    while not Path(os.environ["LEDGER"], f"gate-{gate}").exists():
        ctx.progress("still at it")
        if ctx.cancelled:
            note("cancelled", gate=gate)
            raise ToolError("stopped")
        await asyncio.sleep(0.05)
    return "Working is done."


@app.planner
def plan(state: State):
    """Orders and refunds."""
    verb, _, rest = state.goal.partition(" ")
    if verb == "login":
        attempt = Plan([Step("a", verb, {"password": rest})])
        return Ask(f"Is {rest} still right?") if state.failures else attempt
    if verb == "blab":
        said = [each.message for each in state.failures.values()]
        return Answer(said[0]) if said else Plan([Step("a", "refund", {"order": 1})])
    if state.failures:
        return GiveUp(next(iter(state.failures.values())).message, "That did not work.")
    if state.plan:
        return Continue()
    if verb == "ask":
        return Answer(f"Hello, {state.answers[0]}") if state.answers else Ask("What is your name?")
    if verb == "echo":
        return Answer(state.input)
    if verb == "whole":
        return Answer([each.input for each in state.messages]) if state.answers else Ask("More?")
    if verb == "give":
        return Answer(json.loads(rest))
    if verb == "count":
        return Answer(f"{len(state.messages)} messages")
    if verb in ("refund", "ship", "work"):
        args = {"refund": {"order": 17}, "ship": {}, "work": {"gate": rest}}[verb]
        return Plan([Step("a", verb, args)], answer="${a}")
    return GiveUp("That is not for us.")
