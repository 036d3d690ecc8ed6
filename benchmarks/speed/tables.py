"""Results as the tables of docs/performance.md. Each function yields a heading row, and then the rest."""

import math
from collections.abc import Iterator

import targets as t
from killing import RECOVERY_WAIT_S
from results import Results
from rows import ROWS, STORED

from common import TIMED, Result

Table = Iterator[list[str]]

_SHAPES = {"chain": "chain", "fanout": "fan-out", "revised": "revised every tenth step"}
_ROLES = ["client", "router", "executor", "nats-server"]


def number(value: float | None) -> str:
    if value is None:
        return ""
    if math.isinf(value):
        return f"not in {RECOVERY_WAIT_S} s"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}" if value else "0"


def verdict(met: bool | None) -> str:
    return "not measured" if met is None else "met" if met else "**missed**"


def _precise(value: float | None, workload: str) -> str:
    return f"{value:.3f}" if value is not None and workload == "uneven" else number(value)


def against_peers(results: Results) -> Table:
    yield ["workload", "planbus", "best durable peer", "bare nats-py", "lead", "must", "aim"]
    for target in t.TARGETS:
        s = t.standing(results, target)
        ours, best, bare = (_precise(value, target.workload) for value in (s.ours, s.best, s.bare))
        form = "{:g} or less: {}" if target.absolute else "lead of {:g}: {}"
        bars = [form.format(bar, verdict(s.meets(bar))) if bar else "" for bar in (target.must, target.aim)]
        peer = best and f"{best} ({'; '.join([s.best_name, *s.doubts])})"
        yield [f"{target.title}, {target.unit}", ours, peer, bare, number(s.lead), *bars]


def every_system(results: Results) -> Table:
    yield ["", "chain, ms/step", "many runs, steps/s", "parallel, s", "uneven", "after kill -9, s"]
    for row in ROWS:
        cells, label = results.cells.get(row.label, {}), row.label
        shares = [cell["traced_share"] for cell in cells.values() if "traced_share" in cell]
        if shares:
            label += f" (spans of {min(shares):.1%} of steps arrived)"
        figures = [_shown(cells.get(workload), workload) for workload in [*TIMED, "recovery"]]
        if any(figures):
            yield [label if row.durable else f"{label} (not durable)", *figures]


def _shown(cell: Result | None, workload: str) -> str:
    if cell is None:
        return ""
    if "error" in cell:
        return "**failed**"
    return _precise(math.inf if cell["value"] is None else cell["value"], workload)


def cost_per_step(results: Results) -> Table:
    yield ["", *(f"{role}, µs" for role in _ROLES), "all, µs", "stored messages", "bytes kept"]
    for row in ROWS:
        if cost := (results.cell(row.label, "throughput") or {}).get("per_step"):
            cpu = [*(cost["cpu_us"][role] for role in _ROLES), sum(cost["cpu_us"].values())]
            yield [
                row.label,
                *(f"{us:,}" for us in cpu),
                f"{cost['stored_messages']}",
                f"{cost['kept_bytes']:,}",
            ]


def latency(results: Results) -> Table:
    yield ["", "offered, steps/s", "runs", "p50, ms", "p99, ms"]
    for row in ROWS:
        if cell := results.cell(row.label, "latency"):
            counts = (f"{cell[key]:,}" for key in ("offered_steps_per_s", "count"))
            yield [row.label, *counts, number(cell["p50_ms"]), number(cell["p99_ms"])]


def world(results: Results) -> Table:
    yield ["", "p50 alone, ms", "p99 alone, ms", "calls/s, 64 at once"]
    for row in ROWS:
        if cell := results.cell(row.label, "world"):
            for call in ("get", "put"):
                name = f"`{call}`, fsync" if row.fsync else f"`{call}`"
                yield [name, *(number(cell[call][key]) for key in ("p50_ms", "p99_ms", "per_s"))]


def _pair(first: float, second: float) -> str:
    return f"{number(first)} → {number(second)}"


def _growth_row(name: str, small: Result, large: Result) -> list[str]:
    over = [what for what, ratio in t.growth_ratios(small, large).items() if ratio >= t.MAX_GROWTH]
    return [
        name,
        f"{small['size']:,} → {large['size']:,}",
        _pair(small["ms_per_step"], large["ms_per_step"]) if "ms_per_step" in small else "",
        _pair(small["kept_bytes"], large["kept_bytes"]),
        "; ".join(f"{role} {mb:g} → {large['added_mb'][role]:g}" for role, mb in small["added_mb"].items()),
        verdict(not over) + (f": {', '.join(over)}" if over else ""),
    ]


def growth(results: Results) -> Table:
    yield ["", "size", "ms/step", "bytes kept for each", "memory added, MB", "linear"]
    for label, suffix in (("planbus", ""), (STORED, ", full store")):
        if not (cell := results.cell(label, "growth")):
            continue
        if "fill" in cell:
            yield _growth_row("finished runs in the store", *cell["fill"])
        for shape, name in _SHAPES.items():
            if shape in cell["shapes"]:
                yield _growth_row(name + suffix, *cell["shapes"][shape])
            else:
                yield [name + suffix, "", "", "", "", f"{verdict(False)}: {cell['stopped']}"]


def full_store(results: Results) -> Table:
    yield ["ms/step", "empty", "full", "ratio", f"under {t.MAX_GROWTH}"]
    empty, full = results.cell("planbus", "growth"), results.cell(STORED, "growth")
    if not (empty and full):
        return
    pairs = {"many runs": [1e3 / cell["throughput"]["value"] for cell in (empty, full)]}
    for shape, name in _SHAPES.items():
        for before, after in zip(empty["shapes"].get(shape, ()), full["shapes"].get(shape, ()), strict=False):
            pairs[f"{name}, {before['size']:,} steps"] = [before["ms_per_step"], after["ms_per_step"]]
    for name, (before, after) in pairs.items():
        yield [
            name,
            number(before),
            number(after),
            number(after / before),
            verdict(after / before < t.MAX_GROWTH),
        ]


def footprint(results: Results) -> Table:
    yield ["", "measured", "must be under"]
    lines: list[tuple[str, float, float | None]] = []
    if idle := results.cell("planbus", "idle"):
        for role, percent in idle["cpu_percent"].items():
            ours = role != "nats-server"
            lines.append((f"idle {role}, % of a core", percent, t.IDLE_CPU_PERCENT if ours else None))
            lines.append((f"idle {role}, MB", idle["memory_mb"][role], t.IDLE_MB if ours else None))
    if startup := results.cell("planbus", "startup"):
        lines.append(("`planbus --help`, s", startup["help"]["value"], t.HELP_S))
        lines.append(("a run of one step from cold, s", startup["cold_run"]["value"], t.COLD_RUN_S))
    for name, value, bar in lines:
        yield [name, number(value), f"{bar:g}: {verdict(value < bar)}" if bar else ""]


def failures(results: Results) -> Table:
    yield ["", "workload", "error"]
    for label, cells in results.cells.items():
        yield from ([label, workload, cell["error"]] for workload, cell in cells.items() if "error" in cell)


def passes(results: Results) -> Table:
    yield ["pass", "commit", "machine", "load at start", "took, s", "versions"]
    for name, facts in results.used_passes().items():
        plain = (str(facts[key]) for key in ("commit", "machine", "load", "seconds"))
        yield [name, *plain, "; ".join(facts["versions"])]
