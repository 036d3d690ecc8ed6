"""The speed benchmark's tables, on made-up results. Nothing here is timed."""

import asyncio
import importlib
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]
WRITES = "planbus, writes"


@pytest.fixture
def speed(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks" / "speed")
    names = "common", "processes", "report", "results", "run", "tables"
    return SimpleNamespace(**{name: importlib.import_module(name) for name in names})


def results_of(speed, workload, values, passes="abc"):
    facts = {"tiny": False, "commit": "c", "machine": "m", "versions": []}
    cells = {
        label: {workload: [{"value": value, "pass": name} for value, name in zip(each, passes, strict=False)]}
        for label, each in values.items()
    }
    return speed.results.Results(dict.fromkeys(passes, facts), cells)


def test_a_ratio_is_to_the_best_durable_peer_of_its_own_pass(speed):
    values = {
        WRITES: [1000, 3000, 1200],
        "DBOS": [500, 300, 100],
        "LangGraph": [200, 600, 400],
        "AutoGen over gRPC, not durable": [9000],
    }
    _, row = speed.tables.against_peers(results_of(speed, "throughput", values))
    assert row == ["many runs", "DBOS; LangGraph", "3.00 (2.00 to 5.00)", "", "", "10.0 (2.00 to 12.0)"]


def test_less_time_is_faster_and_a_peer_of_another_pass_gives_no_ratio(speed):
    results = results_of(speed, "chain", {WRITES: [1.0], "DBOS": [1.5], "LangGraph": [3.0]})
    assert list(speed.tables.against_peers(results))[1][:3] == ["a chain", "DBOS", "1.50"]
    results.cells[WRITES]["chain"][0]["pass"] = "b"
    assert list(speed.tables.against_peers(results))[1:] == []


def test_a_run_that_never_recovers_is_shown_and_is_not_the_best(speed):
    results = results_of(speed, "recovery", {WRITES: [4.0], "DBOS": [None], "Restate, in process": [2.0]})
    assert ["DBOS", "", "", "", "", "not in 30 s"] in speed.tables.every_system(results)
    assert list(speed.tables.against_peers(results))[1][1:] == ["Restate, in process", "0.500", "", "", ""]


def test_passes_interleave_the_systems_and_replace_only_their_own_cells(speed, monkeypatch, tmp_path):
    order = []

    def take(cell, **_):
        order.append(cell[0].system)
        return {"value": len(order)}

    results = results_of(speed, "chain", {WRITES: [99], "LangGraph": [98]})
    monkeypatch.setattr(speed.run, "take", take)
    cells = speed.run.chosen("headline+chain+writes,dbos+chain,temporal+chain", "")
    assert speed.run.all_passes(cells, {}, results, SimpleNamespace(passes=2, tiny=False, out=tmp_path / "r"))
    assert order == ["planbus", "dbos", "temporal", "planbus", "dbos"]
    stored = speed.results.Results.read(tmp_path / "r")
    assert [each["value"] for each in stored.taken(WRITES, "chain")] == [1, 4]
    assert stored.values("LangGraph", "chain") == {"a": 98}


def test_merged_parts_rewrite_only_their_places_in_the_page(speed, tmp_path):
    results_of(speed, "chain", {WRITES: [9.0], "DBOS": [2.0]}).write(old := tmp_path / "old.json")
    results_of(speed, "chain", {WRITES: [1.0, 1.5, 0.5]}, "xyz").write(new := tmp_path / "new.json")
    (page := tmp_path / "page.md").write_text(manual := (ROOT / "docs/performance.md").read_text())
    for files in ([old], [old, new]):
        speed.report.write_page(speed.results.Results.read(*files), page)
    assert f"| {WRITES} |  | 1.00 (0.500 to 1.50) |" in page.read_text()
    assert {WRITES, "1.00", "DBOS", "2.00"} <= set(
        ElementTree.parse(tmp_path / "page.svg").getroot().itertext()
    )
    speed.report.write_page(speed.results.Results.read(speed.results.DEFAULT), page)
    assert page.read_text() == manual, "run `make bench-page`"


async def test_the_first_sample_is_whole_and_does_not_count(speed):
    lengths = []

    async def chain(steps):
        lengths.append(steps)
        return steps

    args = speed.common.parser(None, ["chain"]).parse_args(["chain", "--samples=2"])
    result = await speed.common.measure(SimpleNamespace(chain=chain, uneven=None), "chain", args)
    assert (lengths, len(result["samples"])) == ([100] * 3, 2)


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
