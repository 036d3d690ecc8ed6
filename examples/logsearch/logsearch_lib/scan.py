"""Search one file. Memory and the result's size depend on neither its length nor its matches."""

from collections.abc import Callable, Iterator
from contextlib import closing

from typing_extensions import TypedDict

from .matching import Matcher
from .names import unescape, why
from .queries import Query
from .reading import BLOCK, SALVAGE_BLOCK, read_blocks
from .stamps import Clock, Stamps
from .timeline import Timeline, merge, timeline_of

# A line with no timestamp takes that of the nearest line above it, up to this many lines away.
REACH = 1000


class Citation(TypedDict):
    line: int
    time: float | None
    text: str


class Hits(TypedDict):
    count: int
    lines: int
    first: Citation | None
    last: Citation | None
    timeline: Timeline
    assumed: list[str]
    """What the file's timestamps leave out: "zone", "year"."""
    unread: str | None
    """Why reading stopped after `lines` lines, if that was not the end."""


def scan(
    path: str,
    query: Query,
    clock: Clock,
    salvage: bool = False,
    cancelled: Callable[[], bool] = lambda: False,
) -> Hits:
    """Raises OSError if the file cannot be read to its end, unless told to salvage what it can."""
    matcher = Matcher(query)
    tally = _Tally(matcher, Stamps(clock))
    try:
        for chunk in _chunks(unescape(path), SALVAGE_BLOCK if salvage else BLOCK, matcher, cancelled):
            tally.add(chunk)
    except OSError as error:
        if not salvage or cancelled():
            raise
        tally.hits["unread"] = why(error)
    return tally.hits


def _chunks(path: str, size: int, matcher: Matcher, cancelled: Callable[[], bool]) -> Iterator[bytes]:
    """Yield runs of whole lines, each without its last newline. All that precedes a fault is yielded."""
    pending = bytearray()
    fault = None
    try:
        with closing(read_blocks(path, size)) as blocks:
            for block in blocks:
                if cancelled():
                    raise OSError("cancelled")
                pending += block
                if len(pending) >= BLOCK:
                    chunk, newline, rest = bytes(pending).rpartition(b"\n")
                    pending[:] = rest if newline else matcher.shorten(rest)
                    if newline:
                        yield chunk
    except OSError as error:
        fault = error
    if pending:
        yield bytes(pending).removesuffix(b"\n")
    if fault:
        raise fault


class _Tally:
    def __init__(self, matcher: Matcher, stamps: Stamps) -> None:
        self.hits = Hits(
            count=0, lines=0, first=None, last=None, timeline=timeline_of([]), assumed=[], unread=None
        )
        self._matcher = matcher
        self._stamps = stamps
        # The last timestamp seen, and its line's index from the start of the current chunk.
        self._time: float | None = None
        self._time_at = 0

    def add(self, chunk: bytes) -> None:
        length = chunk.count(b"\n") + 1
        if indexes := self._matcher.matching(chunk):
            lines = chunk.split(b"\n")
            self._record(lines, indexes, self._times(lines, indexes, 0))
        # The next chunk may open in the middle of a stack trace.
        tail = chunk.rsplit(b"\n", REACH)[-REACH:]
        self._times(tail, [len(tail) - 1], length - len(tail))
        self._time_at -= length
        self.hits["lines"] += length

    def _times(self, lines: list[bytes], indexes: list[int], offset: int) -> list[float | None]:
        """The time of each of those lines. Only they, and what they inherit from, are parsed."""
        time_of = self._stamps.time_of
        times = []
        parsed = -1
        for index in indexes:
            at = index
            while (time := time_of(lines[at])) is None and at - 1 > parsed and index - at < REACH:
                at -= 1
            if time is not None:
                self._time, self._time_at = time, at + offset
            elif index + offset - self._time_at <= REACH:
                time = self._time
            times.append(time)
            parsed = index
        return times

    def _record(self, lines: list[bytes], indexes: list[int], times: list[float | None]) -> None:
        hits = self.hits
        hits["count"] += len(indexes)
        hits["assumed"] = sorted(self._stamps.assumed)
        dated = [pair for pair in zip(times, indexes, strict=True) if pair[0] is not None]
        hits["timeline"] = merge([hits["timeline"], timeline_of(t for t in times if t is not None)])
        ends = [min(dated), max(dated)] if dated else [(None, indexes[0]), (None, indexes[-1])]
        cited = [citation for citation in (hits["first"], hits["last"]) if citation] + [
            Citation(line=hits["lines"] + index + 1, time=time, text=self._matcher.excerpt(lines[index]))
            for time, index in ends
        ]
        # Logs are not always in order, so first and last go by time wherever a match has one.
        cited = [citation for citation in cited if citation["time"] is not None] or cited
        cited.sort(key=lambda citation: (citation["time"] or 0, citation["line"]))
        hits["first"], hits["last"] = cited[0], cited[-1]
