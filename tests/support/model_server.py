"""A model's HTTP server on loopback, with scripted replies.

    with ModelServer({"answer": 4}, Status(429, retry_after=0), Says("{", finish="length")) as server:
        await Model(server.name).ask(prompt)
        server.requests[0].text

It speaks OpenAI's chat completions, and enough of the Responses, Anthropic and Gemini APIs for one reply.
"""

import contextlib
import itertools
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.scripted import Calls

_TURNS = itertools.count()


@dataclass
class Says:
    """A reply. Plain text, `Calls` or JSON data in a script stands for one of these."""

    content: object
    finish: str = "stop"
    #: In and out. None leaves the usage out.
    tokens: tuple[int, int] | None = (100, 20)
    #: Seconds to wait first, or a threading.Event to wait for.
    delay: object = 0
    #: More fields of the message, such as `refusal`.
    extra: dict = field(default_factory=dict)
    #: How many of the tokens in were read from a cache.
    cached: int = 0
    #: In a stream: an Event to wait for after the first piece, or True to close the connection there.
    pause: object = None

    @property
    def calls(self):
        return self.content if isinstance(self.content, Calls) else ()

    @property
    def text(self):
        if self.calls:
            return ""
        return self.content if isinstance(self.content, str) else json.dumps(self.content)


@dataclass
class Status:
    code: int
    message: str = "scripted failure"
    retry_after: object = None
    #: Sent in place of the usual error: bytes as they are, anything else as JSON.
    body: object = None


@dataclass
class HangUp:
    """Closes the connection without a word."""


@dataclass
class Request:
    path: str
    headers: dict
    body: dict

    @property
    def text(self):
        """All that a chat model was told."""
        parts = [*self.body.get("tools", ())]
        for message in self.body["messages"]:
            parts += [message.get("content"), *message.get("tool_calls", ())]
        return "\n".join(str(part) for part in parts if part)

    @property
    def schema(self):
        return self.body.get("response_format", {}).get("json_schema", {}).get("schema")


class ModelServer:
    """Each request takes the next of `script`, or else `then`. A function there gets the `Request`."""

    def __init__(self, *script, then=None, streams=True):
        self.streams = streams
        self.script = list(script)
        self.then = Status(410, "the script has no more replies") if then is None else then
        self.requests = []
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        self.name = self.named("scripted")

    def named(self, model):
        """The name of a model on this server, as `--model` and policy take it."""
        return f"openai:{model},url={self.url}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._http.shutdown()
        self._http.server_close()

    def _next(self, request):
        with self._lock:
            self.requests.append(request)
            move = self.script.pop(0) if self.script else self.then
        move = move(request) if callable(move) else move
        move = move if isinstance(move, Says | Status | HangUp) else Says(move)
        if isinstance(move, Says) and isinstance(move.delay, threading.Event):
            move.delay.wait(120)
        elif isinstance(move, Says):
            self._closed.wait(move.delay)
        return move


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        request = Request(self.path, {key.lower(): value for key, value in self.headers.items()}, body)
        move = self.server.owner._next(request)
        if isinstance(move, Status):
            error = {"error": {"message": move.message}} if move.body is None else move.body
            self._send(move.code, error, move.retry_after)
        elif isinstance(move, Says):
            dialect = next(form for mark, form in _DIALECTS.items() if mark in self.path)
            if self.server.owner.streams and (body.get("stream") or ":stream" in self.path):
                self._stream(*_STREAMS[dialect](dialect(move, body)), move.pause)
            else:
                self._send(200, dialect(move, body))

    def _stream(self, first, rest, pause):
        """With no length, the end of the connection is the end of the body."""
        with contextlib.suppress(ConnectionError):
            self.send_response(200)
            self.send_header("content-type", "text/event-stream")
            self.end_headers()
            self.wfile.write(_events(first))
            if pause is not True:
                pause and pause.wait(120)
                self.wfile.write(_events(rest))

    def _send(self, code, body, retry_after=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        try:
            self.send_response(code)
            self.send_header("content-type", "text/html" if isinstance(body, bytes) else "application/json")
            self.send_header("content-length", str(len(data)))
            if retry_after is not None:
                self.send_header("retry-after", str(retry_after))
            self.end_headers()
            self.wfile.write(data)
        except ConnectionError:
            pass  # The client gave up waiting.

    def log_message(self, *_):
        pass


def _calls(says, tools):
    """A reply in JSON is a call of the tool "reply", where that is the only one."""
    if [tool.get("function", tool).get("name") for tool in tools or ()] == ["reply"]:
        return [("reply", says.text)]
    return [(call.name, call.arguments) for call in says.calls]


def _chat(says, asked):
    message = {"role": "assistant", "content": says.text, **says.extra}
    if calls := _calls(says, asked.get("tools")):
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        turn = next(_TURNS)
        listed = [
            {"id": f"c{turn}x{n}", "type": "function", "function": it} for n, it in enumerate(functions)
        ]
        message |= {"content": None, "tool_calls": listed}
    reply = {"id": "r", "object": "chat.completion", "created": 1, "model": asked["model"]}
    if says.tokens:
        given, got = says.tokens
        reply["usage"] = {"prompt_tokens": given, "completion_tokens": got, "total_tokens": given + got}
        reply["usage"]["prompt_tokens_details"] = {"cached_tokens": says.cached}
    return reply | {"choices": [{"index": 0, "message": message, "finish_reason": says.finish}]}


def _responses(says, asked):
    content = [{"type": "output_text", "text": says.text, "annotations": []}]
    calls = [
        {"id": f"f{n}", "type": "function_call", "call_id": f"c{n}", "name": name, "arguments": arguments}
        for n, (name, arguments) in enumerate(_calls(says, asked.get("tools")))
    ]
    cut, (given, got) = says.finish == "length", says.tokens
    return {
        "id": "r",
        "object": "response",
        "created_at": 1,
        "model": asked["model"],
        "status": "incomplete" if cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "output": calls or [{"id": "m", "type": "message", "role": "assistant", "content": content}],
        "usage": {"input_tokens": given, "output_tokens": got, "total_tokens": given + got},
    }


def _anthropic(says, asked):
    calls = [
        {"type": "tool_use", "id": f"c{n}", "name": name, "input": json.loads(arguments)}
        for n, (name, arguments) in enumerate(_calls(says, asked.get("tools")))
    ]
    return {
        "id": "r",
        "type": "message",
        "role": "assistant",
        "model": asked["model"],
        "content": calls or [{"type": "text", "text": says.text}],
        "stop_reason": "max_tokens" if says.finish == "length" else "end_turn",
        "usage": {
            "input_tokens": says.tokens[0] - says.cached,
            "cache_read_input_tokens": says.cached,
            "output_tokens": says.tokens[1],
        },
    }


def _events(events):
    named = (f"event: {it.get('type')}\n" * ("type" in it) + f"data: {json.dumps(it)}\n\n" for it in events)
    return "".join(named).encode()


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _chat_events(reply):
    [choice], chunk = reply.pop("choices"), {"object": "chat.completion.chunk"}
    message, usage = choice["message"], reply.pop("usage", None)
    start, end = _halves(message.pop("content") or "")
    calls = [call | {"index": index} for index, call in enumerate(message.pop("tool_calls", ()))]

    def event(delta, finish=None):
        return reply | chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    rest = [event({"content": end, "tool_calls": calls or None}), event({}, choice["finish_reason"])]
    return [event(message | {"content": start})], [*rest, reply | chunk | {"choices": [], "usage": usage}]


def _responses_events(reply):
    events = [{"type": "response.created", "response": reply | {"output": [], "status": "in_progress"}}]
    for index, item in enumerate(reply["output"]):
        is_text, place = item["type"] == "message", {"output_index": index}
        events.append(
            {
                "type": "response.output_item.added",
                "item": item | {"content": []} if is_text else item,
                **place,
            }
        )
        for half in _halves(item["content"][0]["text"]) if is_text else ():
            delta = {"item_id": item["id"], "content_index": 0, "delta": half, "logprobs": []}
            events.append({"type": "response.output_text.delta", **place, **delta})
    events.append({"type": f"response.{reply['status']}", "response": reply})
    events = [event | {"sequence_number": number} for number, event in enumerate(events)]
    return events[:3], events[3:]


def _anthropic_events(message):
    events = [("message_start", {"message": message | {"content": [], "stop_reason": None}})]
    for index, part in enumerate(message["content"]):
        if part["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": it} for it in _halves(part["text"])]
        else:
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(part["input"])}]
        events += [
            ("content_block_start", {"index": index, "content_block": part | empty}),
            *(("content_block_delta", {"index": index, "delta": delta}) for delta in deltas),
            ("content_block_stop", {"index": index}),
        ]
    ending = {"delta": {"stop_reason": message["stop_reason"]}, "usage": message["usage"]}
    events += [("message_delta", ending), ("message_stop", {})]
    events = [{"type": name, **data} for name, data in events]
    return events[:3], events[3:]


def _gemini_events(reply):
    parts = reply["candidates"][0]["content"]["parts"]
    if "text" not in parts[0]:
        return [], [reply]
    start, parts[0]["text"] = _halves(parts[0]["text"])
    return [{"candidates": [{"content": {"role": "model", "parts": [{"text": start}]}}]}], [reply]


def _gemini(says, asked):
    calls = [{"functionCall": {"name": it.name, "args": json.loads(it.arguments)}} for it in says.calls]
    content = {"role": "model", "parts": calls or [{"text": says.text}]}
    return {
        "candidates": [
            {"content": content, "finishReason": "MAX_TOKENS" if says.finish == "length" else "STOP"}
        ],
        "usageMetadata": {"promptTokenCount": says.tokens[0], "candidatesTokenCount": says.tokens[1]},
    }


_DIALECTS = {
    "/chat/completions": _chat,
    "/responses": _responses,
    "/messages": _anthropic,
    ":generate": _gemini,
    ":streamGenerate": _gemini,
}
#: Each gives the events up to the first half of the text, and the rest.
_STREAMS = {
    _chat: _chat_events,
    _responses: _responses_events,
    _anthropic: _anthropic_events,
    _gemini: _gemini_events,
}
