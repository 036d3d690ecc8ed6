"""Shows a run's progress, and prompts for its questions if there is a terminal."""

import asyncio
import os
from contextlib import AsyncExitStack, aclosing

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.render.lines import Lines
from planbus.cli.run.advice import advise
from planbus.cli.run.prompts import Prompt, discard_typing, is_interactive
from planbus.client.names import user_name
from planbus.client.run_client import RunClient
from planbus.runs.state import Run
from planbus_schemas.codes import QuestionKind, RunStatus
from planbus_schemas.events import Dispatched, QuestionClosed, Record
from planbus_schemas.messages import Envelope, Progress, Verdict

# A router acks a message just after it records it, so the inbox is briefly not empty.
_ACK_DELAYS = (0, 0.02, 0.05, 0.1)
# Reading the log after every record would compete with the run for the server and for this process.
_BATCH_SECONDS = 0.03


def _display(run: Run) -> Lines:
    if os.isatty(2) and os.environ.get("TERM") not in ("dumb", "unknown"):
        from planbus.cli.render.live import LiveTree

        return LiveTree(run)
    return Lines(run)


class RunWatcher:
    def __init__(self, client: RunClient, server: ConnectionOptions, *, yes: bool) -> None:
        self.client = client
        self.run = Run(client.id, client.trace_id or "")
        self._server = server
        self._yes = yes
        self._display = _display(self.run)
        self._prompt: Prompt | None = None
        self._input_ended = False
        # Questions that this command has responded to. A router may not have read the response yet.
        self._responded: set[str] = set()
        # Progress that arrived before its call's record. It is held back until the call's secrets are known.
        self._early: dict[str, Progress] = {}

    async def follow(self) -> Run:
        """Returns the run once it has ended, or once it needs an answer that cannot be asked for here."""
        bus = self.client.bus
        async with AsyncExitStack() as stack:
            stack.enter_context(self._display.showing())
            stack.callback(self._drop_prompt)
            stack.callback(
                asyncio.create_task(advise(bus, self._server, lambda: self.run, self._asking)).cancel
            )
            progress = await bus.notifications.on_progress(self.client.id, self._on_progress)
            stack.push_async_callback(progress.close)
            records = await stack.enter_async_context(aclosing(self.client.follow()))
            while True:
                run, record = await anext(records)
                self.run = self._display.run = run
                if record:
                    self._close_answered_prompt(record)
                    self._display.record(record)
                    self._show_early(record)
                elif run.end:
                    return run
                else:
                    with self.client.bus.ignoring_outages():
                        if parked := await self._handle_questions(run):
                            return parked
                    await asyncio.sleep(_BATCH_SECONDS)

    def _asking(self) -> bool:
        return self._prompt is not None and self._prompt.reading

    def _on_progress(self, envelope: Envelope) -> None:
        if isinstance(progress := envelope.payload, Progress):
            if (task := self.run.tasks.get(progress.step)) and task.last_call:
                self._display.progress(progress)
            else:
                self._early[progress.step] = progress

    def _show_early(self, record: Record) -> None:
        for event in record.events:
            if isinstance(event, Dispatched) and (progress := self._early.pop(event.step, None)):
                self._display.progress(progress)

    def _close_answered_prompt(self, record: Record) -> None:
        for event in record.events:
            if (
                isinstance(event, QuestionClosed)
                and self._prompt
                and self._prompt.question.id == event.question
            ):
                elsewhere = self._prompt.reading
                self._drop_prompt()
                if elsewhere or event.by != user_name(None):
                    discard_typing()
                    how = "is no longer asked" if event.how == "void" else event.how
                    output.note(f"Question {event.question} {how}{f' by {event.by}' if event.by else ''}.")

    def _drop_prompt(self) -> None:
        if prompt := self._prompt:
            self._prompt = None
            if prompt.reading:
                output.note("")
            if prompt.task.done():
                self._input_ended = isinstance(error := prompt.task.exception(), EOFError)
                if error and not self._input_ended:
                    raise error
                if not error:
                    self._responded.add(prompt.question.id)
            prompt.task.cancel()

    async def _handle_questions(self, run: Run) -> Run | None:
        if self._prompt and self._prompt.task.done():
            self._drop_prompt()
        if self._yes:
            await self._approve_all(run)
        pending = next((q for q in run.questions.values() if q.id not in self._responded), None)
        if pending and not self._prompt and not self._input_ended and is_interactive():
            self._display.pause()
            self._prompt = Prompt(self.client, pending)
        if self._prompt:
            return None
        if pending and run.status is RunStatus.WAITING and (parked := await self._parked_run()):
            return parked
        self._display.resume()
        return None

    async def _approve_all(self, run: Run) -> None:
        for question in list(run.questions.values()):
            if question.kind is QuestionKind.APPROVAL and question.id not in self._responded:
                # Not `approve`, which reads the log back for each: a fan-out may ask thousands of times.
                verdict = Verdict(question=question.id, approved=True, by=user_name(None), reason="--yes")
                await self.client.send(verdict)
                self._responded.add(question.id)

    async def _parked_run(self) -> Run | None:
        for delay in _ACK_DELAYS:
            await asyncio.sleep(delay)
            if await self.client.waits_for_person():
                run = self.client.last_read
                # A question that `_handle_questions` has not seen may still be answered here.
                return run if run.questions.keys() == self.run.questions.keys() else None
        return None
