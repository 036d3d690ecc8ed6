"""A tool that costs what it is told to, and notes each call in the ledger of `support.services`."""

import asyncio
import json
import os
from pathlib import Path

from planbus import App, Context

app = App()


@app.tool(effect="write")
async def buy(usd: float, ctx: Context, seconds: float = 0) -> float:
    with (Path(os.environ["LEDGER"]) / "ledger.jsonl").open("a") as ledger:
        ledger.write(json.dumps({"event": "buy", "usd": usd, "tenant": ctx.principal["tenant"]}) + "\n")
    await asyncio.sleep(seconds)
    ctx.spend(usd=usd)
    return usd
