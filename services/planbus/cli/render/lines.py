"""Progress when stderr is not a terminal: one line per event, and only counts for a large fan-out."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from planbus.cli import output
from planbus.common.cost import cost_parts
from planbus.insight import display
from planbus.insight.narration import narrate
from planbus.runs.state import Run
from planbus.runs.tasks import step_id_of
from planbus_schemas import events as e
from planbus_schemas.codes import Reason
from planbus_schemas.messages import Progress

_FEW = 10
_PROGRESS_SECONDS = 2.0


def progress_text(progress: Progress) -> str:
    numbers = [f"{number:,.10g}" for number in (progress.done, progress.total) if number is not None]
    amount = "/".join(numbers) if progress.done is not None else ""
    return display.one_line(f"{amount} {progress.message}".strip())


class Lines:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._items: dict[str, int] = {}
        self._succeeded: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()
        self._shown: Counter[tuple[str, type]] = Counter()
        self._asked_in: dict[str, str] = {}
        self._progress_at: dict[str, float] = {}
        self._buffer: list[str] | None = None

    @contextmanager
    def showing(self) -> Iterator[None]:
        output.note(f"run {self.run.id}")
        try:
            yield
        finally:
            self.resume()
            if spent := cost_parts(self.run.usage.spent):
                output.note(f"cost: {', '.join(spent)}")

    def pause(self) -> None:
        """Hold back output while a prompt is on the screen."""
        self._buffer = self._buffer or []

    def resume(self) -> None:
        buffered, self._buffer = self._buffer, None
        self._print(buffered or [])

    def record(self, record: e.Record) -> None:
        self._print([line for event in record.events if (line := self._line(event, record.at))])

    def progress(self, progress: Progress) -> None:
        step, now = step_id_of(progress.step), time.monotonic()
        if self._buffer is None and now >= self._progress_at.get(step, 0.0):
            self._progress_at[step] = now + _PROGRESS_SECONDS
            self._print([f"{display.one_line(progress.step)}: {progress_text(progress)}"])

    def _print(self, lines: list[str]) -> None:
        if self._buffer is not None:
            self._buffer += lines
        elif lines:
            output.note("\n".join(lines))

    def _line(self, event: e.Event, at: float) -> str | None:
        if isinstance(event, e.Reconsidering) and event.trigger.reason is Reason.START:
            # A model may take a minute over its first plan.
            return "planning"
        if isinstance(event, e.StepReused):
            self._shown["", e.StepReused] = count = self._shown["", e.StepReused] + 1
            return narrate(self.run, event, at) if count <= _FEW else None
        if isinstance(event, e.StepExpanded):
            self._items[event.step], self._succeeded[event.step] = event.items, len(event.reused)
            self._skipped[event.step] = 0
        step, is_item, _ = self._step_of(event).partition("[")
        items = self._items.get(step.removeprefix("undo:"), 0)
        if not is_item or items <= _FEW:
            return narrate(self.run, event, at)
        if isinstance(event, e.Dispatched | e.Filling):
            return None
        if isinstance(event, e.StepSucceeded | e.StepSkipped):
            (self._skipped if isinstance(event, e.StepSkipped) else self._succeeded)[step] += 1
            succeeded, skipped = self._succeeded[step], self._skipped[step]
            new_tenth = (succeeded + skipped) * 10 // items > (succeeded + skipped - 1) * 10 // items
            line = f"{step}: {succeeded:,} of {items:,} items succeeded" + f", {skipped:,} skipped" * bool(
                skipped
            )
            return line if new_tenth else None
        self._shown[step, type(event)] = count = self._shown[step, type(event)] + 1
        shown = narrate(self.run, event, at) if count <= _FEW else None
        return f"{shown} (no more like this are shown)" if shown and count == _FEW else shown

    def _step_of(self, event: e.Event) -> str:
        if isinstance(event, e.QuestionAsked):
            self._asked_in[event.question.id] = step = event.question.step or ""
            return step
        if isinstance(event, e.QuestionClosed):
            return self._asked_in.pop(event.question, "")
        return getattr(event.trigger if isinstance(event, e.Reconsidering) else event, "step", None) or ""
