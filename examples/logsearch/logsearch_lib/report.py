"""The answer as data: every file's hits, summed up."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from .onset import MAX_CLAIMS, Claim, claim
from .queries import Query, grep_command
from .scan import Citation, Hits
from .sources import Sources
from .timeline import merge

MAX_CITATIONS = 10


def report(sources: Sources, tried: list[Query], outcomes: Mapping[str, Hits | str]) -> dict[str, Any]:
    """Sum up the last search tried. `outcomes` has each path's hits, or why there are none."""
    root = sources["root"]
    read = _read(root, outcomes)
    unread = [
        {"file": _name(root, it["path"]), "why": it["why"], "lines_read": 0} for it in sources["unread"]
    ]
    for path, hits in outcomes.items():
        why, lines = (hits, 0) if isinstance(hits, str) else (hits["unread"], hits["lines"])
        if why is not None:
            unread.append({"file": _name(root, path), "why": why, "lines_read": lines})
    firsts = _firsts(read)
    lasts = _in_order([(name, hits["last"]) for name, hits in read.items() if hits["last"]])
    last = max(reversed(lasts), key=lambda citation: citation["time"] or "", default=None)
    citations = firsts[: MAX_CITATIONS - 1]
    if last and last not in citations:
        citations.append(last)
    timeline = merge(hits["timeline"] for hits in read.values())
    total = sum(hits["count"] for hits in read.values())
    return {
        "root": root,
        "query": tried[-1],
        "found_nothing": tried[:-1] if total else tried,
        "check": grep_command(tried[-1]),
        "total": total,
        "complete": not unread,
        "first": firsts[0] if firsts else None,
        "last": last,
        "files": [_file(name, hits) for name, hits in read.items()],
        "timeline": [
            {
                "start": _iso(timeline["start"] + i * timeline["width"]),
                "seconds": timeline["width"],
                "count": n,
            }
            for i, n in enumerate(timeline["counts"])
        ],
        "undated": total - sum(timeline["counts"]),
        "zone": sources["files"][0]["clock"]["zone"],
        "citations": citations,
        "unread": unread,
        "skipped": [{"file": _name(root, it["path"]), "why": it["why"]} for it in sources["skipped"]],
        "skipped_count": sources["skipped_count"],
    }


def claims(sources: Sources, outcomes: Mapping[str, Hits | str]) -> list[Claim]:
    """The first match of each of the earliest sources. One with no time has nothing to claim."""
    read = _read(sources["root"], outcomes)
    dated = [it for it in _firsts(read) if it["time"]]
    return [claim(it, read[it["file"]]["assumed"]) for it in dated[:MAX_CLAIMS]]


def _read(root: str, outcomes: Mapping[str, Hits | str]) -> dict[str, Hits]:
    return {_name(root, path): hits for path, hits in outcomes.items() if not isinstance(hits, str)}


def _firsts(read: Mapping[str, Hits]) -> list[dict[str, Any]]:
    return _in_order([(name, hits["first"]) for name, hits in read.items() if hits["first"]])


def _name(root: str, path: str) -> str:
    return path if path == root else path.removeprefix(root).lstrip("/")


def _file(name: str, hits: Hits) -> dict[str, Any]:
    return {
        "file": name,
        "count": hits["count"],
        "lines": hits["lines"],
        "complete": hits["unread"] is None,
        "first": _iso(hits["first"]["time"]) if hits["first"] else None,
        "last": _iso(hits["last"]["time"]) if hits["last"] else None,
        "assumed": hits["assumed"],
    }


def _in_order(cited: list[tuple[str, Citation]]) -> list[dict[str, Any]]:
    """Earliest first, and those with no time at the end."""
    cited = sorted(cited, key=lambda pair: (pair[1]["time"] is None, pair[1]["time"] or 0))
    return [{"file": name, **citation, "time": _iso(citation["time"])} for name, citation in cited]


def _iso(time: float | None) -> str | None:
    if time is None:
        return None
    return f"{datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=time):%Y-%m-%dT%H:%M:%SZ}"
