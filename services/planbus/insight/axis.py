"""Maps times to columns. A long stretch in which nothing begins or ends is compressed."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise

# A stretch is cut if it lasts this long, and this many times as long as all that is not cut.
_LONG_SECONDS = 5.0
_LONG_RATIO = 4
_CUT_COLUMNS = 6


class Axis:
    def __init__(self, times: Iterable[float], columns: int) -> None:
        self.columns = columns
        marks = sorted(set(times))
        self.start, self.end = marks[0], marks[-1]
        #: In order of time.
        self.cuts = _cuts(marks, columns // 2)
        each = max(1, min(_CUT_COLUMNS, columns // 3 // max(len(self.cuts), 1)))
        kept = self.end - self.start - sum(end - start for start, end in self.cuts)
        scale = (columns - each * len(self.cuts)) / kept if kept > 0 else 0.0
        self._times, self._places = [self.start], [0.0]
        self.cut_columns: set[int] = set()
        for start, end in self.cuts:
            place = round(self._places[-1] + (start - self._times[-1]) * scale)
            place = min(place, columns - each)
            self._times += [start, end]
            self._places += [place, place + each]
            self.cut_columns.update(range(place, place + each))
        self._times.append(self.end)
        self._places.append(columns)

    def place(self, time: float) -> float:
        index = min(max(bisect_right(self._times, time), 1), len(self._times) - 1)
        (t0, t1), (p0, p1) = self._times[index - 1 : index + 1], self._places[index - 1 : index + 1]
        return p0 + (p1 - p0) * min(max((time - t0) / (t1 - t0), 0.0), 1.0) if t1 > t0 else p0


def _cuts(marks: list[float], max_cuts: int) -> list[tuple[float, float]]:
    gaps = sorted(pairwise(marks), key=lambda gap: gap[0] - gap[1])[:max_cuts]
    rest, count = marks[-1] - marks[0], 0
    for index, (start, end) in enumerate(gaps, 1):
        rest -= end - start
        if rest > 1e-6 and end - start >= max(_LONG_SECONDS, _LONG_RATIO * rest):
            count = index
    return sorted(gaps[:count])
