"""Throwaway Postgres and Temporal servers on loopback, for the peers."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from processes import free_ports, running

PEERS = Path(__file__).resolve().parents[2] / ".peers"
_HOW = """`make bench-install` gets Restate's server if there is npm.
Get the others from conda-forge, in a folder that any user can read, and name it:

    micromamba create -y -p /tmp/bench-servers -c conda-forge postgresql temporalio-cli
    make bench SERVERS=/tmp/bench-servers/bin

Or put them on PATH. Debian keeps postgres in /usr/lib/postgresql/*/bin.
To measure only planbus and the baseline: make bench ONLY=planbus,bare"""
_TEMPORAL_TUNING = [
    "--sqlite-pragma=journal_mode=WAL",
    "--sqlite-pragma=synchronous=NORMAL",
    "--dynamic-config-value=system.enableActivityEagerExecution=true",
    "--dynamic-config-value=system.enableEagerWorkflowStart=true",
    # The default of 20 polls/s holds a lone workflow to about 50 ms per step.
    "--dynamic-config-value=history.transferProcessorMaxPollRPS=1000",
]


def find(name: str, folder: str | None) -> Path:
    installed = PEERS.glob("node_modules/@restatedev/restate-server-*/bin")
    folders = [*([os.path.expanduser(folder)] if folder else []), *map(str, installed), *os.get_exec_path()]
    if not (found := shutil.which(name, path=os.pathsep.join(folders))):
        raise SystemExit(f"There is no `{name}` {f'in {folder} or ' if folder else ''}on PATH. {_HOW}")
    return Path(found).resolve()


def _succeeds(*argv: Any) -> bool:
    return subprocess.run(argv, capture_output=True, timeout=60).returncode == 0


@contextmanager
def postgres(binary: Path) -> Iterator[str]:
    """Yields its URL. By default it syncs every commit."""
    user = "nobody" if os.geteuid() == 0 else None  # Postgres does not run as root.
    (port,) = free_ports(1)
    with tempfile.TemporaryDirectory(prefix="bench-postgres-") as folder:
        if user:
            shutil.chown(folder, user)
        init = [binary.with_name("initdb"), "-Ddata", "-Ubench", "-Atrust", "-EUTF8", "--no-sync"]
        subprocess.run(init, check=True, stdout=subprocess.DEVNULL, cwd=folder, user=user)
        argv = [binary, "-Ddata", "-h127.0.0.1", "-p", port, "-k", "", "-N200", "-B256MB"]
        with running(argv, signal.SIGINT, cwd=folder, user=user) as server:
            server.until(
                lambda: _succeeds(binary.with_name("pg_isready"), "-h127.0.0.1", "-Ubench", f"-p{port}")
            )
            yield f"postgresql://bench@127.0.0.1:{port}/postgres"


@contextmanager
def temporal(binary: Path, *, tuned: bool) -> Iterator[str]:
    (port,) = free_ports(1)
    address = f"127.0.0.1:{port}"
    with tempfile.TemporaryDirectory(prefix="bench-temporal-") as folder:
        base = [binary, "--disable-config-file", f"--env-file={folder}/env.yaml"]
        argv = [*base, "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}"]
        probe = [*base, "operator", "namespace", "describe", "-n=default", f"--address={address}"]
        with running(
            [*argv, "--db-filename=temporal.db", *(_TEMPORAL_TUNING if tuned else [])], cwd=folder
        ) as server:
            server.until(lambda: _succeeds(*probe))
            yield address
