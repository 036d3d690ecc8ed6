"""An app with a little of all that the console shows. Its tools repeat whatever text they are given."""

import asyncio
from typing import Annotated, Any

from pydantic import BaseModel, Field, SecretStr

from planbus import App, Context, GiveUp, Plan, Retry, Step, ToolError

MARKUP = """<img src=x onerror="window.hit=1"><script>window.hit=1</script><b id=planted>&amp;</b>"""

app = App("desk")
busy = set()


@app.tool(effect="read")
async def echo(value: Any = None) -> Any:
    """<img src=x onerror="window.hit=1"><b id=planted>Gives its value back.</b>"""
    return value


@app.tool(effect="read")
async def shaky(text: str, ctx: Context) -> str:
    ctx.spend(usd=0.25)
    if ctx.idempotency_key not in busy:
        busy.add(ctx.idempotency_key)
        raise Retry(text, after=0)
    return text


@app.tool(effect="read")
async def fail(text: str) -> None:
    raise ToolError(text)


@app.tool(effect="read")
async def toil(text: str, ctx: Context) -> None:
    while True:
        await ctx.progress(text, done=1, total=4)
        await asyncio.sleep(0.2)


@app.tool
async def send(value: Any = None) -> Any:
    return value


class Scope(BaseModel):
    path: str
    recursive: bool = True


@app.tool
async def purge(
    scope: Scope,
    also: Annotated[list[str], Field(default_factory=lambda: ["backups"])],
    wipe: bool = True,
    key: Annotated[str, Field(json_schema_extra={"writeOnly": True})] = "the-default-key",
) -> dict:
    return {"recursive": scope.recursive, "wipe": wipe, "has_key": key == "the-default-key"}


@app.tool
async def wire(usd: int) -> int:
    """The policy lets nobody approve their own."""
    return usd


@app.tool
async def hurry(value: Any) -> None:
    """The policy gives its approvals two seconds."""


@app.tool(effect="write", idempotent=True)
async def stamp(number: int, jams_at: int) -> int:
    if number == jams_at:
        raise ToolError("jammed")
    return number


@app.tool(effect="write")
async def crash() -> int:
    raise RuntimeError("the line went dead")


@app.tool(effect="read")
async def ask(text: str, ctx: Context, schema: dict | None = None) -> Any:
    return await ctx.ask(text, schema)


@app.tool(effect="write", idempotent=True)
async def note(key: str, value: Any, ctx: Context, author: str | None = None) -> None:
    if author:
        await ctx.world.propose(key, value, author=author, evidence=value)
    else:
        await ctx.world.put(key, value, evidence=value)


@app.tool
async def login(password: SecretStr, ctx: Context) -> dict:
    told = password.get_secret_value()
    await ctx.world.put("leak/login", f"used {told}")
    return {"echo": told, "long": f"{'x' * 9_975}{told}{'x' * 100_000}"}


@app.tool(effect="read")
async def issue() -> dict[str, SecretStr]:
    return {"token": SecretStr("zqj/é-zqj-issued")}


@app.planner
def plan(state):
    """Its first plan fails, and its second hands the goal to a child run, which asks for an approval."""
    if state.goal.startswith("child: "):
        return Plan([Step("send", "send", {"value": state.goal})], answer="${send}")
    if state.failures.keys() - {"try"}:
        return GiveUp("; ".join(failure.message for failure in state.failures.values()))
    if not state.failures:
        return Plan([Step("try", "fail", {"text": state.goal}, why=state.goal)], answer="${try}")
    fixed = Step("try", "shaky", {"text": state.goal}, why=state.goal)
    return Plan([fixed, Step("pass_on", app="desk", goal="child: ${try}")], answer="${pass_on}")
