"""Print the tables for files of results, or write them and the chart into a page."""

import argparse
from pathlib import Path

import tables
from chart import svg
from results import DEFAULT, Results

_TINY = "**These runs were tiny. Their figures mean nothing.**"
_TABLES = {
    "every system": tables.every_system,
    "times as fast": tables.against_peers,
    "chat": tables.chat,
    "cost of a step": tables.cost_per_step,
    "one namespace": tables.namespace,
    "idling and starting": tables.footprint,
    "failed cells": tables.failures,
    "hardware and versions": tables.passes,
}


def _table(results: Results, name: str) -> str:
    head, *rows = _TABLES[name](results)
    lines = ["| " + " | ".join(row) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]]) if rows else ""


def markdown(results: Results) -> str:
    blocks = [f"## {name}\n\n{table}" for name in _TABLES if (table := _table(results, name))]
    return "\n\n".join([_TINY, *blocks] if results.tiny else blocks)


def write_page(results: Results, page: Path) -> None:
    """Each table goes between its two marks. The chart goes beside the page, under its name."""
    if results.tiny:
        raise SystemExit("These runs were tiny, so their figures mean nothing. Take them with `make bench`.")
    text = page.read_text() if page.is_file() else ""
    for name in _TABLES:
        begin, end = f"<!-- make bench-page: {name} -->", "<!-- end -->"
        before, _, rest = text.partition(begin)
        _, found, after = rest.partition(end)
        if not found:
            raise SystemExit(f"{page} has no place for a table. It needs these lines:\n{begin}\n{end}")
        text = before + "\n\n".join(filter(None, [begin, _table(results, name), end])) + after
    page.with_suffix(".svg").write_text(svg(results))
    page.write_text(text)


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument(
        "files", nargs="*", type=Path, default=[DEFAULT], help="of one cell, the last file's counts"
    )
    cli.add_argument("--page", type=Path, help="the page to write into")
    cli.add_argument("--merged", type=Path, help="also write the files as one")
    args = cli.parse_args()
    results = Results.read(*args.files)
    if args.merged:
        results.write(args.merged)
    if args.page:
        write_page(results, args.page)
    else:
        print(markdown(results))


if __name__ == "__main__":
    main()
