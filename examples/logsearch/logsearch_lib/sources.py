"""Which files under a folder are logs."""

import os
import re
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing

from typing_extensions import TypedDict

from .names import escape, printable, why
from .reading import read_blocks, read_tail
from .stamps import Clock, Stamps, zone_named

# Each file costs a call per search, and a run's calls are limited.
MAX_FILES = 10_000
MAX_SKIPPED = 200
_SAMPLE = 8 << 10
_DAY = 86_400
_YEAR_2001 = 1e9
_NOT_TEXT = re.compile(rb"\0+|[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_GIT = {".git", ".gitattributes", ".gitignore"}
_ARCHIVES = {b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}


class Source(TypedDict):
    path: str
    clock: Clock


class Skipped(TypedDict):
    path: str
    why: str


class Sources(TypedDict):
    root: str
    files: list[Source]
    skipped: list[Skipped]
    """The first MAX_SKIPPED of the `skipped_count` entries that are not logs."""
    skipped_count: int
    unread: list[Skipped]
    """Folders that may hold logs but could not be listed."""


def find(root: str, zone: str = "UTC", cancelled: Callable[[], bool] = lambda: False) -> Sources:
    """List the logs under `root`. Raises OSError, with the cause and the fix, if there are none."""
    zone_named(zone)
    root = os.path.expanduser(root)
    if not os.path.exists(root):
        raise OSError(f'cannot find "{printable(root)}". Name a log file, or a folder that holds some')
    found = Sources(root=escape(root), files=[], skipped=[], skipped_count=0, unread=[])
    newest = (0.0, 0.0)
    for path, reason in _walk(root, found["unread"]):
        if cancelled():
            raise OSError("cancelled")
        if reason := reason or _why_not_a_log(path):
            found["skipped_count"] += 1
            if len(found["skipped"]) < MAX_SKIPPED:
                found["skipped"].append(Skipped(path=escape(path), why=reason))
            continue
        if len(found["files"]) == MAX_FILES:
            raise OSError(f'"{found["root"]}" holds over {MAX_FILES:,} files. Name a folder inside it')
        modified, last_entry = _times(path, zone)
        newest = max(newest, (last_entry, modified))
        # Two days allow for a wrong zone or clock.
        found["files"].append(Source(path=escape(path), clock=Clock(zone=zone, latest=modified + 2 * _DAY)))
    if not found["files"]:
        others = "".join(f"; {it['path']}: {it['why']}" for it in (found["unread"] + found["skipped"])[:5])
        raise OSError(f'there are no logs in "{found["root"]}"{others}. Name a folder that holds some')
    _allow_for_copying(found["files"], *newest)
    found["files"].sort(key=lambda source: source["path"])
    return found


def _allow_for_copying(files: list[Source], last_entry: float, modified: float) -> None:
    """If the newest entry is much older than its file, the files are copies and their times say little.

    A date with no year then gets the year that puts it nearest to that entry.
    """
    if last_entry and modified - last_entry > 2 * _DAY:
        for source in files:
            source["clock"]["latest"] = min(source["clock"]["latest"], last_entry + 183 * _DAY)


def _walk(root: str, unread: list[Skipped]) -> Iterator[tuple[str, str | None]]:
    """Yield each entry but the folders, with a reason if it must not be opened."""
    seen: dict[tuple[int, int], str] = {}
    # Links wait for the rest, so that a file is cited by its real name.
    paths, links = deque([root]), deque[str]()
    while paths or links:
        path = (paths or links).popleft()
        try:
            info = os.stat(path)
        except PermissionError as error:
            unread.append(Skipped(path=escape(path), why=why(error)))
            continue
        except OSError as error:
            yield path, "a link that leads nowhere" if os.path.islink(path) else why(error)
            continue
        if (first := seen.setdefault((info.st_dev, info.st_ino), path)) != path:
            yield path, f"the same as {escape(first)}"
        elif path != root and os.path.basename(path) in _GIT:
            yield path, "belongs to git"
        elif stat.S_ISDIR(info.st_mode):
            try:
                names = sorted(os.listdir(path))
            except OSError as error:
                unread.append(Skipped(path=escape(path), why=why(error)))
                continue
            for child in (os.path.join(path, name) for name in names):
                (links if os.path.islink(child) else paths).append(child)
        elif not stat.S_ISREG(info.st_mode):
            yield path, "a pipe, socket or device"
        else:
            yield path, None if info.st_size else "empty"


def _why_not_a_log(path: str) -> str | None:
    try:
        with closing(read_blocks(path, _SAMPLE)) as blocks:
            sample = next(blocks, b"")
        if sample and not sample.strip(b"\0"):
            # Rotating a log by truncating it leaves a hole at its start.
            sample = read_tail(path, _SAMPLE) or sample
    except OSError:
        return None  # The search will fail on it too, and the answer will say so.
    if kind := _ARCHIVES.get(sample[:4]):
        return f"a {kind} archive: unpack it first"
    # A crash can leave a few NULs in a log, but not more than it has lines.
    if b"\0" in sample and len(_NOT_TEXT.findall(sample)) > sample.count(b"\n"):
        return "binary"
    return None


def _times(path: str, zone: str) -> tuple[float, float]:
    """When the file was modified, and the time of its last entry if that has a year (else 0)."""
    try:
        modified, tail = os.path.getmtime(path), read_tail(path, _SAMPLE)
    except OSError:
        modified, tail = 0.0, b""
    if not _YEAR_2001 < modified < time.time():  # Some archivers write 1970 or 1980 for every file.
        modified = time.time()
    stamps = Stamps(Clock(zone=zone, latest=modified))
    last = next(filter(None, map(stamps.time_of, reversed(tail.split(b"\n")))), 0.0)
    return modified, 0.0 if "year" in stamps.assumed else last
