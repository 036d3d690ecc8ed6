"""Every link leads somewhere, and the index leads to every page."""

import re

import pytest

from manual.pages import FENCE, PAGES, ROOT, text_of


def prose(path):
    return FENCE.sub("", path.read_text())


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(ROOT / page))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for path, anchor in links(page):
        target = (ROOT / page).parent / path if path else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_index_lists_every_page_once():
    listed = sorted(path for path, _ in links("docs/README.md"))
    assert listed == sorted(path.name for path in ROOT.glob("docs/*.md") if path.name != "README.md")


@pytest.mark.parametrize("page", PAGES)
def test_make_has_the_targets_that_a_page_names(page):
    named = re.findall(r"(?:`|^)make ([a-z][\w-]*)(?=`|$| +[#A-Z\[])", text_of(page), re.M)
    targets = " ".join(re.findall(r"^(\w[\w -]*):(?!=)", text_of("Makefile"), re.M)).split()
    assert set(named) <= set(targets)
