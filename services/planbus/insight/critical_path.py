"""The critical path: what the run was waiting for at each moment from its submission to its end."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from planbus.insight.spans import Kind, Party, Span
from planbus.insight.timeline import Timeline

#: A run's timeline and those of its descendants, by run id. A missing child is one opaque part.
Family = Mapping[str, Timeline]

# A router that is alive has acted on a timer well before this.
_OVERDUE_SECONDS = 5.0


class Part(Struct, kw_only=True):
    """`span` is the id of an activity of the run `run_id`, and `kind` is its own or that of its phase."""

    run_id: str
    span: str
    kind: Kind
    layer: Party
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


def horizon(timeline: Timeline, now: float) -> float:
    """When the run ended, or else now."""
    root = timeline.root
    return root.end if root and root.end is not None else max(now, timeline.last_record_at)


def unattended_since(timeline: Timeline, now: float) -> float | None:
    """When the run's timer became due, if no router has handled it since."""
    due = timeline.run.timer_at
    if timeline.run.end or due is None or now < max(due, timeline.last_record_at) + _OVERDUE_SECONDS:
        return None
    return max(due, timeline.last_record_at)


def chain(timeline: Timeline, now: float) -> list[tuple[Span, float]]:
    """The activities on the path, first to last, each with the time at which the path leaves it."""
    if (root := timeline.root) is None:
        return []
    span = timeline.spans.get(root.after or "") if timeline.run.end else _awaited(timeline)
    links, cursor = [], horizon(timeline, now)
    while span:
        links.append((span, cursor))
        cursor, span = span.start, timeline.spans.get(span.after or "")
    return links[::-1]


def _awaited(timeline: Timeline) -> Span | None:
    """A run that is reconsidering waits for its planner, however long a call has been under way."""
    under_way = timeline.under_way.values()
    planning = (span for span in under_way if span.kind in (Kind.CONSULT, Kind.CHECK))
    return next(planning, None) or next(iter(under_way), None)


def critical_path(family: Family, run_id: str, now: float) -> list[Part]:
    """Each part begins where the last one ended, so they add up to the run's duration."""
    timeline = family[run_id]
    links = chain(timeline, now)
    parts = [
        part
        for span, until in links
        for part in _clipped(_parts(family, run_id, span, until), span.start, until)
    ]
    if parts and (since := unattended_since(timeline, now)) is not None:
        stalled = Part(
            run_id=run_id, span=links[-1][0].id, kind=Kind.INBOX, layer=Party.ROUTER, start=since, end=now
        )
        return [*_clipped(parts, parts[0].start, since), stalled]
    return parts


def _parts(family: Family, run_id: str, span: Span, until: float) -> Iterator[Part]:
    def part(kind: Kind, layer: Party | None, start: float, end: float) -> Part:
        return Part(run_id=run_id, span=span.id, kind=kind, layer=layer or Party.ROUTER, start=start, end=end)

    if span.child and span.child in family and family[span.child].root:
        inner = list(_clipped(critical_path(family, span.child, until), span.start, until))
        # Before and after the child's own time, a message between the two runs waited for a router.
        rest = Kind.INBOX, Party.ROUTER
    else:
        phases = family[run_id].children.get(span.id, [])
        inner = [part(each.kind, each.layer, each.start, each.until(until)) for each in phases]
        rest = span.kind, span.layer or Party.ROUTER
    cursor = span.start
    for each in inner:
        yield part(*rest, cursor, each.start)
        yield each
        cursor = each.end
    yield part(*rest, cursor, until)


def _clipped(parts: Iterable[Part], start: float, end: float) -> Iterator[Part]:
    for part in parts:
        part.start, part.end = max(part.start, start), min(part.end, end)
        if part.end > part.start:
            yield part
