"""The targets, and whether a set of results meets them."""

from dataclasses import dataclass

from results import Results
from rows import ROWS, Row

from common import Result

MAX_GROWTH = 1.5
# A smaller rise in a process's memory is the allocator's noise, and no base for a ratio.
MEMORY_FLOOR_MB = 1.0
IDLE_CPU_PERCENT, IDLE_MB, HELP_S, COLD_RUN_S = 1.0, 100.0, 0.3, 1.5


@dataclass(frozen=True)
class Target:
    """`must` and `aim` are the least lead over the best durable peer, or if `absolute` the highest figure."""

    title: str
    unit: str
    workload: str
    fsync: bool
    must: float | None = None
    aim: float | None = None
    absolute: bool = False


TARGETS = [
    Target("200 runs of 10 steps, 64 at once", "steps/s", "throughput", False, 5, 10),
    Target("the same, with fsync", "steps/s", "throughput", True, 1.2, 3),
    Target("chain of 100", "ms/step", "chain", False, 1, 2),
    Target("the same, with fsync", "ms/step", "chain", True),
    Target("1,000 steps in parallel", "s", "fanout", False, 3, 10),
    Target("the same, with fsync", "s", "fanout", True),
    Target("uneven branches", "times the critical path", "uneven", False, 1.03, 1.01, absolute=True),
    Target("the same, with fsync", "times the critical path", "uneven", True),
    Target("finish after kill -9", "s", "recovery", False, 6, 3, absolute=True),
]


def figure(results: Results, label: str, workload: str) -> float | None:
    return (results.cell(label, workload) or {}).get("value")


def competitors(target: Target) -> list[Row]:
    """Durable peers that sync as planbus does. A takeover is waiting, so there any sync will do."""
    return [
        row
        for row in ROWS
        if row.peer and row.durable and target.workload in row.workloads
        if row.fsync == target.fsync or target.workload == "recovery"
    ]


@dataclass(frozen=True)
class Standing:
    target: Target
    ours: float | None
    bare: float | None
    best: float | None
    best_name: str
    doubts: list[str]

    @property
    def lead(self) -> float | None:
        if self.ours is None or self.best is None:
            return None
        return self.ours / self.best if self.target.workload == "throughput" else self.best / self.ours

    def meets(self, bar: float) -> bool | None:
        if self.target.absolute:
            return None if self.ours is None else self.ours <= bar
        return None if self.lead is None else self.lead >= bar


def standing(results: Results, target: Target) -> Standing:
    workload, suffix = target.workload, ", fsync" if target.fsync else ""
    cells = {
        row: cell
        for row in [row.label for row in competitors(target)]
        if (cell := results.cell(row, workload))
    }
    values = {label: cell["value"] for label, cell in cells.items() if cell["value"] is not None}
    best = (max if workload == "throughput" else min)(values, key=values.__getitem__, default="")
    ours = results.cell(f"planbus{suffix}", workload)
    doubts = []
    if best and len(cells) < len(competitors(target)):
        doubts.append("some peers missing")
    if best and ours and cells[best]["pass"] != ours["pass"]:
        doubts.append("another pass")
    value = ours and (float("inf") if ours["value"] is None else ours["value"])
    bare = figure(results, f"bare nats-py{suffix}", workload)
    return Standing(target, value, bare, values.get(best), best.removesuffix(", fsync"), doubts)


def growth_ratios(small: Result, large: Result) -> dict[str, float]:
    """Each is a cost for each step or run at the large size, over that at the small: 1 is linear."""
    factor = large["size"] / small["size"]
    rises = (large["added_mb"][role] / max(mb, MEMORY_FLOOR_MB) for role, mb in small["added_mb"].items())
    ratios = {"bytes": large["kept_bytes"] / small["kept_bytes"], "memory": max(rises) / factor}
    return ratios | ({"time": large["ms_per_step"] / small["ms_per_step"]} if "ms_per_step" in small else {})
