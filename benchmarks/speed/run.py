"""Measure planbus, the baseline and the peers in one pass, each cell in new processes on a new store."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import servers
from processes import isolate
from report import markdown
from results import DEFAULT, HERE, Results, said
from rows import ROWS, STORED, Row

from common import Result
from planbus_bus.embedded.binary import find_server

PEERS_PYTHON = HERE.parents[1] / ".peers" / "bin" / "python"
_TINY = ["--steps=5", "--runs=4", "--width=20", "--samples=1", "--seconds=1", "--keys=20", "--grow=10"]
_CELL_SECONDS, _GROWTH_SECONDS = 120, 900

Cell = tuple[Row, str]


def chosen(only: str, skip: str) -> list[Cell]:
    """A term is a system, a workload or the slug of a row. A cell needs every term of one `+` group."""
    cells = [(row, workload) for row in ROWS for workload in row.workloads]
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
    settings = [part.replace(" ", "-").lower() for part in row.name.split(", ")[1:]]
    kind = ["peers"] if row.peer else []
    return {row.system, workload, "fsync" if row.fsync else "no-fsync", *(settings or ["basic"]), *kind}


def run_script(row: Row, workload: str, flags: list[str]) -> Result:
    argv = [PEERS_PYTHON if row.peer else sys.executable, HERE / f"{row.system}_peer.py", workload, *flags]
    timeout = _GROWTH_SECONDS if workload == "growth" else _CELL_SECONDS
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=errors, process_group=0) as script,
    ):
        try:
            out, _ = script.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            return {"error": f"took over {timeout} s"}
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
    peers = (HERE / "requirements.txt").read_text().replace("==", " ").splitlines()
    return found + (peers if any(row.peer for row, _ in cells) else [])


def one_pass(
    cells: list[Cell], binaries: dict[str, Path], results: Results, out: Path, *, tiny: bool
) -> None:
    name, start = results.begin_pass(versions(cells, binaries), tiny=tiny), time.monotonic()

    def take(cell: Cell) -> Result:
        row, workload = cell
        flags = [
            *row.flags,
            *(_TINY if tiny else []),
            *(["--stored=50"] if tiny and row.name == STORED else []),
        ]
        with ExitStack() as stack:
            if row.postgres:
                flags += ["--dsn", database.new_database(fsync=row.fsync)]
            elif row.system == "temporal":
                server = servers.temporal(binaries["temporal"], tuned=workload != "recovery")
                flags += ["--address", stack.enter_context(server)]
            elif row.fsync:
                flags.append("--fsync")
            return run_script(row, workload, flags)

    def keep(cell: Cell, result: Result) -> None:
        results.cells.setdefault(cell[0].label, {})[cell[1]] = {**result, "pass": name}
        seconds = results.passes[name]["seconds"] = round(time.monotonic() - start)
        results.write(out)
        figure = result.get("error") or f"{result.get('value', 'done')} {result.get('unit', '')}"
        print(f"[{seconds:3} s] {cell[0].label}: {cell[1]}: {figure}", file=sys.stderr)

    # Postgres is up only for its own cells, so that its checkpoints and vacuums slow nobody else.
    for cell in cells:
        if not cell[0].postgres:
            keep(cell, take(cell))
    if not (rest := [cell for cell in cells if cell[0].postgres]):
        return
    with servers.postgres(binaries["postgres"]) as database:
        # These wait for a takeover that does not come, so they may overlap.
        waits = [cell for cell in rest if cell[1] == "recovery"]
        with ThreadPoolExecutor() as pool:
            for cell, result in zip(waits, pool.map(take, waits), strict=True):
                keep(cell, result)
        for cell in rest:
            if cell not in waits:
                keep(cell, take(cell))


def main() -> int:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--only", default="", help="cells to measure, as in planbus+chain,dbos; see --list")
    cli.add_argument("--skip", default="", help="cells to leave out, in the same form")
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
    needed = {"postgres" if row.postgres else row.system for row, _ in cells} & {"postgres", "temporal"}
    binaries = {name: servers.find(name, args.servers) for name in sorted(needed)}
    if any(row.peer for row, _ in cells) and not PEERS_PYTHON.exists():
        cli.error("the peers are not installed. Run `make bench-install`")
    isolate()
    results = Results.read(out) if out.exists() else Results()
    one_pass(cells, binaries, results, out, tiny=args.tiny)
    print(markdown(results))
    return int(any(results.cell(row.label, workload) is None for row, workload in cells))


if __name__ == "__main__":
    sys.exit(main())
