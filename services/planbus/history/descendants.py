"""Builds the timelines of a run and its descendants, and keeps them up to date."""

from collections import deque

from planbus.history.reader import LogReader
from planbus.insight.critical_path import chain
from planbus.insight.timeline import Timeline
from planbus_bus.stores.runlog import RunLog
from planbus_schemas.events import Record

# The most child runs that are read with one run. The rest are drawn as single bars.
_MAX_CHILDREN = 200


class TimelineReader(LogReader):
    """Builds the run's timeline, and keeps its records."""

    def reset(self, run_id: str) -> None:
        self.timeline = Timeline(run_id)
        self.records: list[Record] = []

    def apply(self, seq: int, record: Record) -> None:
        self.timeline.add(record)
        self.records.append(record)


async def read_family(log: RunLog, root: Timeline, known: dict[str, TimelineReader]) -> dict[str, Timeline]:
    """`known` holds the descendants that an earlier call read, and gains the others."""
    family = {root.run.id: root}
    waiting = deque(_children(root))
    for _ in range(_MAX_CHILDREN):
        if not waiting:
            break
        parent, child_id = waiting.popleft()
        reader = known.setdefault(child_id, TimelineReader(log, child_id))
        await reader.catch_up()
        child = reader.timeline
        # A child that is deleted, or that no router has seen yet, names no parent.
        if (named := child.run.submission.parent) and named.run_id == parent and child_id not in family:
            family[child_id] = child
            # Depth first, so that a failure is followed to its root before any sibling is read.
            waiting.extendleft(reversed(_children(child)))
    for child_id in known.keys() - family.keys():
        del known[child_id]
    return family


def _children(timeline: Timeline) -> list[tuple[str, str]]:
    """Pairs of parent and child. Those that failed come first, and then those on the critical path."""
    critical = {span.id for span, _ in chain(timeline, 0)}
    spans = [span for span in timeline.spans.values() if span.child]
    spans.sort(key=lambda span: (not span.failed, span.id not in critical))
    return list(dict.fromkeys((timeline.run.id, span.child) for span in spans if span.child))
