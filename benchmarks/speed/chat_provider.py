"""A stand-in for a model's provider: OpenAI's streamed chat completions, on loopback. Its argument is a port.

It calls a tool for a message that names an order, and words its reply from that tool's result. It answers a
greeting at once, since greetings only open the threads.
"""

import asyncio
import json
import re
import sys
from typing import Any

import uvloop

#: Each request takes `MODEL_S`, and its pieces come evenly from `FIRST_PIECE_S` on.
MODEL_S, FIRST_PIECE_S = 0.5, 0.2
GREETING, WELCOME = "Hello, I have a question.", "Hello! What can I do for you?"

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def reply_to(order: str, status: str) -> str:
    return (
        f"Thank you for waiting. I have looked into it, and order {order} is now {status}. You will get an "
        "email with the details shortly. Is there anything else?"
    )


def deltas_for(last: dict[str, Any]) -> list[dict[str, Any]]:
    if last["role"] == "tool":
        result = json.loads(re.search(r'\{"order".*?\}', last["content"])[0])
        return [{"content": word} for word in re.findall(r" ?\S+", reply_to(**result))]
    if last["content"].endswith(GREETING):
        return [{"content": WELCOME}]
    verb, order = re.findall(r"(Track|Cancel) order (\w+)", last["content"])[-1]
    call = {"index": 0, "id": f"call_{order}", "type": "function"}
    first = call | {"function": {"name": f"{verb.lower()}_order", "arguments": ""}}
    rest = [{"index": 0, "function": {"arguments": part}} for part in ('{"', "order", '":"', order, '"}')]
    return [{"tool_calls": [each]} for each in (first, *rest)]


def http_chunk(text: str) -> bytes:
    return f"{len(text.encode()):x}\r\n{text}\r\n".encode()


def event(**fields: Any) -> str:
    chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "bench", **fields}
    return f"data: {json.dumps(chunk)}\n\n"


async def answer(body: bytes, writer: asyncio.StreamWriter) -> None:
    now = asyncio.get_running_loop().time
    began, deltas = now(), deltas_for(json.loads(body)["messages"][-1])
    writer.write(_HEAD)
    for number, delta in enumerate(deltas):
        if len(deltas) > 1:
            due = FIRST_PIECE_S + (MODEL_S - FIRST_PIECE_S) * number / (len(deltas) - 1)
            await asyncio.sleep(began + due - now())
        writer.write(http_chunk(event(choices=[{"index": 0, "delta": delta, "finish_reason": None}])))
    reason = "tool_calls" if "tool_calls" in deltas[0] else "stop"
    # Never just under a power of two: the planner would suspect that the prompt was cut, and ask again.
    usage = {"prompt_tokens": len(body) // 32 * 8 + 1, "completion_tokens": len(deltas)}
    usage["total_tokens"] = sum(usage.values())
    end = event(choices=[{"index": 0, "delta": {}, "finish_reason": reason}]) + event(choices=[], usage=usage)
    writer.write(http_chunk(f"{end}data: [DONE]\n\n") + http_chunk(""))


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            length = re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[1]
            await answer(await reader.readexactly(int(length)), writer)
    except (asyncio.IncompleteReadError, ConnectionError):
        pass
    finally:
        writer.close()


async def main(port: int) -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", port, backlog=1024)
    print("listening", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
