"""Contexts for calling a tool by itself. They are the real classes, backed by memory in place of the bus."""

import copy
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from planbus.app.context import Asking, CallScope, Context, OnceInterrupted, SyncContext
from planbus.client.submission import json_value
from planbus.common.jsonschema.validate import violations
from planbus.policy.key_acl import KeyAcl, KeyPatterns, call_fact_store, checked_world
from planbus.testing.fact_store import MemoryFactStore, seeded_world
from planbus.world.relay import run_blocking
from planbus.world.writer import Author
from planbus_schemas.errors import BadInput, PlanbusError
from planbus_schemas.messages import WorldKeys
from planbus_schemas.outcomes import Cost


class ProgressReport(NamedTuple):
    message: str
    done: float | None
    total: float | None


class MemoryBackend:
    """In-memory services for one step: its `once` values, which outlast attempts, the world and progress."""

    def __init__(
        self, fact_store: MemoryFactStore, keys: KeyAcl, author: Author, world: WorldKeys | None = None
    ) -> None:
        self._fact_store, self._keys, self._world, self.author = fact_store, keys, world, author
        self.attempt = 1
        # Attempts up to this one were declared to have had no effect.
        self.cleared = 0
        self.reports: list[ProgressReport] = []
        self.streamed = ""
        self._values: dict[str, list[Any]] = {}
        self._begun: dict[str, int] = {}

    def once_begin(self, name: str) -> Future[list[Any]]:
        future: Future[list[Any]] = Future()
        if stored := self._values.get(name):
            future.set_result(copy.deepcopy(stored))
        elif (begun := self._begun.get(name, 0)) > self.cleared:
            message = f'attempt {begun} began once("{name}") and did not finish it'
            future.set_exception(OnceInterrupted(message))
        else:
            self._begun[name] = self.attempt
            future.set_result([])
        return future

    def once_end(self, name: str, stored: list[Any]) -> Future[None]:
        self._begun.pop(name, None)
        self._values[name] = copy.deepcopy(stored)
        future: Future[None] = Future()
        future.set_result(None)
        return future

    def world(self, method: str, args: list[Any]) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            run_id = self.author.run_id or ""
            work = call_fact_store(self._fact_store, self._keys, self._world, run_id, method, args)
            future.set_result(run_blocking(work))
        except PlanbusError as error:
            future.set_exception(error)
        return future

    def progress(self, message: str, done: float | None, total: float | None) -> None:
        self.reports.append(ProgressReport(message, done, total))

    def stream(self, text: str) -> None:
        self.streamed += text


class _Recording:
    _scope: CallScope

    @property
    def question(self) -> Asking | None:
        """The tool's unanswered question, with `.text` and `.schema`."""
        return self._scope.question

    @property
    def cost(self) -> Cost:
        return Cost(round(self._scope.usd, 9), self._scope.tokens)

    @property
    def progress_reports(self) -> list[ProgressReport]:
        assert isinstance(self._scope.backend, MemoryBackend)
        return list(self._scope.backend.reports)

    @property
    def streamed(self) -> str:
        assert isinstance(self._scope.backend, MemoryBackend)
        return self._scope.backend.streamed

    @property
    def replan_reason(self) -> str | None:
        return self._scope.replan

    def answer(self, value: Any) -> None:
        """Answer the question. Then call the tool again with this context, as an executor would."""
        scope, value = self._scope, json_value("answer", value)
        if scope.question is None:
            raise BadInput("The tool has no open question. Call it first, or pass answers=[...].")
        if scope.question.schema is not None and (problems := violations(scope.question.schema, value)):
            raise BadInput(f"That answer does not fit the tool's question: {'; '.join(problems)}.")
        scope.answers.append(value)
        scope.question, scope.asked, scope.replan = None, 0, None

    def cancel(self) -> None:
        """Make `cancelled` true."""
        self._scope.cancelled = True


class RecordingContext(Context, _Recording):
    pass


class RecordingSyncContext(SyncContext, _Recording):
    pass


def _scope(
    principal: Mapping[str, Any] | None,
    deps: Any,
    answers: Sequence[Any],
    key: str,
    facts: Mapping[str, Any] | None,
    world: KeyPatterns | None,
) -> CallScope:
    if not isinstance(answers, list | tuple):
        raise BadInput(f"`answers` is a list, with one for each question: write answers=[{answers!r}].")
    checked_principal = json_value("principal", dict(principal or {}))
    fact_store = MemoryFactStore(time.time)
    seeded_world(fact_store, facts)
    author = Author("tool", lambda: "0" * 32, "test", "test")
    backend = MemoryBackend(fact_store, KeyAcl(), author, checked_world(world))
    return CallScope(backend, key, checked_principal, deps, list(json_value("answers", list(answers))))


def context(
    *,
    principal: Mapping[str, Any] | None = None,
    deps: Any = None,
    answers: Sequence[Any] = (),
    idempotency_key: str = "test",
    facts: Mapping[str, Any] | None = None,
    world: KeyPatterns | None = None,
) -> RecordingContext:
    """A context for an async tool. A question beyond `answers` raises `Asking`."""
    return RecordingContext(_scope(principal, deps, answers, idempotency_key, facts, world))


def sync_context(
    *,
    principal: Mapping[str, Any] | None = None,
    deps: Any = None,
    answers: Sequence[Any] = (),
    idempotency_key: str = "test",
    facts: Mapping[str, Any] | None = None,
    world: KeyPatterns | None = None,
) -> RecordingSyncContext:
    """A context for a plain tool. A question beyond `answers` raises `Asking`."""
    return RecordingSyncContext(_scope(principal, deps, answers, idempotency_key, facts, world))
