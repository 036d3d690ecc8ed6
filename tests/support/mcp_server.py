"""An MCP server over stdio with no SDK, so that it starts at once and can misbehave.

Usage: mcp_server.py FOLDER legacy|modern. It lists FOLDER/tools.json and notes its doings in FOLDER/ledger.
A tool does what the first word of its name says.
"""

import itertools
import json
import os
import queue
import sys
import threading
import time
from pathlib import Path

FOLDER, MODERN = Path(sys.argv[1]), sys.argv[2] == "modern"
FORM = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
LOCK, IDS, WAITING, LISTENERS = threading.Lock(), itertools.count(), {}, []


class Refusal(Exception):
    pass


def note(event, **more):
    with LOCK, open(FOLDER / "ledger", "a") as ledger:
        ledger.write(json.dumps({"event": event, "pid": os.getpid(), **more}) + "\n")


def entries(event):
    with LOCK:
        return [
            line for line in (FOLDER / "ledger").read_text().splitlines() if f'"event": "{event}"' in line
        ]


def send(**message):
    with LOCK:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(value):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]}


def elicit(message):
    WAITING[id := f"q{next(IDS)}"] = box = queue.Queue()
    send(id=id, method="elicitation/create", params={"message": message, "requestedSchema": FORM})
    if "result" not in (reply := box.get()):
        raise Refusal("no answer")
    return reply["result"]


def ask(params, args):
    """Notes "began" before its questions, and "did" after them."""
    wording = FOLDER / "wording"
    questions = [wording.read_text()] if wording.exists() else args["questions"]
    pid, responses = json.loads(params.get("requestState") or f"[{os.getpid()}, []]")
    if pid != os.getpid():
        raise Refusal("Invalid or expired requestState")
    if "requestState" not in params:
        note("began")
        while len(entries("began")) < args.get("together", 0):
            time.sleep(0.01)
    responses += (params.get("inputResponses") or {}).values()
    for question in questions[len(responses) :]:
        if MODERN:
            request = {
                "method": "elicitation/create",
                "params": {"message": question, "requestedSchema": FORM},
            }
            state = json.dumps([pid, responses])
            return {"resultType": "input_required", "inputRequests": {"q": request}, "requestState": state}
        responses.append(elicit(question))
    note("did")
    return text([each["content"]["name"] if each["action"] == "accept" else None for each in responses])


def call(params):
    kind, args, meta = params["name"].split("_")[0], params.get("arguments", {}), params["_meta"]
    note("call", tool=params["name"], args=args, key=meta["planbus/idempotencyKey"])
    note("meta", traceparent=meta.get("traceparent"))
    if kind == "ask":
        return ask(params, args)
    if kind == "refuse":
        raise Refusal(f"cannot take {args}")
    if kind == "die" and not entries("died"):
        note("died")
        print("out of memory, with", os.environ.get("API_TOKEN"), file=sys.stderr, flush=True)
        os._exit(7)
    if kind == "slow":
        progress = {"progressToken": meta["progressToken"], "progress": 1, "total": 4, "message": "a quarter"}
        send(method="notifications/progress", params=progress)
        threading.Event().wait()
    if kind == "announce":
        for id in LISTENERS if MODERN else [None]:
            meta = {"io.modelcontextprotocol/subscriptionId": id} if MODERN else {}
            send(method="notifications/tools/list_changed", params={"_meta": meta})
    return args["reply"] if kind == "reply" else text(args)


def result_of(method, params):
    capabilities = {"tools": {"listChanged": True}}
    said = {"instructions": path.read_text()} if (path := FOLDER / "instructions").exists() else {}
    if method == "server/discover" and MODERN:
        return {"supportedVersions": ["2026-07-28"], "capabilities": capabilities, **said}
    if method == "server/discover" and (FOLDER / "brittle").exists():
        os._exit(1)
    if method == "initialize":
        about = {"name": "test", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": capabilities, "serverInfo": about, **said}
    if method == "tools/list" and (path := FOLDER / "pages.json").exists():
        return json.loads(path.read_text())[params.get("cursor", "first")]
    if method == "tools/list":
        tools, start = json.loads((FOLDER / "tools.json").read_text()), int(params.get("cursor", 0))
        return {"tools": tools[start : start + 3]} | (
            {"nextCursor": str(start + 3)} if tools[start + 3 :] else {}
        )
    if method == "tools/call":
        return call(params)
    raise Refusal("no such method")


def answer(id, method, params):
    try:
        extras = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"} if MODERN else {}
        send(id=id, result=extras | result_of(method, params))
    except Refusal as refusal:
        send(id=id, error={"code": -32602, "message": str(refusal)})


note("started")
if (FOLDER / "broken").exists():
    sys.exit("the disk is full")
for line in sys.stdin:
    message = json.loads(line)
    id, method, params = message.get("id"), message.get("method"), message.get("params", {})
    if method is None:
        WAITING.pop(id).put(message)
    elif method == "notifications/cancelled":
        note("cancelled")
    elif method == "subscriptions/listen":
        LISTENERS.append(id)
        params["_meta"] = {"io.modelcontextprotocol/subscriptionId": id}
        send(method="notifications/subscriptions/acknowledged", params=params)
    elif id is not None:
        threading.Thread(target=answer, args=(id, method, params), daemon=True).start()
