"""`run.stream()`: a run's text as it is written, with its progress, questions and events."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack, aclosing
from typing import Literal

import msgspec
from msgspec.structs import replace

from planbus.client.run_client import RunClient
from planbus.client.subscriptions import Event, events_of
from planbus.history.reader import History
from planbus.history.secrets import SecretAwareLog
from planbus.plans.secrets import Mask
from planbus.runs.state import Run
from planbus.runs.streamed import StreamedText
from planbus_bus.transport.tasks import wait_for_event
from planbus_schemas.codes import Reason
from planbus_schemas.messages import Envelope, Progress, Streamed
from planbus_schemas.outcomes import Question

# Notifications can be lost, so the stores are also polled.
_POLL_SECONDS = 1.0
_MAX_PROGRESS = 10_000


class Chunk(msgspec.Struct, omit_defaults=True):
    """`text` adds to the reply, and `reset` takes back all of it so far. Secrets are masked in every kind."""

    kind: Literal["text", "reset", "progress", "question", "event"]
    #: More of the reply, a progress message, or a question's text.
    text: str = ""
    step: str | None = None
    done: float | None = None
    total: float | None = None
    question: Question | None = None
    event: Event | None = None


class RunStream:
    """Notifications only change the state that is kept here, so a slow reader gets fewer, larger chunks."""

    def __init__(self, run: RunClient) -> None:
        self._run, self._bus, self.mask = run, run.bus, Mask()
        self._history = History(SecretAwareLog(run.bus.log, run.bus.registry, self.mask), run.id)
        self._text, self._shown, self._stored = StreamedText(), "", 0
        self._interims = 0
        self._progress: dict[str, Progress] = {}
        self._asked: set[str] = set()
        self._woken, self._behind = asyncio.Event(), True

    @property
    def run(self) -> Run:
        return self._history.run

    @property
    def updated_at(self) -> float | None:
        return self._history.last.at if self._history.last else None

    async def updates(self) -> AsyncGenerator[list[Chunk], None]:
        """The new text and progress, each time `run` is up to date, and at least once a second."""
        batch: list[Chunk] = []
        async with aclosing(self._rounds()) as chunks:
            async for chunk in chunks:
                if chunk is None:
                    yield batch
                    batch = []
                elif chunk.kind not in ("event", "question"):
                    batch.append(chunk)

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        async with aclosing(self._rounds()) as chunks:
            async for chunk in chunks:
                if chunk is not None:
                    yield chunk

    async def _rounds(self) -> AsyncGenerator[Chunk | None, None]:
        """None ends a round."""
        await self._run.require()
        notifications, last = self._bus.notifications, list[Chunk]()
        async with AsyncExitStack() as stack:
            stack.push_async_callback((await notifications.on_progress(self._run.id, self._on_piece)).close)
            stack.push_async_callback((await notifications.on_record(self._run.id, self._on_record)).close)
            while True:
                self._woken.clear()
                behind, self._behind = self._behind, False
                with self._bus.ignoring_outages():
                    if behind:
                        async for event in self._events():
                            # The end comes after the last of the text.
                            if last or event.kind == "run_ended":
                                last.append(Chunk("event", event=event))
                            else:
                                yield Chunk("event", event=event)
                    if behind or self._text.has_gap(self._history.run):
                        async for position, piece in self._bus.texts.read(self._run.id, self._stored):
                            self._stored = position
                            self._text.add(piece)
                    for chunk in [*self._progress_chunks(), *self._text_chunks(), *self._questions(), *last]:
                        yield chunk
                    yield None
                    if last:
                        return
                if not await wait_for_event(self._woken, _POLL_SECONDS):
                    self._behind = True
                    if not self._history.last:
                        with self._bus.ignoring_outages():
                            await self._run.read()

    def _on_record(self) -> None:
        self._behind = True
        self._woken.set()

    def _on_piece(self, envelope: Envelope) -> None:
        if isinstance(payload := envelope.payload, Streamed):
            self._text.add(payload)
        elif isinstance(payload, Progress) and len(self._progress) < _MAX_PROGRESS:
            self._progress[payload.step] = payload
        self._woken.set()

    async def _events(self) -> AsyncGenerator[Event, None]:
        async for record in self._history.read_new():
            self._run.raise_if_deleted(self._history.run)
            self._text.add_record(record)
            for event in events_of(record):
                yield replace(event, data=self.mask.document(msgspec.to_builtins(event.data)))

    def _progress_chunks(self) -> Iterator[Chunk]:
        """A report that arrives before its call's record waits, as the call's secrets are not known yet."""
        tasks = self._history.run.tasks
        for step in [step for step in self._progress if step in tasks and tasks[step].last_call]:
            report = self._progress.pop(step)
            yield Chunk("progress", self.mask.text(report.message), step, report.done, report.total)

    def _text_chunks(self) -> Iterator[Chunk]:
        text, whole = self._text.text(self._history.run)
        text = self.mask.text(text) if whole else self.mask.settled(text)[0]
        is_new, self._interims = self._interims < self._text.interims, self._text.interims
        if self._shown and (is_new or not text.startswith(self._shown)):
            self._shown = ""
            yield Chunk("reset")
        if more := text[len(self._shown) :]:
            self._shown = text
            yield Chunk("text", more)

    def _questions(self) -> Iterator[Chunk]:
        """None while the planner considers a message, since it may be about to drop them."""
        mask, planning = self.mask, self._history.run.planning
        if (planning.consult or planning.proposal) and planning.has_trigger(Reason.MESSAGE):
            return
        for question in self._history.run.questions.values():
            if question.id not in self._asked:
                self._asked.add(question.id)
                calls = [replace(call, args=mask.value(call.args)) for call in question.calls]
                text, args = mask.text(question.text), mask.value(question.args)
                shown = replace(question, text=text, args=args, calls=calls)
                yield Chunk("question", shown.text, shown.step, question=shown)
