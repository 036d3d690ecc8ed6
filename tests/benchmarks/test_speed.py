"""The speed benchmark's verdicts, on made-up results. Nothing here is timed."""

import asyncio
import importlib
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def speed(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks" / "speed")
    names = "common", "processes", "report", "results", "tables", "targets"
    return SimpleNamespace(**{name: importlib.import_module(name) for name in names})


def results_of(speed, workload, values, taken="first"):
    facts = {"tiny": False, "commit": "c", "machine": "m", "load": 0, "seconds": 1, "versions": []}
    cells = {label: {workload: {"value": value, "pass": taken}} for label, value in values.items()}
    return speed.results.Results({taken: facts}, cells)


def line(speed, results, start):
    return next(row for row in speed.tables.against_peers(results) if row[0].startswith(start))


def test_the_lead_is_over_the_best_durable_peer_that_syncs_alike(speed):
    peers = {"LangGraph": 400, "DBOS": 300, "Temporal": 100, "DBOS, fsync": 900, "AutoGen over gRPC": 2000}
    row = line(speed, results_of(speed, "throughput", {"planbus": 2400, **peers}), "200 runs")
    assert row[2:] == ["400 (LangGraph)", "", "6.00", "lead of 5: met", "lead of 10: **missed**"]


def test_less_time_is_a_lead_and_no_peer_is_no_verdict(speed):
    row = line(speed, results_of(speed, "chain", {"planbus": 1.0, "DBOS": 1.5, "LangGraph": 3.0}), "chain")
    assert row[2:] == [
        "1.50 (DBOS; some peers missing)",
        "",
        "1.50",
        "lead of 1: met",
        "lead of 2: **missed**",
    ]
    assert line(speed, results_of(speed, "chain", {"planbus": 1.0}), "chain")[5] == "lead of 1: not measured"


def test_a_run_that_never_recovers_misses(speed):
    row = line(speed, results_of(speed, "recovery", {"planbus": None}), "finish")
    assert (row[1], row[5]) == ("not in 30 s", "6 or less: **missed**")


def test_growth_is_judged_for_each_step(speed):
    small = {"size": 1000, "ms_per_step": 1, "kept_bytes": 800, "added_mb": {"router": 2, "executor": 0}}
    large = {"size": 10_000, "ms_per_step": 2, "kept_bytes": 800, "added_mb": {"router": 60, "executor": 5}}
    assert speed.targets.growth_ratios(small, large) == {"time": 2, "bytes": 1, "memory": 3}


def test_merged_parts_rewrite_only_their_place_in_the_page(speed, tmp_path):
    results_of(speed, "chain", {"planbus": 9.0, "DBOS": 2.0}).write(old := tmp_path / "old.json")
    results_of(speed, "chain", {"planbus": 1.0}, "second").write(new := tmp_path / "new.json")
    (page := tmp_path / "page.md").write_text(manual := (ROOT / "docs/performance.md").read_text())
    for files in ([old], [old, new]):
        speed.report.write_page(speed.results.Results.read(*files), page)
    text = page.read_text()
    assert "| 1.00 | 2.00 (DBOS; some peers missing; another pass) |" in text
    assert text.count("| chain of 100, ms/step |") == 1
    assert text.endswith(manual.partition(speed.report.END)[2])
    assert {"planbus", "1.00", "DBOS", "2.00"} <= set(
        ElementTree.parse(tmp_path / "page.svg").getroot().itertext()
    )


def test_a_wrong_result_stops_the_measuring(speed):
    async def chain(steps):
        return min(steps, 99)

    args = speed.common.parser(None, ["chain"]).parse_args(["chain"])
    with pytest.raises(RuntimeError, match="got 99, want 100"):
        asyncio.run(speed.common.measure(SimpleNamespace(chain=chain, uneven=None), "chain", args))


async def test_a_measurement_ends_when_one_of_its_processes_does(speed):
    with (
        speed.processes.running([sys.executable, "-c", "print('last words'); exit(3)"]) as process,
        pytest.raises(RuntimeError, match="ended with 3:\nlast words"),
    ):
        await speed.processes.while_alive([process], asyncio.Event().wait())
