"""Progress on a terminal: the plan as a tree that redraws itself."""

import asyncio
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from planbus.cli.render.lines import Lines, progress_text
from planbus.cli.render.tree import Tree
from planbus.insight.narration import narrate
from planbus.runs.state import Run
from planbus_schemas import events as e
from planbus_schemas.messages import Progress

_FRAME_SECONDS = 0.1
_DECISIONS = (
    e.FillFailed,
    e.Retrying,
    e.FellBack,
    e.Reconsidering,
    e.PlanRejected,
    e.ConsultFailed,
    e.RunStopping,
)


class LiveTree(Lines):
    """Frames are built on the event loop that updates the run, so none shows a half-applied record."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._console = Console(file=sys.stderr, markup=False, emoji=False, highlight=False)
        self._tree = Tree()
        self._decisions: deque[str] = deque(maxlen=3)
        self._live: Live | None = None
        self._last_at = 0.0
        self._paused_before = False

    @contextmanager
    def showing(self) -> Iterator[None]:
        drawing = asyncio.create_task(self._draw())
        self.resume()
        try:
            yield
        finally:
            drawing.cancel()
            self.resume()
            self._stop(keep=True)

    def resume(self) -> None:
        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False, vertical_overflow="crop")
            self._live.start()

    def pause(self) -> None:
        """The tree stays above the first question only. Repeating it for later ones would be clutter."""
        self._stop(keep=not self._paused_before)
        self._paused_before = True

    def _stop(self, *, keep: bool) -> None:
        if live := self._live:
            self._live = None
            live.transient = not keep
            live.update(self._frame(moving=False))
            live.stop()

    def record(self, record: e.Record) -> None:
        self._last_at = record.at
        for event in record.events:
            if isinstance(event, e.Dispatched):
                self._tree.progress.pop(event.step, None)
            is_decision = isinstance(event, _DECISIONS) or (
                isinstance(event, e.PlanAccepted) and event.version > 1
            )
            if is_decision and (line := narrate(self.run, event, record.at)):
                self._decisions.append(line)

    def progress(self, progress: Progress) -> None:
        self._tree.progress[progress.step] = progress_text(progress)

    async def _draw(self) -> None:
        while True:
            began = time.monotonic()
            if self._live:
                self._live.update(self._frame(moving=True), refresh=True)
            # Async tools share this loop, so drawing a huge plan takes at most a tenth of it.
            await asyncio.sleep(max(_FRAME_SECONDS, 9 * (time.monotonic() - began)))

    def _frame(self, *, moving: bool) -> Group:
        width, height = self._console.size
        decisions = [Text(f"  {line}", "dim") for line in self._decisions if height > 12]
        now = self._last_at if self.run.end else time.time()
        rows = self._tree.render(self.run, now, max_rows=height - 2 - len(decisions), moving=moving)
        return Group(*(self._tree.fit(row, width) for row in rows + decisions))
