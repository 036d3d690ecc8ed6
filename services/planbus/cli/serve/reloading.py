"""`up --reload`: this process keeps the embedded server and the console, and restarts a child for the rest.

A child always finishes its calls before the next one starts, so a reload repeats none. The router is in the
child too, so that runs wait, and do not fail, for as long as the app cannot be loaded.
"""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import sys
from asyncio.subprocess import Process
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from importlib.util import cache_from_source, find_spec
from pathlib import Path

from planbus.cli.connection import ConnectionOptions
from planbus.cli.logs import announce
from planbus.cli.serve.process import DRAINING, cancelled_by_signals
from planbus.cli.serve.reported_files import CHANNEL, version_of
from planbus.common.text import abridged, printable
from planbus_bus.embedded.lease import join
from planbus_schemas.errors import BadInput

_MAX_NAMED = 3
# How often the files are compared even without an event. Some file systems, and replaced folders, give none.
_RECHECK_MS = 500
_SLOW_STOP_SECONDS = 1.0
_ABORT_SECONDS = 2.0


def require_support() -> None:
    if os.name != "posix":
        raise BadInput("--reload needs Linux or macOS. Leave it out.")
    if not find_spec("watchfiles"):
        raise BadInput('--reload needs an extra. Run: pip install "planbus[reload]"')


class _Files:
    """The files that children have reported, each with the version that the present child reads."""

    def __init__(self) -> None:
        self.versions: dict[str, str] = {}

    async def collect(self, reports: asyncio.StreamReader) -> None:
        while line := await reports.readline():
            self.versions.setdefault(*json.loads(line))

    def _changed(self) -> list[str]:
        return [path for path, version in self.versions.items() if version_of(path) != version]

    def _folders(self) -> set[str]:
        """A watch on the file itself would end when an editor replaces it."""
        folders = {os.path.dirname(each) for path in self.versions for each in (path, os.path.realpath(path))}
        return set(filter(os.path.isdir, folders))

    async def next_change(self, *, any_module: bool) -> list[str]:
        """With `any_module`, a Python file beside the others counts too. It may be a missing import."""
        from watchfiles import awatch

        logging.getLogger("watchfiles").setLevel(logging.WARNING)
        while not (changed := self._changed()):
            folders = self._folders()
            events = awatch(*folders, recursive=False, rust_timeout=_RECHECK_MS, yield_on_timeout=True)
            try:
                async with aclosing(events):
                    async for batch in events:
                        saved = {path for _, path in batch if any_module and path.endswith(".py")}
                        if changed := sorted({*self._changed(), *saved}):
                            return changed
                        if folders != self._folders():
                            break
            except OSError:
                # A folder has just gone, or the system has no watches left.
                await asyncio.sleep(_RECHECK_MS / 1000)
        return changed

    def mark_current(self) -> None:
        for path in self._changed():
            self.versions[path] = version_of(path)
            if path.endswith(".py"):
                # Python would trust its cache after two saves of one size in one second.
                with contextlib.suppress(OSError):
                    os.unlink(cache_from_source(path))


async def supervise(
    server: ConnectionOptions, console: AbstractAsyncContextManager[None], link: str | None
) -> int:
    files = _Files()
    with cancelled_by_signals() as signals:
        async with AsyncExitStack() as stack:
            if not (server.nats or os.environ.get("NATS_URL")):
                stack.enter_context(await asyncio.to_thread(join))
            await stack.enter_async_context(console)
            if link:
                announce(f"The console is at {link}")
            while (code := await _serve_until_change(files)) is None:
                files.mark_current()
            return code
    return 128 + signals[-1] if len(signals) > 1 else 0


async def _serve_until_change(files: _Files) -> int | None:
    """Gives the child's exit code if it failed before it had read a file, since then no save can help."""
    async with AsyncExitStack() as stack:
        ours, theirs = socket.socketpair()
        reports, channel = await asyncio.open_connection(sock=ours)
        stack.callback(channel.close)
        with theirs:
            child = await _start_child(theirs)
        collecting = asyncio.create_task(files.collect(reports))
        changing = asyncio.create_task(files.next_change(any_module=False))
        exiting = asyncio.create_task(child.wait())
        for task in collecting, changing, exiting:
            stack.callback(task.cancel)
        stopping = False
        try:
            await asyncio.wait([changing, exiting], return_when=asyncio.FIRST_COMPLETED)
            if changing.done():
                _announce_reload(changing.result())
                stopping = True
                _terminate(child)
                if not (await asyncio.wait([exiting], timeout=_SLOW_STOP_SECONDS))[0]:
                    announce("Waiting for the work under way to finish.")
                    await asyncio.wait([exiting])
                return None
        except asyncio.CancelledError:
            await _stop(child, stopping=stopping)
            raise
        changing.cancel()
        # Not for ever, as a process that the app has forked may hold the socket open.
        await asyncio.wait([collecting], timeout=1)
    code = exiting.result()
    if not files.versions:
        return code if code >= 0 else 128 - code
    how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
    announce(f"The app is not served: its process {how}. Save a file to try again.", logging.ERROR)
    _announce_reload(await files.next_change(any_module=True))
    return None


async def _start_child(channel: socket.socket) -> Process:
    """In its own session, or it would get Ctrl-C twice: from the terminal, and from this process."""
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "planbus", *sys.argv[1:]),
        env=os.environ | {CHANNEL: str(channel.fileno())},
        pass_fds=[channel.fileno()],
        start_new_session=True,
    )


def _announce_reload(changed: list[str]) -> None:
    names = [printable(Path(path).name, 100) for path in changed]
    announce(f"Reloading, after a change to {abridged(names, _MAX_NAMED)}.")


def _terminate(child: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        child.send_signal(signal.SIGTERM)


async def _stop(child: Process, *, stopping: bool) -> None:
    """A second signal stops the child at once, so it is sent one only if this process receives one."""
    announce(DRAINING)
    if not stopping:
        _terminate(child)
    try:
        await child.wait()
    except asyncio.CancelledError:
        _terminate(child)
        try:
            await asyncio.wait_for(child.wait(), _ABORT_SECONDS)
        except TimeoutError:
            # Two signals in quick succession may arrive as one.
            os.killpg(child.pid, signal.SIGKILL)
            await child.wait()
