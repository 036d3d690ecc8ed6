"""An MCP server over stdio that needs no library, and so starts at once. An update is noted in ./calls."""

import json
import sys


def schema(**types):
    return {"type": "object", "properties": {k: {"type": t} for k, t in types.items()}, "required": [*types]}


TOOLS = [
    {
        "name": "find",
        "inputSchema": schema(title="string"),
        "outputSchema": schema(id="integer"),
        "annotations": {"readOnlyHint": True},
    },
    {"name": "update", "inputSchema": schema(id="integer", text="string")},
]


def call(name, arguments, **_):
    if name == "find":
        return {"content": [], "structuredContent": {"id": 17}}
    with open("calls", "a") as calls:
        print(arguments["id"], arguments["text"], file=calls)
    return {"content": [{"type": "text", "text": "saved"}]}


METHODS = {
    "initialize": lambda protocolVersion, **_: {
        "protocolVersion": protocolVersion,
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "notes", "version": "1"},
    },
    "ping": lambda **_: {},
    "tools/list": lambda **_: {"tools": TOOLS},
    "tools/call": call,
}

for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        reply = {"error": {"code": -32601, "message": "Method not found"}}
        if method := METHODS.get(request["method"]):
            reply = {"result": method(**request.get("params", {}))}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
