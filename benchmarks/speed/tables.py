"""Results as the tables of docs/performance.md. Each function yields a heading row, and then the rest."""

import math
from collections.abc import Iterator
from statistics import median

from killing import RECOVERY_WAIT_S
from results import Results
from rows import READS, ROWS, WRITES

Table = Iterator[list[str]]

WORKLOADS = {
    "throughput": ("many runs", "steps/s"),
    "chain": ("a chain", "ms/step"),
    "fanout": ("1,000 in parallel", "s"),
    "uneven": ("uneven branches", "times the critical path"),
    "recovery": ("finish after kill -9", "s"),
}
DURABLE_PEERS = list(dict.fromkeys(row.label for row in ROWS if row.peer and row.durable))
_LABELS = list(dict.fromkeys(row.label for row in ROWS))
_ALSO_AGAINST = ["Restate, across services", "DBOS"]
_ROLES = ["client", "router", "executor", "nats-server"]


def number(value: float) -> str:
    if math.isinf(value):
        return f"not in {RECOVERY_WAIT_S} s"
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if value else "0"


def _spread(values: list[float]) -> str:
    """The median, with the range if there is more than one."""
    if len(values) < 2:
        return "".join(map(number, values))
    return f"{number(median(values))} ({number(min(values))} to {number(max(values))})"


def every_system(results: Results) -> Table:
    yield ["", *(f"{title}, {unit}" for title, unit in WORKLOADS.values())]
    for label in _LABELS:
        figures = [_spread([*results.values(label, workload).values()]) for workload in WORKLOADS]
        shares = [
            each["traced_share"] for each in results.taken(label, "throughput") if "traced_share" in each
        ]
        if any(figures):
            yield [label + (f" (spans of {min(shares):.0%} of steps arrived)" if shares else ""), *figures]


def _speeds(results: Results, label: str, workload: str) -> dict[str, float]:
    """By pass. More is better."""
    values = results.values(label, workload).items()
    return {name: value if workload == "throughput" else 1 / value for name, value in values}


def _leads(results: Results, label: str, peers: list[str], workload: str) -> list[tuple[float, str]]:
    """For each pass that measured both: how many times as fast as the best of `peers`, and which that was."""
    theirs, leads = {peer: _speeds(results, peer, workload) for peer in peers}, []
    for name, ours in _speeds(results, label, workload).items():
        best, peer = max((speeds.get(name, 0), peer) for peer, speeds in theirs.items())
        if best:
            leads.append((ours / best, peer))
    return leads


def against_peers(results: Results) -> Table:
    yield ["", "best durable peer", "writes", "reads", *(f"writes, against {peer}" for peer in _ALSO_AGAINST)]
    pairs = [(WRITES, DURABLE_PEERS), (READS, DURABLE_PEERS), *((WRITES, [peer]) for peer in _ALSO_AGAINST)]
    for workload, (title, _) in WORKLOADS.items():
        columns = [_leads(results, label, peers, workload) for label, peers in pairs]
        if best := sorted({peer for _, peer in columns[0] + columns[1]}):
            yield [title, "; ".join(best), *(_spread([lead for lead, _ in each]) for each in columns)]


def chat(results: Results) -> Table:
    yield ["turns/s", "added to a turn, ms", "added to its first word, ms", "CPU for a turn, ms"]
    for cell in results.taken("planbus", "chat"):
        added = (cell["turn_added"], cell["first_word_added"])
        cpu = ", ".join(f"{role} {ms:.1f}" for role, ms in cell["cpu_ms"].items())
        yield [
            f"{cell['offered_turns_per_s']:.0f}",
            *(f"p50 {number(each['p50_ms'])}, p99 {number(each['p99_ms'])}" for each in added),
            f"{sum(cell['cpu_ms'].values()):.1f}: {cpu}",
        ]


def cost_per_step(results: Results) -> Table:
    yield ["", *(f"{role}, µs" for role in _ROLES), "stored messages", "bytes kept"]
    for label in _LABELS:
        if costs := [each["per_step"] for each in results.taken(label, "throughput") if "per_step" in each]:
            cpu = (median(cost["cpu_us"][role] for cost in costs) for role in _ROLES)
            stored = (median(cost[key] for cost in costs) for key in ("stored_messages", "kept_bytes"))
            yield [label, *(f"{us:,.0f}" for us in cpu), *map(number, stored)]


def namespace(results: Results) -> Table:
    yield [
        "",
        "appends/s",
        "the servers' CPU, µs/append",
        "the generator, share of a core",
        "the log allows, steps/s",
        "the routers allow, steps/s",
    ]
    for label in _LABELS:
        for cell in results.taken(label, "namespace"):
            log, routers = (
                cell["value"] / cell["appends_per_step"],
                cell["partitions"] * 1e6 / cell["router_us"],
            )
            load = _spread(cell["samples"]), f"{cell['server_us']:,}", f"{cell['generator_share']:.0%}"
            yield [label, *load, *(number(round(limit, -2)) for limit in (log, routers))]


def footprint(results: Results) -> Table:
    yield ["", "measured"]
    for idle in results.taken("planbus", "idle"):
        for role, percent in idle["cpu_percent"].items():
            yield [f"an idle {role}", f"{percent:.1f}% of a core, {idle['memory_mb'][role]:.0f} MB"]
    for startup in results.taken("planbus", "startup"):
        yield ["`planbus --help`", f"{number(startup['help']['value'])} s"]
        yield ["a run of one step from cold", f"{number(startup['cold_run']['value'])} s"]


def failures(results: Results) -> Table:
    yield ["", "workload", "error"]
    for label, cells in results.cells.items():
        for workload, taken in cells.items():
            yield from ([label, workload, each["error"]] for each in taken if "error" in each)


def passes(results: Results) -> Table:
    yield ["passes began", "commit", "machine", "versions"]
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, facts in results.used_passes().items():
        alike.setdefault((facts["commit"], facts["machine"], "; ".join(facts["versions"])), []).append(name)
    for shared, names in alike.items():
        yield [", ".join(names), *shared]
