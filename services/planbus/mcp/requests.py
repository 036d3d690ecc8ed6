"""Requests under way on one connection, and the questions that an older server asks in the middle of them.

Over stdio such a question does not say which request it belongs to. It is the request's that is left running.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

HELD_SECONDS = 600
_MOST_HELD = 1_000
_PROBE_SECONDS = 1.0

Progress = Callable[[str, float, float | None], None]


class AmbiguousElicitation(Exception):
    """Several requests stood at questions at once, and none could be told from another."""


@dataclass(frozen=True)
class Refusal:
    """An HTTP error in answer to a request."""

    status: int
    retry_after: str | None
    #: The server's own words, with no secret in them.
    said: str
    in_session: bool


@dataclass(eq=False)
class Question:
    params: dict[str, Any]
    #: None refuses it, which tells the tool neither yes nor no.
    response: asyncio.Future[dict[str, Any] | None] = field(default_factory=asyncio.Future)

    def respond(self, response: dict[str, Any] | None) -> None:
        if not self.response.done():
            self.response.set_result(response)


@dataclass(eq=False)
class Exchange:
    tool: str
    progress: Progress
    task: asyncio.Task[dict[str, Any]] = field(init=False)
    questions: deque[Question] = field(default_factory=deque)
    stirred: asyncio.Event = field(default_factory=asyncio.Event)
    entangled: bool = False
    refusal: Refusal | None = None

    def success(self) -> dict[str, Any] | None:
        failed = self.task.cancelled() or self.task.exception() or self.task.result().get("isError")
        return None if failed else self.task.result()

    def drop(self) -> None:
        def refuse(_: object) -> None:
            for question in self.questions:
                question.respond(None)

        self.task.cancel()
        # After the cancel has gone out, so that the tool does not take the refusal as leave to go on.
        self.task.add_done_callback(refuse)


#: The SDK carries this to whatever arrives on a request's own HTTP stream.
CURRENT: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


class Exchanges:
    def __init__(self) -> None:
        self.running: set[Exchange] = set()
        self._unclaimed: list[Question] = []
        # Those that stand at a question while no worker waits for them, by their steps' keys.
        self._held: dict[str, tuple[Exchange, asyncio.TimerHandle]] = {}
        self._askers: set[str] = set()
        self._turn = asyncio.Lock()
        self._probes: dict[str, asyncio.Event] = {}

    def begin(self, exchange: Exchange, request: Coroutine[Any, Any, dict[str, Any]]) -> None:
        def ended(task: asyncio.Task[dict[str, Any]]) -> None:
            _ = task.cancelled() or task.exception()
            exchange.stirred.set()
            self._leave(exchange)

        token = CURRENT.set(exchange)
        exchange.task = asyncio.create_task(request)
        CURRENT.reset(token)
        exchange.task.add_done_callback(ended)
        self.running.add(exchange)

    async def follow(self, exchange: Exchange) -> Question | dict[str, Any]:
        """Its next question, or its reply. Raises what the request raised, or Entangled."""
        if not exchange.task.done():
            self.running.add(exchange)
        while not exchange.task.done():
            while exchange.questions and exchange.questions[0].response.done():
                exchange.questions.popleft()
            if exchange.questions:
                return exchange.questions[0]
            exchange.stirred.clear()
            await exchange.stirred.wait()
        if exchange.entangled:
            raise AmbiguousElicitation
        return exchange.task.result()

    async def ask(self, params: dict[str, Any]) -> dict[str, Any] | None:
        question = Question(params)
        if exchange := CURRENT.get():
            exchange.questions.append(question)
            exchange.stirred.set()
        else:
            self._unclaimed.append(question)
            self._assign()
        return await question.response

    def _leave(self, exchange: Exchange) -> None:
        self.running.discard(exchange)
        self._assign()

    def _assign(self) -> None:
        self._unclaimed = [each for each in self._unclaimed if not each.response.done()]
        free = [each for each in self.running if all(one.response.done() for one in each.questions)]
        if not self._unclaimed or len(self._unclaimed) < len(free):
            return
        questions, self._unclaimed = self._unclaimed, []
        self._askers.update(each.tool for each in free)
        if not free:
            for question in questions:
                question.respond(None)
        for exchange in free:
            exchange.questions += questions
            if len(free) > 1:
                exchange.entangled = True
                exchange.drop()
            else:
                exchange.stirred.set()

    @asynccontextmanager
    async def turn(self, tool: str, *, probe: bool) -> AsyncIterator[None]:
        """Tools that are known to ask take turns. With `probe`, a tool's first call gets a head start."""
        if probe and (probed := self._probes.get(tool)) and not probed.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(probed.wait(), _PROBE_SECONDS)
        probed = self._probes.setdefault(tool, asyncio.Event())
        try:
            async with self._turn if tool in self._askers else contextlib.nullcontext():
                yield
        finally:
            probed.set()

    def hold(self, key: str, exchange: Exchange) -> None:
        if len(self._held) >= _MOST_HELD:
            self._expire(next(iter(self._held)))
        self._held[key] = exchange, asyncio.get_running_loop().call_later(HELD_SECONDS, self._expire, key)
        self._leave(exchange)

    def release(self, key: str) -> Exchange | None:
        if key not in self._held:
            return None
        exchange, timer = self._held.pop(key)
        timer.cancel()
        return exchange

    def _expire(self, key: str) -> None:
        if exchange := self.release(key):
            exchange.drop()

    async def close(self) -> None:
        held = [exchange.task for exchange, _ in self._held.values()]
        for key in list(self._held):
            self._expire(key)
        if held:
            await asyncio.wait(held, timeout=1)
