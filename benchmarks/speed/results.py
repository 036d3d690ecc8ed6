"""The file of results: for each row and workload, what each pass measured."""

import json
import math
import os
import platform
import re
import subprocess
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from common import Result

HERE = Path(__file__).resolve().parent
DEFAULT = HERE / "results.json"


@dataclass
class Results:
    passes: dict[str, Result] = field(default_factory=dict)
    cells: dict[str, dict[str, list[Result]]] = field(default_factory=dict)

    @classmethod
    def read(cls, *paths: Path) -> "Results":
        """Where files hold the same cell, the later file wins."""
        merged = cls()
        for path in paths:
            try:
                part = cls(**json.loads(path.read_text()))
            except (OSError, ValueError, TypeError) as error:
                raise SystemExit(
                    f"Cannot read results from {path}: {error}. `make bench` writes them."
                ) from None
            merged.passes |= part.passes
            for label, cells in part.cells.items():
                merged.cells.setdefault(label, {}).update(cells)
        return merged

    def write(self, path: Path) -> None:
        draft = path.with_name(f"{path.name}.new")
        draft.write_text(json.dumps(asdict(Results(self.used_passes(), self.cells)), indent=1) + "\n")
        draft.replace(path)

    def used_passes(self) -> dict[str, Result]:
        used = {each["pass"] for cells in self.cells.values() for taken in cells.values() for each in taken}
        return {name: facts for name, facts in self.passes.items() if name in used}

    def taken(self, label: str, workload: str) -> list[Result]:
        """One for each pass in which it did not fail."""
        return [each for each in self.cells.get(label, {}).get(workload, []) if "error" not in each]

    def values(self, label: str, workload: str) -> dict[str, float]:
        """By pass. A run that never finished took for ever."""
        return {each["pass"]: each["value"] or math.inf for each in self.taken(label, workload)}

    @property
    def tiny(self) -> bool:
        return any(facts["tiny"] for facts in self.used_passes().values())

    def begin_pass(self, versions: list[str], *, tiny: bool) -> str:
        name = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
        cores = len(os.sched_getaffinity(0))
        self.passes[name] = {
            "tiny": tiny,
            "commit": _commit(),
            "machine": f"{cores} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB",
            "versions": [f"Python {platform.python_version()}", *versions],
        }
        return name


def _commit() -> str:
    """The results of an earlier pass are no change to the code."""
    changed = said("git", "-C", HERE, "status", "--porcelain", "-uno", "--", ":/", ":!results.json")
    return said("git", "-C", HERE, "describe", "--always") + "-dirty" * bool(changed)


def said(*argv: Any) -> str:
    try:
        return subprocess.run(argv, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
