"""What a tool may raise, and the context that it may ask for."""

import asyncio
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from email.utils import parsedate_to_datetime
from typing import Any, Literal, Protocol

from planbus.common.errors import clip
from planbus.common.jsonschema.validate import schema_error
from planbus.common.serialize.encoder import BadResult, to_json, to_private_json
from planbus.common.text import sendable
from planbus.telemetry.logs import LOG_CONTEXT, LogContext
from planbus.world.relay import SyncWorld, relay
from planbus.world.world import World
from planbus.world.writer import Author
from planbus_schemas.codes import Code
from planbus_schemas.plans import Schema

#: The `deps` of a call that runs in a process of its own.
NO_DEPS = object()

_inside_once: ContextVar[tuple[str, ...]] = ContextVar("inside_once", default=())


class ToolError(Exception):
    """The call failed, and nothing happened. It is not retried."""


class Retry(Exception):
    """Nothing happened: try again, in `after` seconds at the earliest."""

    def __init__(self, message: str = "try again", after: float | timedelta | str | None = None) -> None:
        super().__init__(message)
        self.after = None if after is None else _seconds(after)


def _seconds(after: float | timedelta | str) -> float | None:
    """Also reads a Retry-After header. It never raises: that would turn "nothing happened" into a crash."""
    try:
        seconds = after.total_seconds() if isinstance(after, timedelta) else float(after)
    except (TypeError, ValueError):
        try:
            seconds = parsedate_to_datetime(str(after)).timestamp() - time.time()
        except ValueError:
            return None
    return max(seconds, 0.0) if math.isfinite(seconds) else None


class CallFailed(Exception):
    """A failure with its own code and message, raised by planbus's code for a tool, such as an MCP call."""

    def __init__(self, code: Code, message: str, took_effect: Literal["no", "yes", "maybe"]) -> None:
        super().__init__(message)
        self.code = code
        self.took_effect = took_effect


class Asking(BaseException):
    """Ends a call that has a question. Not an Exception, so that a tool does not catch it by accident."""

    def __init__(self, text: str, schema: Schema | None) -> None:
        super().__init__(text)
        self.text = text
        self.schema = schema


class OnceInterrupted(Exception):
    """An earlier attempt began a `once` and stored no value, so its effect may or may not exist."""


class CallBackend(Protocol):
    """What a context needs from the process that runs the call."""

    def once_begin(self, name: str) -> Future[list[Any]]:
        """`[value]` if one is stored, `[]` if the caller may run the function. May raise OnceInterrupted."""

    def once_end(self, name: str, stored: list[Any]) -> Future[None]:
        """Store `[value]`, or release the name with `[]`."""

    def progress(self, message: str, done: float | None, total: float | None) -> None: ...

    def stream(self, text: str) -> None: ...

    @property
    def author(self) -> Author:
        """The author of this call's writes to the world."""

    def world(self, method: str, args: list[Any]) -> Future[Any]:
        """Call a method of the fact store."""


@dataclass(slots=True)
class CallScope:
    """What one call is given, and what it reports besides its result."""

    backend: CallBackend
    idempotency_key: str
    principal: dict[str, Any] = field(default_factory=dict)
    deps: Any = None
    answers: list[Any] = field(default_factory=list)
    #: What the planner's checkpoint holds for this step.
    context: Any = None
    attempt: int = 1
    #: Attempts up to this one were declared to have had no effect.
    cleared: int = 0
    cancelled: bool = False
    asked: int = 0
    question: Asking | None = None
    usd: float = 0.0
    tokens: int = 0
    replan: str | None = None
    interrupted: OnceInterrupted | None = None
    # The names of each `once` that this call began and has not ended.
    unfinished: set[str] = field(default_factory=set)
    # One for each name of a `once`, so that a call's own threads or tasks wait for each other.
    locks: dict[str, Any] = field(default_factory=dict)
    # Kept here, since a thread that the tool starts has no context variables.
    work: LogContext | None = field(default_factory=LOG_CONTEXT.get)
    _cost_lock: threading.Lock = field(default_factory=threading.Lock)

    def spend(self, usd: float, tokens: int) -> None:
        with self._cost_lock:
            self.usd += usd
            self.tokens += tokens

    def progress(self, message: str, done: float | None, total: float | None) -> None:
        done, total = (None if n is None or not math.isfinite(n) else float(n) for n in (done, total))
        text = self.work.redact(str(message), 500) if self.work else str(message)
        self.backend.progress(clip(text, 500), done, total)

    def stream(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"ctx.stream takes text, not a {type(text).__name__}")
        self.backend.stream(sendable(text))

    def take_spent(self) -> tuple[float, int]:
        with self._cost_lock:
            spent, self.usd, self.tokens = (self.usd, self.tokens), 0.0, 0
        return spent


class _Done:
    """Already done, but may be awaited: a forgotten `await` must not lose a cost or a replan."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class _Unawaited(Coroutine[Any, Any, Any]):
    """A coroutine is truthy, so `if ctx.ask("Really?"):` with no `await` would go ahead without asking."""

    def __init__(self, inner: Coroutine[Any, Any, Any]) -> None:
        self._inner = inner

    def __bool__(self) -> bool:
        self._inner.close()
        raise TypeError("ctx.ask(...) has to be awaited in an async tool")

    def __await__(self) -> Generator[Any, None, Any]:
        return self._inner.__await__()

    def send(self, value: Any) -> Any:
        return self._inner.send(value)

    def throw(self, *error: Any) -> Any:
        return self._inner.throw(*error)

    def close(self) -> None:
        self._inner.close()


def _checked_cost(usd: float, tokens: int) -> tuple[float, int]:
    for name, value in ("usd", usd), ("tokens", tokens):
        if not math.isfinite(value) or value < 0:
            raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}")
    return float(usd), int(tokens)


class _BaseContext:
    def __init__(self, scope: CallScope) -> None:
        self._scope = scope

    @property
    def idempotency_key(self) -> str:
        """One per step or item, and the same on each attempt."""
        return self._scope.idempotency_key

    @property
    def principal(self) -> dict[str, Any]:
        """Whom the run is for, as given at submission."""
        return self._scope.principal

    @property
    def deps(self) -> Any:
        """The value of the app's lifespan."""
        if self._scope.deps is NO_DEPS:
            raise RuntimeError(
                "an isolated tool has no ctx.deps, because the lifespan is in the executor's process. "
                "Open what it needs inside the tool, or leave out isolated=True"
            )
        return self._scope.deps

    @property
    def cancelled(self) -> bool:
        """True once the call has timed out or is no longer wanted."""
        return self._scope.cancelled

    def _world(self, *, own: bool, blocking: bool) -> World:
        backend = self._scope.backend

        def ask(method: str, args: list[Any]) -> Future[Any]:
            # A thread that waits in a watch cannot check `cancelled`, and nothing else would end it.
            if blocking and method == "changes" and self._scope.cancelled:
                raise asyncio.CancelledError
            return backend.world(method, args)

        return World(relay(ask, blocking=blocking), backend.author, backend.author.run_id if own else None)

    @contextmanager
    def _once(self, name: str, fn: Callable[[], Any]) -> Iterator[None]:
        if not callable(fn):
            raise TypeError(f'ctx.once("{name}", fn) takes a function. Write `lambda: …` around the call')
        if name in _inside_once.get():
            raise RuntimeError(f'ctx.once("{name}") is inside itself. Give the inner one another name')
        token = _inside_once.set((*_inside_once.get(), name))
        try:
            yield
        except OnceInterrupted as error:
            self._scope.interrupted = error
            raise
        except BadResult as error:
            raise TypeError(f'the value of ctx.once("{name}") {error}') from None
        finally:
            _inside_once.reset(token)

    def _end_once(self, name: str, stored: list[Any]) -> Future[None]:
        self._scope.unfinished.discard(name)
        return self._scope.backend.once_end(name, stored)

    def _ask(self, text: str, schema: Schema | None) -> Any:
        scope = self._scope
        if _inside_once.get():
            raise RuntimeError("ctx.ask would end the call in the middle of a ctx.once. Ask before or after")
        if scope.asked < len(scope.answers):
            scope.asked += 1
            return scope.answers[scope.asked - 1]
        if schema is not None and (why := schema_error(schema)):
            raise ToolError(f"ctx.ask was given a schema that cannot be used: {why}")
        scope.question = scope.question or Asking(str(text), to_json(schema))
        raise scope.question


class Context(_BaseContext):
    """The context of an async tool."""

    @property
    def world(self) -> World:
        """The shared facts. Each write applies once, however often the step is tried."""
        return self._world(own=False, blocking=False)

    @property
    def run_world(self) -> World:
        """The facts of this run alone."""
        return self._world(own=True, blocking=False)

    def progress(
        self, message: str = "", *, done: float | None = None, total: float | None = None
    ) -> Awaitable[None]:
        """Report the call's progress to any subscribers. Nothing is stored."""
        self._scope.progress(message, done, total)
        return _Done()

    def stream(self, text: str) -> Awaitable[None]:
        """Add to the text that readers of `run.stream()` get. It never waits for them."""
        self._scope.stream(text)
        return _Done()

    def spend(self, *, usd: float = 0.0, tokens: int = 0) -> Awaitable[None]:
        """Count a cost against the run's budget."""
        self._scope.spend(*_checked_cost(usd, tokens))
        return _Done()

    def replan(self, reason: str) -> Awaitable[None]:
        """Keep the result, but consult the planner with `reason` before any dependent step starts."""
        self._scope.replan = str(reason)
        return _Done()

    def ask(self, text: str, schema: Schema | None = None) -> Coroutine[Any, Any, Any]:
        """End the call with a question. The tool then starts again, and gets its answers in order."""

        async def asking() -> Any:
            return self._ask(text, schema)

        return _Unawaited(asking())

    async def once(self, name: str, fn: Callable[[], Any]) -> Any:
        """Run `fn` once for this step, and give its stored JSON value on every later start."""
        with self._once(name, fn):
            async with self._scope.locks.setdefault(name, asyncio.Lock()):
                if stored := await asyncio.wrap_future(self._scope.backend.once_begin(name)):
                    return stored[0]
                self._scope.unfinished.add(name)
                try:
                    value = fn()
                    value = to_private_json(await value if inspect.isawaitable(value) else value)
                except (ToolError, Retry):
                    await asyncio.shield(asyncio.wrap_future(self._end_once(name, [])))
                    raise
                await asyncio.shield(asyncio.wrap_future(self._end_once(name, [value])))
                return value


class SyncContext(_BaseContext):
    """The context of a plain tool. See `Context` for what each method does."""

    @property
    def world(self) -> SyncWorld:
        return SyncWorld(self._world(own=False, blocking=True))

    @property
    def run_world(self) -> SyncWorld:
        return SyncWorld(self._world(own=True, blocking=True))

    def progress(self, message: str = "", *, done: float | None = None, total: float | None = None) -> None:
        self._scope.progress(message, done, total)

    def stream(self, text: str) -> None:
        self._scope.stream(text)

    def spend(self, *, usd: float = 0.0, tokens: int = 0) -> None:
        self._scope.spend(*_checked_cost(usd, tokens))

    def replan(self, reason: str) -> None:
        self._scope.replan = str(reason)

    def ask(self, text: str, schema: Schema | None = None) -> Any:
        return self._ask(text, schema)

    def once(self, name: str, fn: Callable[[], Any]) -> Any:
        with self._once(name, fn), self._scope.locks.setdefault(name, threading.Lock()):
            if stored := self._scope.backend.once_begin(name).result():
                return stored[0]
            self._scope.unfinished.add(name)
            try:
                value = to_private_json(fn())
            except (ToolError, Retry):
                self._end_once(name, []).result()
                raise
            self._end_once(name, [value]).result()
            return value
