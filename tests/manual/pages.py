"""The manual's pages, and their snippets and tables."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "CONTRIBUTING.md", "docs/*.md", "examples/*/README.md")
    for path in ROOT.glob(pattern)
)
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.S | re.M)


def text_of(page):
    return (ROOT / page).read_text()


def snippets(page, language):
    return [code for found, code in FENCE.findall(text_of(page)) if found == language]


def every_snippet(language):
    return [
        pytest.param(code, id=f"{page}-{number}")
        for page in PAGES
        for number, code in enumerate(snippets(page, language), 1)
    ]


def rows(page, heading):
    """The cells of every table under a heading, subheadings included, without the tables' heads."""
    level = heading.split()[0]
    section = re.split(rf"\n#{{1,{len(level)}}} ", text_of(page).split(f"{heading}\n")[1])[0]
    bodies = re.findall(r"^\|-.*\n((?:\|.*\n?)+)", section, re.M)
    lines = [line for body in bodies for line in body.splitlines()]
    return [[cell.strip() for cell in line[1:-1].split("|")] for line in lines]


def names(text):
    return re.findall(r"`(\w+)`", text)
