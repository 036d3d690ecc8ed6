"""Time a run of add, a slow add and add, whose worker is killed in the slow step while another stands by."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from common import Result, check

SLOW_STEP_S, RECOVERY_WAIT_S, WORKER_LIFE_S = 1.0, 30, 300.0
_STEPS = 3
_MARKERS = "BENCH_MARKERS"


def mark(event: str) -> None:
    """Tell the harness that this worker has reached `event`."""
    Path(os.environ[_MARKERS], f"{event}-{os.getpid()}").touch()


async def slow_add_one(n: int) -> int:
    mark("busy")
    await asyncio.sleep(SLOW_STEP_S)
    return n + 1


async def idle() -> None:
    mark("ready")
    await asyncio.sleep(WORKER_LIFE_S)


class Workers:
    def __init__(self, markers: Path) -> None:
        self.markers = markers
        self.processes: dict[int, subprocess.Popen[bytes]] = {}

    def adopt(self, process: subprocess.Popen[bytes]) -> None:
        self.processes[process.pid] = process

    async def spawn(self, *argv: str) -> None:
        """Start a copy of the running script as a worker."""
        process = subprocess.Popen([sys.executable, sys.argv[0], "worker", *argv], stdout=subprocess.DEVNULL)
        self.adopt(process)
        await self._wait(f"ready-{process.pid}")

    async def _wait(self, pattern: str) -> int:
        async with asyncio.timeout(60):
            while not (found := next(self.markers.glob(pattern), None)):
                if any(process.poll() is not None for process in self.processes.values()):
                    raise RuntimeError("a worker exited early")
                await asyncio.sleep(0.01)
        return int(found.name.rpartition("-")[2])

    async def kill_and_wait(
        self,
        result: Callable[[], Awaitable[int]],
        resume: Callable[[int], Awaitable[object]] | None = None,
    ) -> Result:
        """If the run never finishes by itself, `resume(dead_pid)`, an operator's action, has to finish it."""
        victim = self.processes[await self._wait("busy-*")]
        await asyncio.sleep(0.2)
        victim.kill()
        start = time.perf_counter()
        self.processes.pop(victim.pid).wait()
        try:
            check(await asyncio.wait_for(result(), RECOVERY_WAIT_S), _STEPS)
            outcome: Result = {"value": round(time.perf_counter() - start, 2)}
        except TimeoutError:
            outcome = {"value": None}
            if resume:
                start = time.perf_counter()
                await resume(victim.pid)
                check(await asyncio.wait_for(result(), 15), _STEPS)
                outcome["manual_resume_s"] = round(time.perf_counter() - start, 2)
        check([process.poll() for process in self.processes.values()], [None])
        # Otherwise the kill came after the slow step, and nothing was taken over.
        check(len(list(self.markers.glob("busy-*"))), 2 if outcome["value"] or resume else 1)
        return {**outcome, "unit": "s"}


@contextmanager
def workers() -> Iterator[Workers]:
    with tempfile.TemporaryDirectory(prefix="bench-markers-") as folder:
        pool = Workers(Path(folder))
        os.environ[_MARKERS] = folder
        try:
            yield pool
        finally:
            for process in pool.processes.values():
                process.kill()
                process.wait()
