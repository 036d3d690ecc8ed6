"""The ways to run a call, and what stopping it means for each."""

import asyncio
import threading
from typing import Protocol

from planbus.common.threads import Runner
from planbus.executor.invocation import Invocation, failed
from planbus_schemas.codes import Code
from planbus_schemas.messages import CallResult

TASK_PREFIX = "planbus tool "


class Job(Protocol):
    result: asyncio.Future[CallResult]

    def stop(self, *, force: bool) -> bool:
        """Set `ctx.cancelled`, and with `force` try to end the call. True if it never began."""


class ThreadJob:
    """A thread cannot be stopped, so `stop` only sets `ctx.cancelled`."""

    def __init__(self, invocation: Invocation, runner: Runner) -> None:
        self._scope = invocation.scope
        self.result = runner.in_thread(invocation.run)

    def stop(self, *, force: bool) -> bool:
        self._scope.cancelled = True
        return False


class LoopJob:
    def __init__(self, invocation: Invocation, runner: Runner) -> None:
        self._invocation = invocation
        self._loop = runner.app_loop
        # Taken by whichever comes first, the start or a stop: another tool may be blocking the loop.
        self._start_lock = threading.Lock()
        self._task: asyncio.Task[object] | None = None
        self.result = runner.on_loop(self._run, TASK_PREFIX + invocation.call.tool)

    async def _run(self) -> CallResult:
        if not self._start_lock.acquire(blocking=False):
            return failed(self._invocation.call, Code.CANCELLED, "the call was stopped before it began", "no")
        self._task = asyncio.current_task()
        return await self._invocation.run_async()

    def stop(self, *, force: bool) -> bool:
        self._invocation.scope.cancelled = True
        if self._start_lock.acquire(blocking=False):
            return True
        if force and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())
        return False


def start_job(invocation: Invocation, runner: Runner) -> Job:
    return (LoopJob if invocation.function.is_async else ThreadJob)(invocation, runner)
