"""What a pass measures. A row is a system with its settings, and a cell is one of a row's workloads."""

from dataclasses import dataclass, field

from common import TIMED

_BUSY = ["chain", "throughput", "fanout"]
_OWN = {"planbus", "bare"}
STORED = "planbus, full store"


@dataclass(frozen=True)
class Row:
    name: str
    system: str
    workloads: list[str]
    flags: list[str] = field(default_factory=list)
    fsync: bool = False
    durable: bool = True

    @property
    def label(self) -> str:
        return f"{self.name}, fsync" if self.fsync else self.name

    @property
    def peer(self) -> bool:
        return self.system not in _OWN

    @property
    def postgres(self) -> bool:
        return self.durable and self.system in ("langgraph", "dbos")


def _both(
    name: str, system: str, workloads: list[str], *flags: str, only_fsync: tuple[str, ...] = ()
) -> list[Row]:
    return [
        Row(name, system, workloads, [*flags]),
        Row(name, system, [*workloads, *only_fsync], [*flags], fsync=True),
    ]


ROWS = [
    Row("planbus", "planbus", [*TIMED, "recovery", "latency", "world", "idle", "startup", "growth"]),
    Row("planbus", "planbus", [*TIMED, "recovery", "latency", "world"], fsync=True),
    *_both("bare nats-py", "bare", [*TIMED, "latency"]),
    *_both("LangGraph", "langgraph", TIMED, "--saver-per-run", only_fsync=("recovery",)),
    Row("LangGraph, shared saver", "langgraph", ["throughput"], fsync=True),
    *_both("LangGraph, subgraphs", "langgraph", ["uneven"], "--subgraphs"),
    *_both("DBOS", "dbos", TIMED, only_fsync=("recovery",)),
    *_both("DBOS, async, no queue", "dbos", ["fanout"], "--async-steps"),
    # SQLite's WAL with synchronous=NORMAL does not sync a commit, so these stand with the rows without fsync.
    Row("Temporal", "temporal", [*TIMED, "recovery"]),
    Row("Temporal, 2 s heartbeat", "temporal", ["recovery"], ["--heartbeat=2"]),
    Row("LangGraph in memory", "langgraph", TIMED, durable=False),
    Row("AutoGen over gRPC", "autogen", TIMED, durable=False),
    *_both("planbus, claimed steps", "planbus", _BUSY, "--tool=claimed"),
    Row("planbus, plain tools", "planbus", _BUSY, ["--tool=plain"]),
    *_both("planbus, three replicas", "planbus", _BUSY[:2], "--replicas=3"),
    Row("planbus, tracing on", "planbus", _BUSY[:2], ["--tracing"]),
    Row(STORED, "planbus", ["growth"], ["--stored=100000"]),
]
