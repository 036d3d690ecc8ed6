"""The process in which one isolated call runs. `isolation` is the executor's side."""

import asyncio
import gc
import json
import os
import socket
import sys
import threading
from concurrent.futures import Future
from importlib import import_module
from typing import Any

import msgspec

from planbus.app.context import NO_DEPS, CallScope, OnceInterrupted
from planbus.app.definition import AppDefinition
from planbus.app.importing import REIMPORTING, load_module
from planbus.app.tool import Tool
from planbus.common.errors import crash_text
from planbus.executor import context_vars
from planbus.executor.invocation import Invocation, failed
from planbus.policy.key_acl import author_of
from planbus.telemetry import providers, relay
from planbus.telemetry.logs import call_log_context
from planbus.world.relay import typed_reply
from planbus.world.writer import Author
from planbus_schemas import errors
from planbus_schemas.codes import Code
from planbus_schemas.messages import MAX_STREAMED_LENGTH, Call, CallResult
from planbus_schemas.plans import Limits
from planbus_schemas.tools import is_stricter


class _Channel:
    """A `CallBackend` that forwards everything to the executor."""

    author: Author

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._lines = self._socket.makefile("rb")
        self._lock = threading.RLock()

    def receive(self) -> bytes:
        if not (line := self._lines.readline()):
            # The executor is gone. An exception could be caught, and the tool would then go on.
            os._exit(1)
        return line

    def send(self, *message: Any) -> None:
        with self._lock:
            self._socket.sendall(msgspec.json.encode(message) + b"\n")

    def request(self, *message: Any) -> Future[Any]:
        with self._lock:
            self.send(*message)
            reply = msgspec.json.decode(self.receive())
        future: Future[Any] = Future()
        if "interrupted" in reply:
            future.set_exception(OnceInterrupted(reply["interrupted"]))
        elif "error" in reply:
            future.set_exception(getattr(errors, reply["error"], errors.PlanbusError)(reply["message"]))
        else:
            value = reply.get("value")
            future.set_result(typed_reply(message[1], value) if message[0] == "world" else value)
        return future

    def world(self, method: str, args: list[Any]) -> Future[Any]:
        data = msgspec.json.encode(args)
        # The executor would take a longer line for a broken process, and kill it.
        if len(data) > (limit := Limits().value_bytes + (1 << 19)):
            raise errors.BadInput(
                f"This write is {len(data)} bytes with its evidence and beliefs, and an isolated tool's "
                f"may be {limit}. Split it, or leave out isolated=True. Nothing was written."
            )
        return self.request("world", method, msgspec.Raw(data))

    def once_begin(self, name: str) -> Future[list[Any]]:
        return self.request("once_begin", name)

    def once_end(self, name: str, stored: list[Any]) -> Future[None]:
        return self.request("once_end", name, stored)

    def progress(self, message: str, done: float | None, total: float | None) -> None:
        self.send("progress", message, done, total)

    def stream(self, text: str) -> None:
        self.send("stream", text[:MAX_STREAMED_LENGTH])


class _ChildScope(CallScope):
    def spend(self, usd: float, tokens: int) -> None:
        """Reported at once, so that a crash or a timeout cannot lose it."""
        assert isinstance(self.backend, _Channel)
        self.backend.send("spend", usd, tokens)


def _find_tool(origin: dict[str, Any], name: str) -> Tool | None:
    sys.path[:], sys.argv[:] = origin["path"], origin["argv"]
    token = REIMPORTING.set(True)
    try:
        module = import_module(origin["module"]) if origin["module"] else load_module(origin["file"])
    finally:
        REIMPORTING.reset(token)
    # The app itself may be in any module, under any name.
    apps = (each for each in gc.get_objects() if type(each) is AppDefinition)
    tools = (app.tools[name] for app in apps if app.name == origin["app"] and name in app.tools)
    return next((tool for tool in tools if tool.module == module.__name__), None)


def _call(channel: _Channel) -> CallResult:
    origin = json.loads(channel.receive())
    variables = msgspec.json.decode(channel.receive(), type=context_vars.Captured)
    call = msgspec.json.decode(channel.receive(), type=Call)
    pool, run_id, trace_id = msgspec.json.decode(channel.receive())
    settings = msgspec.json.decode(channel.receive(), type=relay.ChildSettings)
    channel.author = author_of(pool, run_id, trace_id, call, {})
    try:
        tool = _find_tool(origin, call.tool)
        if tool and tool.module:
            context_vars.restore(variables, {origin["known_as"]: tool.module})
        changed = tool and is_stricter(tool.spec, call.effect, call.idempotent)
    except BaseException as error:
        return failed(call, Code.CRASHED, f"the tool's process could not load it: {crash_text(error)}", "no")
    if tool is None:
        message = (
            f"importing {origin['file']} does not register the tool. Register it at the file's top level"
        )
        return failed(call, Code.TOOL_CHANGED, message, "no")
    if changed:
        return failed(call, Code.TOOL_CHANGED, "the tool's file has changed. Restart the executor", "no")
    work = call_log_context(run_id, trace_id, call, tool.spec.args)
    scope = _ChildScope(channel, call.idempotency_key, call.principal, NO_DEPS, call.answers, work=work)
    invocation = Invocation(tool, call, scope)
    relay.configure_child(settings, work, lambda span: channel.send("span", span))
    channel.request("ready")
    return asyncio.run(invocation.run_async()) if invocation.function.is_async else invocation.run()


def main() -> None:
    channel = _Channel(int(sys.argv[1]))
    result = _call(channel)
    # The executor kills this process once it has the result. Only the tool's own provider needs a flush.
    providers.flush_briefly()
    channel.send("result", result)


if __name__ == "__main__":
    main()
