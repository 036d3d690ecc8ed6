"""Runs the examples of docs/testing.md."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "testing.md"
CODE = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))


@pytest.mark.parametrize("name", re.findall(r"^def (test_\w+)", CODE, re.MULTILINE))
def test_the_example_passes(name):
    names = {"__name__": "page"}
    exec(compile(CODE, str(PAGE), "exec"), names)
    names[name]()
