"""The recovery benchmark, on fewer runs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "recovery.py"
RUNS = 150


def benchmark(*options):
    return subprocess.run([sys.executable, BENCHMARK, *options], capture_output=True, text=True, timeout=110)


@pytest.mark.slow
def test_runs_recover_and_never_report_a_wrong_success(nats):
    done = benchmark("--runs", str(RUNS), "--nats", nats, "--json")
    assert done.returncode == 0, done.stderr
    off, on, control = json.loads(done.stdout).values()
    assert 0.25 < off["right"] / RUNS < 0.45
    assert on["right"] / RUNS >= 0.99
    assert on["faults"].keys() == {"transient", "definite", "garbled"}
    assert 0.08 < sum(on["faults"].values()) / on["calls"] < 0.12
    assert off["wrong"] == on["wrong"] == 0 < control["wrong"]


@pytest.mark.slow
def test_the_benchmark_fails_when_a_bar_is_missed(nats):
    # This one run meets no garbled total, so the control proves nothing.
    done = benchmark("--runs", "1", "--seed", "1", "--nats", nats)
    assert done.returncode == 1
    assert "Missed, with seed 1: without expect, some run does" in done.stderr
