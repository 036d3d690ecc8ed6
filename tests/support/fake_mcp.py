"""Sets up the scripted MCP server, and calls its tools as an executor does."""

import json
import os
import subprocess
import sys
from pathlib import Path

from planbus import App
from planbus.app.context import CallScope
from planbus.executor.invocation import Invocation, refusal
from planbus.hosting.app import definition_of
from planbus.testing.contexts import MemoryBackend
from planbus_schemas.messages import Call

SERVER = str(Path(__file__).with_name("mcp_server.py"))
READ = {"readOnlyHint": True}
WRITE = {"destructiveHint": False, "openWorldHint": False}


def tool(name, hints=None, **more):
    return {"name": name, "inputSchema": {"type": "object"}, "annotations": hints or {}, **more}


def takes(**properties):
    return {"type": "object", "properties": properties}


def state(pid):
    return subprocess.run(
        ["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True
    ).stdout.strip()


def alive(pid):
    return state(pid)[:1] not in ("", "Z")


class FakeServer:
    def __init__(self, folder, *tools, era="legacy", **entry):
        self.folder = folder
        self.entry = {"command": sys.executable, "args": ["-I", "-S", SERVER, str(folder), era], **entry}
        self.app = App()
        self.app.mcp({"mcpServers": {"s": self.entry}})
        self.list(*tools)

    def list(self, *tools):
        (self.folder / "next.json").write_text(json.dumps(tools))
        os.replace(self.folder / "next.json", self.folder / "tools.json")

    def noted(self, event):
        lines = (self.folder / "ledger").read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]


class Step:
    """One step's calls, which share a key and what they store."""

    def __init__(self, app, name, args=None, *, key="key"):
        self.app, self.name, self.args, self.key = app, name, args or {}, key
        self.host = MemoryBackend(None, None, None)

    async def call(self, *answers, grant=None):
        tool = definition_of(self.app).tools[self.name]
        call = Call(
            id="c",
            step="s",
            tool=self.name,
            args=self.args,
            attempt=1,
            effect=tool.effect,
            idempotent=tool.idempotent,
            sent_at=0,
            not_after=0,
            idempotency_key=self.key,
        )
        scope = CallScope(self.host, self.key, answers=list(answers))
        return refusal(tool, call, grant) or await Invocation(tool, call, scope).run_async()
