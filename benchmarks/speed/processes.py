"""Child processes that end with their block, and what Linux says that they use."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_POINTING_ELSEWHERE = (
    "PG",
    "DBOS",
    "OTEL",
    "TEMPORAL",
    "NATS",
    "PLANBUS",
    "LANGSMITH",
    "LANGCHAIN",
    "RESTATE",
)


def isolate() -> None:
    """Drop settings that could point a system at another server, and unwind on SIGTERM."""
    for name in list(os.environ):
        if name.startswith(_POINTING_ELSEWHERE) and name != "PLANBUS_NATS_SERVER":
            del os.environ[name]
    os.environ |= {
        "TEMPORAL_VERSION_CHECK_DISABLED": "true",
        "no_proxy": "127.0.0.1",
        "no_grpc_proxy": "127.0.0.1",
    }
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


class Process(subprocess.Popen[bytes]):
    def __init__(self, argv: list[Any], log: Path, **options: Any) -> None:
        self.log = log
        with log.open("wb") as out:
            super().__init__([str(word) for word in argv], stdout=out, stderr=out, **options)

    def until(self, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + 90
        while not ready():
            if self.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self.args} did not start:\n{self.log.read_text()[-2000:]}")
            time.sleep(0.05)

    def until_it_says(self, text: str) -> None:
        self.until(lambda: text in self.log.read_text())


@contextmanager
def running(argv: list[Any], stop: int = signal.SIGKILL, **options: Any) -> Iterator[Process]:
    with tempfile.NamedTemporaryFile(prefix="bench-", suffix=".log") as log:
        process = Process(argv, Path(log.name), **options)
        try:
            yield process
        finally:
            process.send_signal(stop)
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


async def while_alive(processes: list[Process], work: Awaitable[T]) -> T:
    """A run outlasts its router, so a client would wait for ever once that had died."""
    task = asyncio.ensure_future(work)
    while not (await asyncio.wait([task], timeout=0.5))[0]:
        if dead := next((each for each in processes if each.poll() is not None), None):
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            raise RuntimeError(f"{dead.args} ended with {dead.returncode}:\n{dead.log.read_text()[-2000:]}")
    return task.result()


def cpu_seconds(pid: int) -> float:
    """Of all threads. This is the clock of clock_getcpuclockid(3): /proc counts only in ticks of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def memory_mb(pid: int, *, peak: bool = False) -> float:
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return round(int(fields["VmHWM" if peak else "VmRSS"].split()[0]) * 1024 / 1e6, 1)
