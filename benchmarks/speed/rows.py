"""What is measured. A row is a system with its settings, and a cell is one of a row's workloads."""

from dataclasses import dataclass, field

from common import TIMED

WRITES, READS = "planbus, writes", "planbus, reads"
COMPARED = [*TIMED, "recovery"]
_BUSY = ["throughput", "chain", "fanout"]
_OWN = {"planbus", "bare"}


@dataclass(frozen=True)
class Row:
    """A row that is `once` is measured in the first pass only. Rows of one label share a line in a table."""

    name: str
    system: str
    workloads: list[str]
    flags: list[str] = field(default_factory=list)
    fsync: bool = True
    durable: bool = True
    once: bool = False
    headline: bool = False

    @property
    def label(self) -> str:
        return self.name + (", not durable" if not self.durable else "" if self.fsync else ", no fsync")

    @property
    def peer(self) -> bool:
        return self.system not in _OWN

    @property
    def server(self) -> str | None:
        """The program that it needs, other than nats-server."""
        if self.durable and self.system in ("langgraph", "dbos"):
            return "postgres"
        return {"temporal": "temporal", "restate": "restate-server"}.get(self.system)


_WRITE, _THREE = "--tool=write", "--replicas=3"
ROWS = [
    Row(WRITES, "planbus", COMPARED, [_WRITE], headline=True),
    Row(READS, "planbus", _BUSY, headline=True),
    Row("Restate, in process", "restate", COMPARED, headline=True),
    Row("Restate, across services", "restate", _BUSY, ["--remote"], headline=True),
    Row("Restate, in process, untuned", "restate", _BUSY[:2], ["--untuned"]),
    Row("DBOS", "dbos", ["throughput", "chain", "uneven"], headline=True),
    Row("DBOS", "dbos", ["fanout"], ["--async-steps"], headline=True),
    Row("DBOS", "dbos", ["recovery"], once=True),
    Row("LangGraph", "langgraph", _BUSY, ["--saver-per-run"]),
    Row("LangGraph", "langgraph", ["uneven"], ["--subgraphs"]),
    Row("LangGraph", "langgraph", ["recovery"], ["--saver-per-run"], once=True),
    # SQLite's WAL with synchronous=NORMAL does not sync a commit.
    Row("Temporal", "temporal", TIMED, ["--samples=1"], fsync=False, once=True),
    Row("Temporal", "temporal", ["recovery"], ["--heartbeat=2"], fsync=False, once=True),
    Row("LangGraph in memory", "langgraph", _BUSY, fsync=False, durable=False, once=True),
    Row("AutoGen over gRPC", "autogen", TIMED, fsync=False, durable=False, once=True),
    Row("bare nats-py", "bare", _BUSY, once=True),
    Row(f"{WRITES}, features on", "planbus", _BUSY, ["--tool=plain-write", "--tenants"]),
    Row(f"{WRITES}, tracing on", "planbus", _BUSY[:1], [_WRITE, "--tracing"]),
    Row(f"{WRITES}, three replicas", "planbus", _BUSY[:2], [_WRITE, _THREE]),
    Row(WRITES, "planbus", _BUSY[:2], [_WRITE], fsync=False),
    Row("planbus", "planbus", ["chat", "idle", "startup"], once=True),
    *(
        Row(name, "planbus", ["namespace"], [_WRITE, *flags], fsync=fsync, once=True)
        for fsync in (True, False)
        for name, flags in (("one node", []), ("three replicas", [_THREE]))
    ),
]
