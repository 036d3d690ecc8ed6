"""Services with flags of their own, and what they use. That is read from /proc, so this needs Linux."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

APP = str(Path(__file__).with_name("operation_app.py"))
PLANBUS = [sys.executable, "-m", "planbus"]
_READY_SECONDS = 180


class Fleet:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._logs: dict[subprocess.Popen[bytes], Path] = {}

    def start(
        self, *arguments: str, count: int = 1, env: dict[str, str] | None = None
    ) -> list[subprocess.Popen[bytes]]:
        """Returns once they are ready."""
        started = []
        for _ in range(count):
            with (log := self._home / f"service-{len(self._logs)}.log").open("w") as errors:
                started.append(
                    subprocess.Popen([*PLANBUS, *arguments], stderr=errors, env=os.environ | (env or {}))
                )
            self._logs[started[-1]] = log
        give_up = time.monotonic() + _READY_SECONDS
        for process in started:
            while "is ready" not in (said := self._logs[process].read_text()):
                if process.poll() is not None or time.monotonic() > give_up:
                    raise SystemExit(f"`planbus {arguments[0]}` did not start: {said}")
                time.sleep(0.05)
        return started

    def router(self, count: int = 1, **policy: Any) -> list[subprocess.Popen[bytes]]:
        (path := self._home / "policy.json").write_text(json.dumps(policy))
        return self.start("router", "--policy", str(path), count=count)

    def server(self) -> int:
        """The process id of the embedded server of this home."""
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                command = (folder / "cmdline").read_text()
                if (folder / "comm").read_text().startswith("nats-server") and str(self._home) in command:
                    return int(folder.name)
        raise SystemExit("The embedded server is not running.")

    def pids(self) -> list[int]:
        return [process.pid for process in self._logs if process.poll() is None]

    def complaints(self) -> list[str]:
        lines = (line for log in self._logs.values() for line in log.read_text().splitlines())
        return [line for line in lines if "is ready" not in line]

    def kill(self, processes: list[subprocess.Popen[bytes]] | None = None) -> None:
        for process in self._logs if processes is None else processes:
            process.kill()
            process.wait()


@contextmanager
def fleet(home: Path) -> Iterator[Fleet]:
    services = Fleet(home)
    try:
        yield services
    finally:
        services.kill()


def megabytes(pid: int, *, peak: bool = False) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:" if peak else "VmRSS:")[1].split()[0]) * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def chain(*tools: str, n: int = 0) -> dict[str, Any]:
    """Each of these tools adds one."""
    steps = [
        {"id": f"s{i}", "tool": tool, "args": {"n": f"${{s{i - 1}}}" if i else n}}
        for i, tool in enumerate(tools)
    ]
    return {"steps": steps, "answer": f"${{s{len(tools) - 1}}}"}


def verdict(bars: dict[str, bool]) -> int:
    for bar, met in bars.items():
        print(f"{'met' if met else 'MISSED'}: {bar}")
    return int(not all(bars.values()))
