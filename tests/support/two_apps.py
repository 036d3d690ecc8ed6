"""Two apps whose tools have the same name. Each call leaves a line in the ledger."""

from planbus import App, Plan, Step, SyncContext
from support.ledger_app import work

front, back = App("front"), App("back")


@front.tool(name="act", effect="read")
def greet(name: str) -> str:
    return f"front greets {name}"


@back.tool(name="act", effect="write")
def book(name: str, ctx: SyncContext) -> str:
    return f"back books {work(name, 0, name == 'slow', ctx)} for {ctx.principal['id']}"


@back.tool
def confirm(name: str, ctx: SyncContext) -> str:
    return work(f"confirm {name}", 0, False, ctx)


@back.planner
def plan(state):
    """Books and confirms."""
    name = {"name": "${input.name}"}
    return Plan(
        [Step("book", "act", name), Step("confirm", "confirm", name, after=["book"])], answer="${book}"
    )
