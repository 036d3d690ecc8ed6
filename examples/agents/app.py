"""An app whose refunds need an approval."""

from planbus import App, GiveUp, Intent, Plan, State, Step

app = App("shop")


@app.tool(effect="irreversible")
def refund(usd: float) -> str:
    """Pay a customer back."""
    return f"Refunded ${usd:g}"


@app.planner
def plan(state: State) -> Intent:
    if "refund" in state.failures:
        return GiveUp(state.failures["refund"].message)
    step = Step(id="refund", tool="refund", args={"usd": "${input.usd}"}, why=state.goal)
    return Plan(steps=[step], answer="${refund}")
