"""A refund with a retry, an approval, a child run, and tools that open spans and log on their own."""

import logging

from opentelemetry import trace
from pydantic import SecretStr

from planbus import App, Plan, Retry, Step, SyncContext

app = App("shop")
tracer = trace.get_tracer("shop")
log = logging.getLogger("shop")
tries = []


@app.tool(effect="read")
def find_order(order: int, ctx: SyncContext) -> int:
    tries.append(order)
    if len(tries) == 1:
        raise Retry(f"order {order} is locked")
    with tracer.start_as_current_span("SELECT orders"):
        ctx.spend(usd=0.25)
        return 40


@app.tool
def refund(amount: int, token: SecretStr, ctx: SyncContext) -> str:
    log.warning("Paying with %s\nERROR forged", token.get_secret_value())
    ctx.world.put("refunded", amount)
    return f"paid with {len(token.get_secret_value())} characters"


@app.tool(effect="read", isolated=True)
def receipt() -> str:
    with tracer.start_as_current_span("render"):
        log.warning("Rendering")
        return "receipt.pdf"


@app.planner
def decide(state):
    if state.goal == "make a receipt":
        return Plan([Step("receipt", "receipt")], answer="${receipt}")
    steps = [
        Step("order", "find_order", {"order": 987654}),
        Step("pay", "refund", {"amount": "${order}", "token": "${input.key}"}),
        Step("paper", app="shop", goal="make a receipt", after=["pay"]),
    ]
    if state.input.get("note"):
        steps.append(Step("note", "js:append_note", {"text": "refunded"}, after=["pay"]))
    return Plan(steps, answer="${pay}")
