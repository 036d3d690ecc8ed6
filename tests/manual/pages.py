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


def section(page, heading):
    """The text under a heading such as "## Limits", with its subsections. For the title, the opening."""
    text = text_of(page)
    # A comment in a snippet looks like a heading.
    prose = FENCE.sub(lambda fence: " " * len(fence[0]), text)
    found = list(re.finditer(rf"^{re.escape(heading)}\n", prose, re.M))
    assert len(found) == 1, f'{page} has {len(found)} headings "{heading}"'
    start, level = found[0].end(), max(heading.index(" "), 2)
    following = re.compile(rf"^#{{1,{level}}} ", re.M).search(prose, start)
    return text[start : following.start() if following else None]


def snippets(page, language, heading=None):
    """The snippets of a page, or of one `section` of it."""
    text = section(page, heading) if heading else text_of(page)
    return [code for found, code in FENCE.findall(text) if found == language]


def every_snippet(language):
    return [
        pytest.param(code, id=f"{page}-{number}")
        for page in PAGES
        for number, code in enumerate(snippets(page, language), 1)
    ]


def rows(page, heading):
    """The cells of every table under a heading, subheadings included, without the tables' heads."""
    bodies = re.findall(r"^\|-.*\n((?:\|.*\n?)+)", section(page, heading), re.M)
    lines = [line for body in bodies for line in body.splitlines()]
    return [[cell.strip() for cell in line[1:-1].split("|")] for line in lines]


def names(text):
    return re.findall(r"`(\w+)`", text)
