"""A run as rows of styled text: a heading, and a row for each step that fits."""

from collections import Counter
from collections.abc import Iterable, Iterator
from heapq import nsmallest
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from planbus.cli.output import unicode_terminal
from planbus.cli.render.pages import RUN_STYLES
from planbus.common.cost import cost_parts
from planbus.insight.display import counted, one_line
from planbus.insight.formatting import format_duration
from planbus.insight.narration import failure_text, wait_text
from planbus.runs.fact_waits import FactWait
from planbus.runs.fills import Fill
from planbus.runs.state import Run
from planbus.runs.tasks import Task
from planbus.runs.world_keys import may_use
from planbus_schemas.codes import StepStatus as S

# Glyph, ASCII substitute and colour. On a short screen, earlier statuses take priority.
_STATUS_STYLES = {
    S.UNKNOWN: ("!", "!", "bold magenta"),
    S.WAITING: ("?", "?", "bold yellow"),
    S.FAILED: ("✗", "x", "red"),
    S.RUNNING: ("●", ">", "cyan"),
    S.DELAYED: ("◷", "~", "yellow"),
    S.SUCCEEDED: ("✓", "+", "green"),
    S.PENDING: ("○", "o", "dim"),
    S.UNDONE: ("↩", "<", "blue"),
    S.CANCELLED: ("⊘", "-", "dim"),
    S.SKIPPED: ("»", "/", "dim"),
}
_URGENCY = {status: min(rank, 5) for rank, status in enumerate(_STATUS_STYLES)}
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_ASCII = str.maketrans({"│": "|", "├": "|", "└": "`", "─": "-", "·": "-", "…": "~"})
_ITEMS_SHOWN = 3
# A chain of thousands of steps must not walk off the screen.
_MAX_DEPTH = 6


class Node(NamedTuple):
    task: Task
    #: For each level from the first below the top: whether a sibling is still to come.
    rails: tuple[bool, ...]
    #: Whether other steps are drawn one level below it.
    branches: bool = False


def _lay_out(run: Run) -> list[Node]:
    """Places each step under the last of the steps that it waits for."""
    steps = [task for task in run.tasks.values() if task.parent is None]
    depths = _depths(steps)
    children: dict[Task | None, list[Task]] = {}
    for task in steps:
        sources = [] if task.undoes else [source for source in task.inputs.values() if source in depths]
        children.setdefault(max(reversed(sources), key=depths.__getitem__, default=None), []).append(task)
    nodes = []
    stack = [Node(task, ()) for task in reversed(children.get(None, []))]
    while stack:
        task, rails, _ = stack.pop()
        below = children.get(task, [])
        flat = len(rails) == _MAX_DEPTH
        nodes.append(Node(task, (*rails[:-1], True) if flat and below else rails, bool(below) and not flat))
        for index, child in enumerate(reversed(below)):
            stack.append(Node(child, (*rails[:-1], rails[-1] or index > 0) if flat else (*rails, index > 0)))
    return nodes


def _depths(steps: list[Task]) -> dict[Task, int]:
    """The length of the longest chain that leads to each step, found without recursion."""
    known = set(steps)
    depths: dict[Task, int] = {}
    entered: set[Task] = set()
    stack = list(steps)
    while stack:
        task = stack[-1]
        sources = [source for source in task.inputs.values() if source in known]
        if task not in entered:
            entered.add(task)
            stack += [source for source in sources if source not in entered]
        elif stack.pop() not in depths:
            depths[task] = 1 + max((depths.get(source, 0) for source in sources), default=0)
    return depths


def status_counts(tasks: Iterable[Task]) -> str:
    counts = Counter(task.status for task in tasks)
    return ", ".join(f"{counts[status]:,} {status}" for status in _STATUS_STYLES if counts[status])


class Tree:
    def __init__(self) -> None:
        #: The latest progress text of each running call, by step or item.
        self.progress: dict[str, str] = {}
        self._unicode = unicode_terminal()
        self._nodes: list[Node] = []
        self._laid_out: tuple[int, int] | None = None

    def render(self, run: Run, now: float, *, max_rows: int | None, moving: bool = False) -> list[Text]:
        """At most `max_rows` rows, if that is given."""
        if self._laid_out != (shape := (run.version, len(run.effects.undos))):
            self._nodes, self._laid_out = _lay_out(run), shape
        spinner = _SPINNER[int(now * 10) % len(_SPINNER)] if moving else None
        rows = [self._heading(run, now)]
        if goal := run.goal:
            rows.append(Text(one_line(goal), "italic"))
        space = None if max_rows is None else max(max_rows - len(rows), 2)
        shown, hidden = self._choose(space)
        # Items get the rows that steps leave over.
        spare = None if space is None else max(space - len(shown) - bool(hidden), 0)
        labels: list[tuple[Text, Task]] = []
        for node in shown:
            rails = self._rails(node.rails)
            labels.append((self._label(rails, node.task, spinner), node.task))
            items = self._notable(node.task, every=spare is None)[:spare]
            spare = None if spare is None else spare - len(items)
            indent = rails.replace("├─", "│ ").replace("└─", "  ") + ("│ " if node.branches else "  ")
            labels += [(self._label(indent, item, spinner), item) for item in items]
        left = min(max((label.cell_len for label, _ in labels), default=0), 44)
        middle = min(max((cell_len(task.tool) for _, task in labels), default=0), 28)
        for row, task in labels:
            row.pad_right(max(left - row.cell_len, 0))
            tool = "" if task.parent and not task.fallback_index else one_line(task.tool)
            row.append(f"  {tool:<{middle}}  ", "blue")
            rows.append(row + self._detail(run, task, now))
        if hidden:
            rows.append(Text(f"… {counted(len(hidden), 'more step')}: {status_counts(hidden)}", "dim"))
        return rows

    def fit(self, row: Text, width: int | None) -> Text:
        if width:
            row.truncate(width - 1, overflow="ellipsis")
        if not self._unicode:
            # Each replacement is one cell wide, or the rows would wrap.
            row.plain = row.plain.translate(_ASCII).encode("ascii", "replace").decode()
        row.rstrip()
        return row

    def _choose(self, space: int | None) -> tuple[list[Node], list[Task]]:
        """The steps to show and to hide. Shown are those that need attention, and then their neighbours."""
        nodes = self._nodes
        if space is None or len(nodes) <= space:
            return nodes, []
        ranks = [_URGENCY[node.task.status] for node in nodes]
        busy = (i for i, node in enumerate(nodes) if ranks[i] < 5 and not node.task.tolerated)
        focus = next(busy, len(nodes) if nodes[0].task.status is not S.PENDING else 0)
        failed = [i for i, rank in enumerate(ranks) if rank == _URGENCY[S.FAILED]]
        # Old failures must not crowd out the steps that are running.
        for i in sorted(failed, key=lambda i: abs(i - focus))[space // 3 :]:
            ranks[i] = 5
        count = space - 1 - (_ITEMS_SHOWN if space > 10 and any(n.task.fan_out for n in nodes) else 0)
        kept = set(nsmallest(count, range(len(nodes)), key=lambda i: (ranks[i], abs(i - focus))))
        return [nodes[i] for i in sorted(kept)], [n.task for i, n in enumerate(nodes) if i not in kept]

    def _heading(self, run: Run, now: float) -> Text:
        status = "stopping" if run.stop and not run.end else run.status
        details = [f"plan v{run.version}"] if run.version else []
        details += [f"fork of {one_line(fork.run_id)}"] if (fork := run.submission.fork) else []
        details += [f"in thread {one_line(thread.id)}"] if (thread := run.submission.thread) else []
        details += [f"child of {one_line(parent.run_id)}"] if (parent := run.submission.parent) else []
        if run.planning.rejections and not run.stop:
            details.append(counted(run.planning.rejections, "repair"))
        details += [format_duration(max(now - run.started_at, 0))] if run.started_at else []
        details += cost_parts(run.usage.spent)
        style = f"bold {RUN_STYLES.get(run.status, 'cyan')}"
        trail = "".join(f" · {detail}" for detail in details)
        return Text.assemble((f"run {one_line(run.id)} ", "bold"), (status, style), (trail, "dim"))

    @staticmethod
    def _rails(rails: tuple[bool, ...]) -> str:
        above = "".join("│  " if more else "   " for more in rails[:-1])
        return above + ("├─ " if rails[-1] else "└─ ") if rails else ""

    def _label(self, rails: str, task: Task, spinner: str | None) -> Text:
        glyph, plain, style = _STATUS_STYLES[task.status]
        if spinner and task.status is S.RUNNING:
            glyph = spinner
        name_style = "dim" if task.status in (S.PENDING, S.CANCELLED, S.SKIPPED) else ""
        mark = (glyph if self._unicode else plain, "yellow" if task.tolerated else style)
        return Text.assemble((rails, "dim"), mark, " ", (one_line(task.key), name_style))

    def _notable(self, task: Task, *, every: bool) -> list[Task]:
        items = [
            item
            for item in (task.fan_out.items if task.fan_out else ())
            if item.failure
            or item.status is S.WAITING
            or item.question
            or (item.status is S.RUNNING and item.key in self.progress)
        ]
        return items if every else nsmallest(_ITEMS_SHOWN, items, key=lambda item: _URGENCY[item.status])

    def _detail(self, run: Run, task: Task, now: float) -> Text:
        parts = [part for detail in self._details(run, task, now) for part in ((" · ", "dim"), detail)]
        return Text.assemble(*parts[1:])

    def _details(self, run: Run, task: Task, now: float) -> Iterator[tuple[str, str]]:
        if task.fan_out:
            rest = [item for item in task.fan_out.items if item.status is not S.SUCCEEDED]
            total = len(task.fan_out.items)
            yield f"{total - len(rest):,}/{total:,} items" + (f", {status_counts(rest)}" if rest else ""), ""
        elif task.status is S.DELAYED and task.wake_at:
            remaining = format_duration(max(task.wake_at - now, 0))
            yield f"{'retry' if task.retries else 'starts'} in {remaining}", "yellow"
        elif task.question:
            yield f"{task.question.kind.replace('_', ' ')} {task.question.id}", "yellow"
        elif isinstance(task.wait, FactWait):
            yield one_line(wait_text(task.wait.report(), now)), "yellow"
            if not may_use(run.submission.world, task.wait.event.key):
                yield "only its own key counts: the run's `world` leaves out the shared one", "red"
        elif task.skipped:
            yield f"skipped, as {one_line(task.skipped)}", "dim"
        elif task.status in (S.UNKNOWN, S.CANCELLED, S.UNDONE):
            yield task.status, ""
        elif task.status is S.RUNNING and task.key in self.progress:
            yield self.progress[task.key], "cyan"
        elif isinstance(task.wait, Fill) and task.step.fill:
            yield f"a model fills {one_line(', '.join(task.step.fill))}", "cyan"
        if task.reused:
            yield "reused", "blue"
        if task.last_call and task.last_call.child:
            yield f"child run {one_line(task.last_call.child)}", "dim"
        if task.attempts > 1:
            yield f"{task.attempts} attempts", "yellow"
        if task.fallback_index:
            yield "fallback", "yellow"
        if task.failure and not task.fan_out:
            yield failure_text(task.failure), "red" if task.status is S.FAILED else "yellow"
        if task.step.why and not task.parent:
            yield one_line(task.step.why), "dim"
