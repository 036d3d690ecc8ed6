"""Reads the log of a run and those of its descendants, and keeps up with them."""

from collections import deque

from planbus.history.reader import begins_run
from planbus.insight.critical_path import chain
from planbus.insight.timeline import Timeline
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.stores.runlog import RunLog
from planbus_schemas.events import Record

#: The most child runs that are read with one run. The rest are drawn as single bars.
MOST_CHILDREN = 200


class TimelineReader:
    """One run's log, as far as it has been read."""

    def __init__(self, log: RunLog, run_id: str) -> None:
        self._log = log
        self.timeline = Timeline(run_id)
        self.records: list[Record] = []
        self.shared = SharedValues()
        self._seq = 0

    async def catch_up(self) -> None:
        run_id = self.timeline.run.id
        async for seq, record in self._log.read(run_id, self._seq, self.shared):
            if record:
                if self.records and begins_run(record):
                    self.timeline, self.records = Timeline(run_id), []
                self.timeline.add(record)
                self.records.append(record)
            self._seq = seq


async def read_family(log: RunLog, root: Timeline, known: dict[str, TimelineReader]) -> dict[str, Timeline]:
    """`known` holds the descendants that an earlier call read, and gains the others."""
    family = {root.run.id: root}
    waiting = deque(_children(root))
    for _ in range(MOST_CHILDREN):
        if not waiting:
            break
        parent, child_id = waiting.popleft()
        folded = known.setdefault(child_id, TimelineReader(log, child_id))
        await folded.catch_up()
        child = folded.timeline
        # One that is deleted, or that no router has seen yet, has no parent to name.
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
