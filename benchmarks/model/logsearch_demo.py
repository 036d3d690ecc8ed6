"""Have a model search logs with the logsearch example's tools, and check what it did.

python benchmarks/model/logsearch_demo.py MODEL
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/logsearch"
GOAL = 'Give the hits for "connection refused" in every log.'
# What `zgrep -c -i` counts in the sample's logs, in the order of their paths.
COUNTS = [28, 5, 6, 0, 9, 7]


def shortcoming(status, answer):
    if status != "succeeded":
        return "The run did not succeed."
    counts = (
        [hits.get("count") for hits in answer if isinstance(hits, dict)] if isinstance(answer, list) else []
    )
    return None if counts == COUNTS else f"The answer's counts are {counts}, and should be {COUNTS}."


def main(model):
    command = [sys.executable, "-m", "planbus", "run", GOAL, "--json", "--input", "root=sample"]
    command += [
        "--app",
        EXAMPLE / "app.py",
        "--model",
        model,
        "--instructions",
        EXAMPLE / "instructions.yaml",
    ]
    with tempfile.TemporaryDirectory() as folder:
        own = {name: value for name, value in os.environ.items() if name != "NATS_URL"}
        own["PLANBUS_HOME"] = folder
        done = subprocess.run(
            command, cwd=EXAMPLE, env=own, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, timeout=3_600
        )
    report = json.loads(done.stdout or "{}")
    fault = shortcoming(report.get("status"), report.get("answer"))
    print(f"Goal: {GOAL}\nCost: {report.get('cost')}\n{fault or f'The counts are right: {COUNTS}.'}")
    return 1 if fault else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
