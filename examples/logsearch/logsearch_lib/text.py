"""The answer as text for a person. It says nothing that the answer's data does not."""

from collections.abc import Iterator
from typing import Any

from .names import printable
from .queries import describe

MAX_ROWS = 15
_BAR = 40
# Seconds, name, and how much of a time is worth showing at that scale.
_UNITS = [(86_400, "day", 10), (3600, "hour", 16), (60, "minute", 16), (1, "second", 19)]


def render(answer: dict[str, Any]) -> str:
    sections = [_summary, _unread, _start, _files, _timeline, _citations, _notes]
    return "\n\n".join(text for section in sections if (text := "\n".join(section(answer))))


def _summary(answer: dict[str, Any]) -> Iterator[str]:
    files, whole = answer["files"], answer["complete"]
    searched = f"{_number(len(files), 'file')} ({_number(sum(file['lines'] for file in files), 'line')})"
    if not answer["total"]:
        yield f"Nothing found in {'' if whole else 'what could be read of '}{searched}. No line holds:"
        yield from (f"  {describe(query)}" for query in answer["found_nothing"])
        return
    no_line = "No line" if whole else "No line that could be read"
    for query in answer["found_nothing"]:
        yield f"{no_line} holds {describe(query)}, so the search was widened."
    yield (
        f"{'Found' if whole else 'Found at least'} {_number(answer['total'], 'line')} with "
        f"{describe(answer['query'])}, in {sum(file['count'] > 0 for file in files):,} of {searched}."
    )
    for label, citation in (("First:", answer["first"]), ("Last:", answer["last"])):
        when = f"{_time(citation['time'])} UTC, " if citation["time"] else ""
        yield f"{label:6} {when}{citation['file']}:{citation['line']}"


def _unread(answer: dict[str, Any]) -> Iterator[str]:
    if answer["unread"]:
        yield "The count is incomplete. These could not be read in full:"
        rows = [
            f"{it['file']}: {printable(it['why'])}; {_number(it['lines_read'], 'line')} read"
            for it in answer["unread"]
        ]
        yield from _capped(rows, len(rows))


def _start(answer: dict[str, Any]) -> Iterator[str]:
    if not (start := answer["start"]):
        return
    yield f"It began at {_time(start['time'])} UTC: {start['reason']}."
    if start["against"]:
        for side in ("for", "against"):
            yield f"{side.capitalize()}:"
            rows = [f"{it['file']}:{it['line']}, {_offset(it['seconds_after'])}" for it in start[side]]
            yield from _capped(rows, len(rows))


def _offset(seconds: int) -> str:
    if not seconds:
        return "at that time"
    size, unit, _ = next((entry for entry in _UNITS if abs(seconds) >= 2 * entry[0]), _UNITS[-1])
    return f"{_number(round(abs(seconds) / size), unit)} {'later' if seconds > 0 else 'earlier'}"


def _files(answer: dict[str, Any]) -> Iterator[str]:
    files = sorted((file for file in answer["files"] if file["count"]), key=lambda file: -file["count"])
    if files:
        yield f"By file, in {answer['root']}"
        counts = [f"{file['count']:,}{'' if file['complete'] else '+'}" for file in files]
        digits, width = max(map(len, counts)), max(len(file["file"]) for file in files[:MAX_ROWS])
        rows = [
            f"{count:>{digits}}  {file['file']:{width}}  "
            + (f"{_time(file['first'])} to {_time(file['last'])}" if file["first"] else "no timestamps")
            for count, file in zip(counts, files, strict=True)
        ]
        yield from _capped(rows, len(rows))


def _timeline(answer: dict[str, Any]) -> Iterator[str]:
    if buckets := answer["timeline"]:
        seconds, peak = buckets[0]["seconds"], max(bucket["count"] for bucket in buckets)
        size, unit, shown = next(entry for entry in _UNITS if seconds >= entry[0])
        yield f"Timeline (UTC, {_number(seconds // size, unit)} a row)"
        for bucket in buckets:
            bar = "#" * -(-bucket["count"] * _BAR // peak)
            count = f"{bucket['count']:,}".rjust(len(f"{peak:,}"))
            yield f"  {_time(bucket['start'])[:shown]}  {count}  {bar}".rstrip()


def _citations(answer: dict[str, Any]) -> Iterator[str]:
    if answer["citations"]:
        yield "Where it first appears in each file, and where it was last seen"
        yield from (f"  {it['file']}:{it['line']}: {it['text']}" for it in answer["citations"])


def _notes(answer: dict[str, Any]) -> Iterator[str]:
    assumed = {gap for file in answer["files"] for gap in file["assumed"]}
    if "zone" in assumed:
        yield f"Times that name no zone were read as {answer['zone']}; --input zone=NAME changes that."
    if "year" in assumed:
        yield "Syslog times have no year: it was inferred from the files' dates and the other logs."
    if answer["undated"]:
        yield f"Not in the timeline, for want of a timestamp: {_number(answer['undated'], 'line')}."
    if not all(term.isascii() for term in answer["query"]["terms"]):
        yield "Letters beyond ASCII match in Unicode files only, not in Latin-1 or other legacy encodings."
    yield f"Case is ignored. To check a file's count: {printable(answer['check'])}"
    yield "For a file compressed with xz or bzip2, put that command in place of gzip."
    if answer["skipped"]:
        yield "Skipped:"
        yield from _capped(
            [f"{it['file']}: {it['why']}" for it in answer["skipped"]], answer["skipped_count"]
        )


def _capped(rows: list[str], total: int) -> Iterator[str]:
    yield from (f"  {row}" for row in rows[:MAX_ROWS])
    if total > MAX_ROWS:
        yield f"  and {total - MAX_ROWS:,} more (see --json)"


def _number(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _time(iso: str) -> str:
    return iso.replace("T", " ").removesuffix("Z")
