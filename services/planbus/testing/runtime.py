"""Runs an app's own code: on a separate event loop, with threads for plain functions.

The test's thread only blocks on the results, so it may or may not be running a loop of its own.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from planbus.app.annotations import is_async
from planbus.app.context import NO_DEPS
from planbus.app.definition import AppDefinition
from planbus.common.threads import Runner
from planbus.executor.invocation import Invocation, failed
from planbus.executor.jobs import Job, LoopJob, ThreadJob
from planbus.hosting.lifespan import lifespan_context
from planbus.planner.consultation import call_here
from planbus_schemas.codes import Code
from planbus_schemas.messages import CallResult

T = TypeVar("T")


class AppRuntime:
    """Enters the app's lifespan, and exits it on `close`. Either may raise what the lifespan raises."""

    def __init__(self, app: AppDefinition) -> None:
        self.deps: Any = None
        self._entered: Future[None] = Future()
        self._exited: Future[None] = Future()
        self._exit_requested: Future[None] = Future()
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=[self._main, app], name="planbus-simulation", daemon=True).start()
        self._entered.result()

    def _main(self, app: AppDefinition) -> None:
        try:
            asyncio.run(self._run_app(app))
        except BaseException as error:
            (self._exited if self._entered.done() else self._entered).set_exception(error)
        else:
            self._exited.set_result(None)

    async def _run_app(self, app: AppDefinition) -> None:
        async with lifespan_context(app) as self.deps:
            self.loop = asyncio.get_running_loop()
            self._runner = Runner(self.loop)
            self._entered.set_result(None)
            await asyncio.wrap_future(self._exit_requested)

    def close_nowait(self) -> None:
        """Does not wait, so the garbage collector may call it from any thread."""
        if not self._exit_requested.done():
            self._exit_requested.set_result(None)

    def close(self) -> None:
        if not self._exit_requested.done():
            self.close_nowait()
            self._exited.result()

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        # Not in the test's context, whose variables would hide those that the lifespan has set.
        future: Future[T] = self._runner.context.copy().run(asyncio.run_coroutine_threadsafe, work, self.loop)
        return future.result()

    async def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        return await (call_here(fn, *args) if is_async(fn) else self._runner.in_thread(lambda: fn(*args)))

    async def invoke(self, invocation: Invocation) -> CallResult:
        """Runs the call. A tool's work takes real time, so its timeout is in real time too."""
        tool = invocation.tool
        if tool.isolated and invocation.function in (tool.function, tool.settle):
            invocation.scope.deps = NO_DEPS
        job: Job = (LoopJob if invocation.function.is_async else ThreadJob)(invocation, self._runner)
        if (await asyncio.wait([job.result], timeout=invocation.tool.timeout))[0]:
            return job.result.result()
        job.stop(force=True)
        return invocation.with_cost(timed_out(invocation))


def timed_out(invocation: Invocation) -> CallResult:
    message = f"no result in the tool's timeout of {invocation.tool.timeout:g} s"
    return failed(invocation.call, Code.TIMEOUT, message, "maybe")
