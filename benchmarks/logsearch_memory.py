"""Peak memory and time of the logsearch example, through the real command, on a small log and a large one.

python benchmarks/logsearch_memory.py [LINES]...
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

APP = Path(__file__).resolve().parents[1] / "examples" / "logsearch" / "app.py"
PLANBUS = Path(sys.executable).with_name("planbus")
RARE = 1000


def write_log(path: Path, lines: int) -> None:
    """Every line holds "request", and one in RARE holds "connection refused"."""
    start = datetime(2025, 3, 11)
    with path.open("w") as log:
        for n in range(lines):
            stamp = (start + timedelta(milliseconds=50 * n)).isoformat(timespec="milliseconds")
            outcome = "failed: connection refused" if n % RARE == 0 else f"served in {n % 97} ms"
            log.write(f"{stamp}Z api[{n % 8}] request {n} for /orders/{n % 5003} {outcome}\n")


def measure(log: Path, phrase: str) -> tuple[int, float, float]:
    """The count of matches, the peak MiB of the command's largest process, and its seconds."""
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile() as out:
        env = {name: value for name, value in os.environ.items() if name != "NATS_URL"}
        command = [str(PLANBUS), "run", f'"{phrase}"', "--app", str(APP), "--input", f"root={log}", "--json"]
        began = time.perf_counter()
        with tempfile.TemporaryFile() as err:
            process = subprocess.Popen(command, env=env | {"PLANBUS_HOME": home}, stdout=out, stderr=err)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - began
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode:
                err.seek(0)
                sys.exit(f"planbus exited with {process.returncode}:\n{err.read().decode()}")
        out.seek(0)
        mebibytes = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
        return json.load(out)["answer"]["total"], mebibytes, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lines", nargs="*", type=int, default=[50_000, 5_000_000])
    sizes = parser.parse_args().lines
    print(f"{'lines':>10} {'file MiB':>9} {'matches':>10} {'peak RSS MiB':>13} {'seconds':>8}")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "api.log"
        for lines in sizes:
            write_log(log, lines)
            size = log.stat().st_size / (1 << 20)
            for phrase, expected in (("connection refused", len(range(0, lines, RARE))), ("request", lines)):
                matches, peak, seconds = measure(log, phrase)
                if matches != expected:
                    sys.exit(f'"{phrase}" is on {expected:,} lines, but the answer says {matches:,}')
                print(f"{lines:>10,} {size:>9.0f} {matches:>10,} {peak:>13.1f} {seconds:>8.1f}", flush=True)


if __name__ == "__main__":
    main()
