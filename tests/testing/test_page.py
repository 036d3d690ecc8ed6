"""Runs the examples of docs/testing.md, but for those of evals, which tests/evals runs."""

import re

import pytest

from manual.pages import snippets

PAGE = "docs/testing.md"
EVALS = snippets(PAGE, "python", "## Evals")
CODE = "\n".join(code for code in snippets(PAGE, "python") if code not in EVALS)


@pytest.mark.parametrize("name", re.findall(r"^def (test_\w+)", CODE, re.MULTILINE))
def test_the_example_passes(name):
    names = {"__name__": "page"}
    exec(compile(CODE, PAGE, "exec"), names)
    names[name]()
