"""An app with threads, triggers and spending. A test decides when its text is written."""

import asyncio
import os

from planbus import Answer, App, Ask, Context, Continue, Plan, Retry, Step, literal

app = App("shop")
played = {}


@app.tool(effect="read")
async def dictate(key: str, ctx: Context) -> str:
    """Streams each new word of the list in the fact `key`. "RETRY" begins again, and "END" returns."""
    text = ""
    while True:
        for word in (await ctx.world.get(key)).value[played.setdefault(key, 0) :]:
            played[key] += 1
            if word == "END":
                return text
            if word == "RETRY":
                raise Retry("once more", after=0)
            ctx.stream(word)
            text += word
        await asyncio.sleep(0.05)


@app.tool
async def refund(order: int) -> str:
    return f"Refunded {order}."


@app.tool(effect="read")
async def confirm(ctx: Context) -> str:
    return f"Sent to {await ctx.ask('Which address?')}."


@app.tool(effect="read")
async def spend(usd: float, ctx: Context) -> None:
    ctx.spend(usd=usd, tokens=1000)


@app.tool(effect="read")
async def echo(value: object) -> object:
    return value


@app.planner
def plan(state):
    verb, _, rest = [each.content for each in state.messages if each.role == "user"][-1].partition(" ")
    if verb == "ask":
        return Ask("Which order?")
    if verb == "wait":
        return Continue("It is with a colleague.")
    args = {
        "dictate": {"key": literal(rest)},
        "confirm": {},
        "refund": {"order": rest.isdigit() and int(rest)},
    }
    if verb not in args:
        return Answer(literal(f"You said: {verb} {rest}".strip()))
    name = f"{verb}{rest if verb == 'refund' else ''}"
    return Plan([Step(name, verb, args[verb])], answer=f"${{{name}}}")


told = {"steps": [{"id": "tell", "tool": "echo", "args": {"value": "${input.trigger}"}}], "answer": "${tell}"}
app.trigger("digest", cron="0 8 29 2 *", zone="Europe/Berlin", plan=told)
app.trigger("restock", fact="stock/*", plan=told)
# The namespaces of one server cannot share a subject.
app.trigger("intake", subject=f"shop.docs.{os.getpid()}", plan=told)
