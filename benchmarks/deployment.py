"""Routers and executors as separate processes on the embedded server, for the benchmarks."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from planbus_bus.embedded import server
from planbus_bus.embedded.home import Home

TOOLS = Path(__file__).with_name("tools.py")


@contextmanager
def scratch_home() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="planbus-bench-") as folder:
        os.environ.pop("NATS_URL", None)
        os.environ["PLANBUS_HOME"] = folder
        try:
            yield Path(folder)
        finally:
            # It outlives killed services for a moment, and would write to the folder as that is removed.
            if (home := Home(Path(folder))).config.exists():
                server.stop(home)


@contextmanager
def services(routers: int, executors: int) -> Iterator[list[subprocess.Popen[str]]]:
    """Routers first, then executors, all on default settings."""
    roles = [["router"]] * routers + [["executor", "--app", str(TOOLS)]] * executors
    command = [sys.executable, "-m", "planbus"]
    processes = [subprocess.Popen([*command, *role], stderr=subprocess.PIPE, text=True) for role in roles]
    try:
        for process in processes:
            assert process.stderr and any("ready" in line for line in process.stderr), (
                "a service did not start"
            )
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()
