"""The tools that the benchmarks call."""

import asyncio
import os
from pathlib import Path

from planbus import App

app = App()


@app.tool(effect="read")
async def add(n: int) -> int:
    return n + 1


@app.tool(effect="write", idempotent=True)
async def slow_add(n: int, marks: str) -> int:
    """Takes a second, and leaves word of which process has it."""
    Path(marks, f"busy-{os.getpid()}").touch()
    await asyncio.sleep(1)
    return n + 1
