"""Runs a call in its own process, which can be killed, and whose crash affects no other call."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
from asyncio import StreamReader, StreamWriter
from pathlib import Path
from typing import Any

import msgspec

from planbus.app.context import OnceInterrupted
from planbus.app.importing import MAIN_GUARD
from planbus.app.tool import Tool
from planbus.common.threads import Runner
from planbus.executor import context_vars
from planbus.executor.invocation import Invocation, TookEffect, failed
from planbus.telemetry import relay
from planbus.world.relay import typed_arguments
from planbus_schemas.codes import Code
from planbus_schemas.errors import PlanbusError
from planbus_schemas.messages import CallResult
from planbus_schemas.plans import Limits

# Kills the child when the executor dies, which closes this program's input. It is a process and not a thread
# of the child, because a tool in C code may let no other thread run.
_WATCHDOG = "import os, sys; os.read(0, 1); os.killpg(int(sys.argv[1]), 9)"


def origin_of(tool: Tool) -> dict[str, Any]:
    """How another process finds the tool: by importing its module, which registers it again."""
    module = sys.modules.get(tool.module or "")
    file = getattr(module, "__file__", None)
    if module is None or file is None or not os.path.isfile(file) or os.name != "posix":
        raise tool.fault(
            "is isolated, so a new process must be able to import it. "
            "Define it at the top level of a Python file, on Linux or macOS."
        )
    if tool.module == "__main__" and b"__main__" not in Path(file).read_bytes():
        raise tool.fault(f"is isolated, so each call imports this file, and would run it again. {MAIN_GUARD}")
    name = module.__spec__.name if module.__spec__ else "__main__"
    by_name = name != "__main__" and not name.startswith("_planbus_app")
    return {
        "module": name if by_name else None,
        "file": os.path.abspath(file),
        "known_as": tool.module,
        "app": tool.app,
        "path": [str(entry) for entry in sys.path],
        "argv": sys.argv,
    }


class ProcessJob:
    """The child exchanges JSON lines on its own socket, so a tool may print freely."""

    def __init__(self, invocation: Invocation, runner: Runner) -> None:
        self._invocation = invocation
        self._context = runner.context
        self._process: asyncio.subprocess.Process | None = None
        self._stopped = False
        self._began = False
        self.result: asyncio.Future[CallResult] = asyncio.ensure_future(self._run())

    def stop(self, *, force: bool) -> bool:
        self._stopped = True
        self._kill()
        return not self._began

    def _kill(self) -> None:
        if self._process:
            # The whole group, so that what the tool started goes too.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _run(self) -> CallResult:
        try:
            result = await self._supervise()
        except (OSError, PlanbusError) as error:
            message = f"the tool's process failed: {error}"
            result = failed(self._invocation.call, Code.CRASHED, message, self._took_effect)
        return self._invocation.with_cost(result)

    @property
    def _took_effect(self) -> TookEffect:
        return "maybe" if self._began else "no"

    async def _supervise(self) -> CallResult:
        call = self._invocation.call
        ours, theirs = socket.socketpair()
        max_line = max(call.value_bytes, Limits().value_bytes) + (1 << 20)
        reader, writer = await asyncio.open_connection(sock=ours, limit=max_line)
        watchdog = None
        try:
            with theirs:
                self._process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-u", "-P", "-m", "planbus.executor.child", str(theirs.fileno())),
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=sys.__stderr__,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            watchdog = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-S", "-c", _WATCHDOG, str(self._process.pid)),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.DEVNULL,
                stderr=asyncio.subprocess.DEVNULL,
                start_new_session=True,
            )
            # A process that the tool forked may keep the socket open after the child has died.
            exited = asyncio.ensure_future(self._process.wait())
            exited.add_done_callback(lambda _: self._kill())
            result = await self._communicate(reader, writer)
            self._kill()
            status = await exited
        finally:
            self._kill()
            self._process = None
            writer.close()
            if watchdog:
                with contextlib.suppress(ProcessLookupError):
                    watchdog.kill()
                await watchdog.wait()
        if result:
            return result
        if self._stopped:
            return failed(call, Code.CANCELLED, "the tool's process was stopped", self._took_effect)
        how = f"exited with status {status}"
        if status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return failed(call, Code.CRASHED, f"the tool's process {how}", self._took_effect)

    async def _communicate(self, reader: StreamReader, writer: StreamWriter) -> CallResult | None:
        def send(message: object) -> None:
            writer.write(msgspec.json.encode(message) + b"\n")

        backend = self._invocation.scope.backend
        # Not msgspec: a path or an argument of the command need not be Unicode.
        writer.write(json.dumps(origin_of(self._invocation.tool)).encode() + b"\n")
        send(self._context.copy().run(context_vars.capture))
        send(self._invocation.call)
        send([backend.author.name, backend.author.run_id, backend.author.trace()])
        send(relay.child_settings())
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            while not self._stopped and (line := await reader.readline()):
                verb, *args = msgspec.json.decode(line)
                if verb == "result":
                    result: CallResult = msgspec.convert(args[0], CallResult)
                    return result
                if verb == "ready" and not self._stopped:
                    self._began = True
                    send({})
                elif verb == "spend":
                    self._invocation.scope.spend(*args)
                elif verb == "span":
                    relay.export_span(*args)
                elif verb in ("progress", "stream"):
                    getattr(backend, verb)(*args)
                elif verb == "world":
                    try:
                        reply = backend.world(args[0], typed_arguments(*args))
                        send({"value": await asyncio.wrap_future(reply)})
                    except PlanbusError as error:
                        send({"error": type(error).__name__, "message": str(error)})
                elif verb in ("once_begin", "once_end"):
                    try:
                        send({"value": await asyncio.wrap_future(getattr(backend, verb)(*args))})
                    except OnceInterrupted as error:
                        send({"interrupted": str(error)})
        return None
