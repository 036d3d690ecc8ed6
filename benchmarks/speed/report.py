"""Print the tables for files of results, or write them and the chart into a page."""

import argparse
from pathlib import Path

import tables
from chart import svg
from results import DEFAULT, Results

BEGIN, END = "<!-- Written by `make bench-page`, from here -->", "<!-- to here. -->"
_SECTIONS = {
    "Against the best durable peer": tables.against_peers,
    "Every system and setting": tables.every_system,
    "What a step costs": tables.cost_per_step,
    "Latency at half load": tables.latency,
    "The world": tables.world,
    "Growth": tables.growth,
    "An empty store and a full one": tables.full_store,
    "Idling and starting": tables.footprint,
    "Cells that failed": tables.failures,
    "Hardware and versions": tables.passes,
}


def markdown(results: Results, chart: str | None = None) -> str:
    blocks = ["**These runs were tiny. Their figures and verdicts mean nothing.**"] if results.tiny else []
    if chart:
        blocks.append(f"![planbus beside its durable peers]({chart})")
    for title, table in _SECTIONS.items():
        head, *rows = table(results)
        if rows:
            lines = ["| " + " | ".join(row) + " |" for row in (head, *rows)]
            blocks += [f"## {title}", "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])]
    return "\n\n".join(blocks)


def write_page(results: Results, page: Path) -> None:
    """The chart goes beside the page, under its name."""
    before, _, rest = (page.read_text() if page.is_file() else "").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise SystemExit(f"{page} has no place for the tables. It needs these lines:\n{BEGIN}\n{END}")
    chart = page.with_suffix(".svg")
    text = f"{before}{BEGIN}\n\n{markdown(results, chart.name)}\n\n{END}{after}"
    chart.write_text(svg(results))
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
