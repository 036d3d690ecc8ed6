"""Virtual time, and processes that can be frozen or killed. Each process is an event loop of its own."""

import asyncio
import heapq
import itertools
from collections import deque

EPOCH = 1_800_000_000.0


class Kernel:
    def __init__(self):
        self.now = 0.0
        self.current = None
        self.processes = []
        self.numbers = itertools.count()
        self.on_error = lambda process, context: None
        self._agenda = []

    def at(self, when, action, *args):
        heapq.heappush(self._agenda, (when, next(self.numbers), action, args))

    def after(self, seconds, action, *args):
        self.at(self.now + seconds, action, *args)

    def wall_clock(self):
        return EPOCH + self.now + (self.current.skew if self.current else 0)

    def run(self, until):
        while self._agenda and not until():
            when, _, action, args = heapq.heappop(self._agenda)
            # Time moves with every step, so that a wait for a rounding error ends.
            self.now = max(self.now + 1e-6, when)
            action(*args)

    def close(self):
        """Unwinds what is left, or the garbage collector would do so in the middle of the next seed."""
        self.on_error = lambda process, context: None
        for process in self.processes:
            process.alive, process.frozen = True, False
            for link in process.links:
                link.client.is_closed = True
            for _ in range(1000):
                for task in list(process.tasks):
                    task.cancel()
                process.work()
                if not process.tasks:
                    break
            process.alive = False


class _Task(asyncio.Task):
    """Hashed by age, not by address, so that a set of tasks has the same order in every run."""

    def __init__(self, coro, *, loop, **options):
        self.number = next(loop.kernel.numbers)
        super().__init__(coro, loop=loop, **options)

    def __hash__(self):
        return self.number


class Process(asyncio.AbstractEventLoop):
    def __init__(self, kernel, name, role="", skew=0.0):
        self.kernel, self.name, self.role, self.skew = kernel, name, role, skew
        self.alive, self.frozen = True, False
        self.tasks = {}
        self.links = []
        self._ready = deque()
        self._due = False
        kernel.processes.append(self)

    def freeze(self):
        self.frozen = True

    def thaw(self):
        self.frozen = False
        self._wake()

    def kill(self):
        self.alive = False
        for link in self.links:
            link.cut()

    def _wake(self):
        if not self._due and self.kernel.current is not self:
            self._due = True
            self.kernel.after(0, self.work)

    def work(self):
        self._due = False
        if self.frozen or not self.alive:
            return
        self.kernel.current, outer = self, asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            for _ in range(1_000_000):
                if not self._ready:
                    return
                if not (handle := self._ready.popleft())._cancelled:
                    handle._run()
            raise RuntimeError(f"{self.name} spins and never waits")
        finally:
            self.kernel.current = None
            asyncio._set_running_loop(outer)

    def _fire(self, handle):
        if not handle._cancelled:
            self._ready.append(handle)
            self.work()

    def time(self):
        return self.kernel.now

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := asyncio.Handle(callback, args, self, context))
        self._wake()
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.kernel.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        self.kernel.at(when, self._fire, handle := asyncio.TimerHandle(when, callback, args, self, context))
        return handle

    def _timer_handle_cancelled(self, handle):
        pass

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, *, name=None, context=None):
        task = _Task(coro, loop=self, name=name, context=context)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def call_exception_handler(self, context):
        self.kernel.on_error(self, context)

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False
