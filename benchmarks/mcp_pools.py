"""What an executor's pools cost at start and while idle, for an MCP server with few tools and with many."""

import asyncio
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import planbus
from planbus.hosting.app import definition_of
from planbus.hosting.loading import specs_of

SERVER = Path(__file__).resolve().parents[1] / "tests/support/mcp_server.py"
IDLE_SECONDS = 15


def app_with(folder: Path, count: int) -> planbus.App:
    schema = {"type": "object", "properties": {f"field_{n}": {"type": "string"} for n in range(6)}}
    tools = [{"name": f"tool_{n}", "inputSchema": {**schema, "title": str(n)}} for n in range(count)]
    (folder / "tools.json").write_text(json.dumps(tools))
    app = planbus.App()
    app.mcp({"s": {"command": sys.executable, "args": ["-I", "-S", str(SERVER), str(folder), "legacy"]}})
    return app


async def measure(folder: Path, count: int) -> None:
    app = app_with(folder, count)
    wall, cpu = time.monotonic(), time.process_time()
    async with app.serve(namespace=f"n{count}"):
        start = f"{time.monotonic() - wall:.2f} s ({time.process_time() - cpu:.2f} s of CPU)"
        cpu = time.process_time()
        await asyncio.sleep(IDLE_SECONDS)
        idle = (time.process_time() - cpu) / IDLE_SECONDS
        print(f"{count} tools: ready in {start}, idle {idle:.1%} of a core")


async def main() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["PLANBUS_HOME"] = folder
        # Neither importing the SDK nor starting nats-server is a cost of the pools.
        await specs_of(definition_of(app_with(Path(folder), 1)))
        async with planbus.connect():
            for count in (1, 117):
                await measure(Path(folder), count)


if __name__ == "__main__":
    asyncio.run(main())
