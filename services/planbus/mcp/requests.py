"""The in-flight requests of a connection, and the questions that an older server asks during them.

Over stdio, a question does not name its request, so it is assigned once only one request can be its source.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from planbus_bus.transport.tasks import wait_for_event

_HELD_SECONDS = 600
_MAX_HELD = 1_000
_PROBE_SECONDS = 1.0

Progress = Callable[[str, float, float | None], None]


class AmbiguousElicitation(Exception):
    """Several requests asked questions at once, and the questions could not be matched to the requests."""


@dataclass(frozen=True)
class HttpError:
    """An HTTP error response to a request."""

    status: int
    retry_after: str | None
    #: The server's error message, redacted.
    message: str
    in_session: bool


@dataclass(eq=False)
class ServerQuestion:
    params: dict[str, Any]
    #: None sends an error, which the tool cannot read as either accepting or declining.
    response: asyncio.Future[dict[str, Any] | None] = field(default_factory=asyncio.Future)

    def respond(self, response: dict[str, Any] | None) -> None:
        if not self.response.done():
            self.response.set_result(response)


@dataclass(eq=False)
class Request:
    tool: str
    progress: Progress
    task: asyncio.Task[dict[str, Any]] = field(init=False)
    questions: deque[ServerQuestion] = field(default_factory=deque)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    ambiguous: bool = False
    http_error: HttpError | None = None

    def successful_reply(self) -> dict[str, Any] | None:
        failed = self.task.cancelled() or self.task.exception() or self.task.result().get("isError")
        return None if failed else self.task.result()

    def cancel(self) -> None:
        def refuse(_: object) -> None:
            for question in self.questions:
                question.respond(None)

        self.task.cancel()
        # Refuse only after the cancellation is sent, or the tool could go on after the refusal.
        self.task.add_done_callback(refuse)


#: The SDK propagates this to the callbacks for whatever arrives on a request's own HTTP stream.
CURRENT_REQUEST: ContextVar[Request | None] = ContextVar("mcp_request", default=None)


class RequestTracker:
    def __init__(self) -> None:
        self.running: set[Request] = set()
        self._unassigned: list[ServerQuestion] = []
        # Requests that stay open at a question after their call has returned, by idempotency key.
        self._held: dict[str, tuple[Request, asyncio.TimerHandle]] = {}
        self._asking_tools: set[str] = set()
        self._asking_lock = asyncio.Lock()
        self._probes: dict[str, asyncio.Event] = {}

    def begin(self, request: Request, coroutine: Coroutine[Any, Any, dict[str, Any]]) -> None:
        def on_done(task: asyncio.Task[dict[str, Any]]) -> None:
            _ = task.cancelled() or task.exception()
            request.changed.set()
            self._stop_tracking(request)

        token = CURRENT_REQUEST.set(request)
        request.task = asyncio.create_task(coroutine)
        CURRENT_REQUEST.reset(token)
        request.task.add_done_callback(on_done)
        self.running.add(request)

    async def next_event(self, request: Request) -> ServerQuestion | dict[str, Any]:
        """The request's next question, or its reply. Raises what it raised, or AmbiguousElicitation."""
        if not request.task.done():
            self.running.add(request)
        while not request.task.done():
            while request.questions and request.questions[0].response.done():
                request.questions.popleft()
            if request.questions:
                return request.questions[0]
            request.changed.clear()
            await request.changed.wait()
        if request.ambiguous:
            raise AmbiguousElicitation
        return request.task.result()

    async def ask(self, params: dict[str, Any]) -> dict[str, Any] | None:
        question = ServerQuestion(params)
        if request := CURRENT_REQUEST.get():
            request.questions.append(question)
            request.changed.set()
        else:
            self._unassigned.append(question)
            self._assign()
        return await question.response

    def _stop_tracking(self, request: Request) -> None:
        self.running.discard(request)
        self._assign()

    def _assign(self) -> None:
        self._unassigned = [each for each in self._unassigned if not each.response.done()]
        candidates = [each for each in self.running if all(one.response.done() for one in each.questions)]
        if not self._unassigned or len(self._unassigned) < len(candidates):
            return
        questions, self._unassigned = self._unassigned, []
        self._asking_tools.update(each.tool for each in candidates)
        if not candidates:
            for question in questions:
                question.respond(None)
        for request in candidates:
            request.questions += questions
            if len(candidates) > 1:
                request.ambiguous = True
                request.cancel()
            else:
                request.changed.set()

    @asynccontextmanager
    async def serialized(self, tool: str, *, probe: bool) -> AsyncIterator[None]:
        """Runs calls of tools that are known to ask questions one at a time.

        With `probe`, other calls wait briefly for a tool's first call, which shows whether it asks.
        """
        if probe and (probed := self._probes.get(tool)) and not probed.is_set():
            await wait_for_event(probed, _PROBE_SECONDS)
        probed = self._probes.setdefault(tool, asyncio.Event())
        try:
            async with self._asking_lock if tool in self._asking_tools else contextlib.nullcontext():
                yield
        finally:
            probed.set()

    def hold(self, key: str, request: Request) -> None:
        if len(self._held) >= _MAX_HELD:
            self._expire(next(iter(self._held)))
        self._held[key] = request, asyncio.get_running_loop().call_later(_HELD_SECONDS, self._expire, key)
        self._stop_tracking(request)

    def release(self, key: str) -> Request | None:
        if key not in self._held:
            return None
        request, timer = self._held.pop(key)
        timer.cancel()
        return request

    def _expire(self, key: str) -> None:
        if request := self.release(key):
            request.cancel()

    async def close(self) -> None:
        held = [request.task for request, _ in self._held.values()]
        for key in list(self._held):
            self._expire(key)
        if held:
            await asyncio.wait(held, timeout=1)
