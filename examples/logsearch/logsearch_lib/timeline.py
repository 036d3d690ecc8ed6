"""Counts over time, in a bounded number of buckets."""

from collections import Counter
from collections.abc import Iterable

from typing_extensions import TypedDict

MAX_BUCKETS = 24
# Each width divides the next, so that timelines can be widened and merged exactly.
_WIDTHS = [1, 5, 15, 30, 60, 300, 900, 1800, 3600, 10_800, 21_600, 43_200, *(86_400 << n for n in range(20))]


class Timeline(TypedDict):
    """`counts[i]` is for the `width` seconds from `start + i * width`, in seconds since 1970."""

    start: int
    width: int
    counts: list[int]


def timeline_of(times: Iterable[float]) -> Timeline:
    return _bucket(Counter(int(time // 1) for time in times), 1)


def merge(timelines: Iterable[Timeline]) -> Timeline:
    counts: Counter[int] = Counter()
    width = 1
    for timeline in timelines:
        width = max(width, timeline["width"])
        for index, count in enumerate(timeline["counts"]):
            counts[timeline["start"] + index * timeline["width"]] += count
    return _bucket(counts, width)


def _bucket(counts: Counter[int], narrowest: int) -> Timeline:
    if not counts:
        return Timeline(start=0, width=1, counts=[])
    first, last = min(counts), max(counts)
    width = next(w for w in _WIDTHS if w >= narrowest and last // w - first // w < MAX_BUCKETS)
    buckets = [0] * (last // width - first // width + 1)
    for time, count in counts.items():
        buckets[time // width - first // width] += count
    return Timeline(start=first // width * width, width=width, counts=buckets)
