"""Measure planbus, the baseline and the peers in interleaved passes, each cell on a new store."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import servers
from processes import isolate
from report import markdown
from results import DEFAULT, HERE, Results, said
from rows import COMPARED, ROWS, Row

from common import Result, positive
from planbus_bus.embedded.binary import find_server

PEERS_PYTHON = servers.PEERS / "bin" / "python"
_TINY = ["--steps=5", "--runs=4", "--width=20", "--samples=1", "--seconds=1"]
_TINY_CHAT = ["--threads=20", "--rate=4", "--warm-up=0", "--seconds=1"]
_CELL_SECONDS = 180

Cell = tuple[Row, str]


def chosen(only: str, skip: str) -> list[Cell]:
    """A term is a system, a workload or a part of a row's name. A cell needs every term of one `+` group."""
    # By workload, so that the figures of a ratio are taken close together in time.
    workloads = dict.fromkeys([*COMPARED, *(workload for row in ROWS for workload in row.workloads)])
    cells = [(row, workload) for workload in workloads for row in ROWS if workload in row.workloads]
    known = {term for cell in cells for term in _terms(cell)}

    def matches(cell: Cell, text: str) -> bool:
        groups = [set(group.split("+")) for group in text.split(",") if group]
        if unknown := set().union(*groups) - known:
            raise SystemExit(f"Nothing is called {min(unknown)!r}. Choose from: {' '.join(sorted(known))}")
        return any(group <= _terms(cell) for group in groups)

    cells = [cell for cell in cells if (not only or matches(cell, only)) and not matches(cell, skip)]
    return cells or sys.exit("That leaves no cell to measure. --list shows them all.")


def _terms(cell: Cell) -> set[str]:
    row, workload = cell
    settings = [part.replace(" ", "-").lower() for part in row.name.split(", ")]
    kinds = [kind for kind, holds in {"peers": row.peer, "headline": row.headline}.items() if holds]
    return {row.system, workload, "fsync" if row.fsync else "no-fsync", *settings, *kinds}


def run_script(argv: list[Any]) -> Result:
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=errors, process_group=0) as script,
    ):
        try:
            out, _ = script.communicate(timeout=_CELL_SECONDS)
        except subprocess.TimeoutExpired:
            return {"error": f"took over {_CELL_SECONDS} s"}
        finally:
            # First the chance to remove its stores, and then an end to whatever it left running.
            script.terminate()
            with suppress(subprocess.TimeoutExpired):
                script.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGKILL)
        if script.returncode:
            errors.seek(0)
            print(errors.read()[-3000:], file=sys.stderr)
            return {"error": f"exit {script.returncode}"}
    return json.loads(out.splitlines()[-1])


def versions(cells: list[Cell], binaries: dict[str, Path]) -> list[str]:
    found = [said(binary, "--version") for binary in (find_server(), *binaries.values())]
    peers = [" ".join(pin) for pin in re.findall(r"(.+)==(.+)", (HERE / "requirements.txt").read_text())]
    return found + (peers if any(row.peer for row, _ in cells) else [])


def take(cell: Cell, binaries: dict[str, Path], *, tiny: bool) -> Result:
    row, workload = cell
    if workload == "chat":
        return run_script([sys.executable, HERE / "chat.py", *(_TINY_CHAT if tiny else [])])
    flags = [*row.flags, *(_TINY if tiny else [])]
    with ExitStack() as stack:
        if row.server == "postgres":
            flags += ["--dsn", stack.enter_context(servers.postgres(binaries["postgres"]))]
        elif row.server == "temporal":
            server = servers.temporal(binaries["temporal"], tuned=workload != "recovery")
            flags += ["--address", stack.enter_context(server)]
        elif row.server:
            flags += ["--server", str(binaries[row.server])]
        elif row.fsync:
            flags.append("--fsync")
        python = PEERS_PYTHON if row.peer else sys.executable
        return run_script([python, HERE / f"{row.system}_peer.py", workload, *flags])


def one_pass(cells: list[Cell], measure: Callable[[Cell], Result]) -> Iterator[tuple[Cell, Result]]:
    # These wait for a takeover that does not come, so they may overlap.
    waits = [(row, workload) for row, workload in cells if (row.server, workload) == ("postgres", "recovery")]
    yield from ((cell, measure(cell)) for cell in cells if cell not in waits)
    with ThreadPoolExecutor() as pool:
        yield from zip(waits, pool.map(measure, waits), strict=True)


def all_passes(
    cells: list[Cell], binaries: dict[str, Path], results: Results, args: argparse.Namespace
) -> bool:
    """Writes the results after each cell. Returns whether none failed."""
    used, start, succeeded = versions(cells, binaries), time.monotonic(), True
    for index in range(args.passes):
        if not (due := [(row, workload) for row, workload in cells if not (index and row.once)]):
            break
        name = results.begin_pass(used, tiny=args.tiny)
        for (row, workload), result in one_pass(due, partial(take, binaries=binaries, tiny=args.tiny)):
            taken = results.cells.setdefault(row.label, {})
            taken[workload] = [*(taken[workload] if index else []), {**result, "pass": name}]
            results.write(args.out or DEFAULT)
            succeeded &= "error" not in result
            figure = result.get("error") or f"{result.get('value', 'done')} {result.get('unit', '')}"
            seconds = time.monotonic() - start
            print(f"[{seconds:3.0f} s] pass {index + 1}: {row.label}: {workload}: {figure}", file=sys.stderr)
    return succeeded


def main() -> int:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument(
        "--only", default="", help="cells to measure, as in headline or planbus+chain,dbos; see --list"
    )
    cli.add_argument("--skip", default="", help="cells to leave out, in the same form")
    cli.add_argument("--passes", type=positive, default=3, help="times to measure each compared cell")
    cli.add_argument("--list", action="store_true", help="show the terms of each chosen cell, and stop")
    cli.add_argument("--servers", help="a folder with postgres and temporal, tried before PATH")
    cli.add_argument("--tiny", action="store_true", help="only show that it all works; needs --out")
    cli.add_argument("--out", type=Path, help="the file of results; cells that are not measured stay in it")
    args = cli.parse_args()
    cells, out = chosen(args.only, args.skip), args.out or DEFAULT
    if args.list:
        print("\n".join("+".join(sorted(_terms(cell))) for cell in cells))
        return 0
    if args.tiny and not args.out:
        cli.error("--tiny needs --out FILE, so that it replaces no real figure")
    if not out.parent.is_dir():
        cli.error(f"--out: there is no folder {out.parent}")
    needed = {row.server for row, _ in cells if row.server}
    binaries = {name: servers.find(name, args.servers) for name in sorted(needed)}
    if any(row.peer for row, _ in cells) and not PEERS_PYTHON.exists():
        cli.error("the peers are not installed. Run `make bench-install`")
    isolate()
    results = Results.read(out) if out.exists() else Results()
    succeeded = all_passes(cells, binaries, results, args)
    print(markdown(results))
    return int(not succeeded)


if __name__ == "__main__":
    sys.exit(main())
