"""An app to talk to. Its planner goes by the first word of the last message, and else repeats the user."""

import asyncio

from pydantic import SecretStr

from planbus import Answer, App, Ask, Context, Continue, GiveUp, Plan, Step, ToolError


def chat_app():
    app = App("chat")
    app.paid, app.states = [], []

    @app.tool(effect="irreversible")
    async def pay(order: int) -> str:
        app.paid.append(order)
        return f"Paid {order}."

    @app.tool(effect="write")
    async def credit(order: int) -> str:
        app.paid.append(order)
        return f"Credited {order}."

    @app.tool(effect="read")
    async def fail() -> str:
        raise ToolError("the database is on fire")

    @app.tool(effect="read")
    async def spell(text: str, ctx: Context) -> str:
        for letter in text:
            ctx.stream(letter)
            await asyncio.sleep(0.01)
        return text

    @app.tool(effect="read")
    async def login(password: SecretStr) -> str:
        return f"Welcome, {password.get_secret_value()}."

    @app.planner
    async def plan(state):
        app.states = [*app.states[-9:], state]
        said = [each.content for each in state.messages[state.messages_before :] if each.role == "user"]
        verb, _, rest = said[-1].partition(" ")
        if state.failures:
            return GiveUp("a step failed", reply="Sorry.")
        if verb == "ask":
            return Ask("Which order?", {"type": "integer"} if rest else None)
        if verb == "wait" and state.plan:
            return Continue("Still waiting.")
        steps = {
            "pay": lambda: [Step(f"s{rest}", "pay", {"order": int(rest)})],
            "credit": lambda: [Step(f"s{rest}", "credit", {"order": int(rest)})],
            "fail": lambda: [
                *([Step("a", "credit", {"order": 1})] if rest else []),
                Step("b", "fail", after=["a"] * bool(rest)),
            ],
            "delegate": lambda: [Step(f"s{rest}", app="chat", goal=f"pay {rest}")],
            "spell": lambda: [Step("s", "spell", {"text": rest})],
            "login": lambda: [Step("s", "login", {"password": rest})],
        }.get(verb, list)()
        return (
            Plan(steps, answer=f"${{{steps[-1].id}}}") if steps else Answer(f"You said: {' | '.join(said)}")
        )

    return app


def text_of(chunks):
    """What a reader shows after these chunks."""
    text = ""
    for chunk in chunks:
        text = text + chunk.text if chunk.kind == "text" else "" if chunk.kind == "reset" else text
    return text


app = chat_app()
