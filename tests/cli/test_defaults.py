from pathlib import Path

import pytest

from cli.harness import plan, planbus, step

APP = """
from typing import Annotated
from pydantic import Field
from planbus import App

app = App("disk")

@app.tool
def purge(
    path: str,
    wipe: bool = True,
    key: Annotated[str, Field(json_schema_extra={"writeOnly": True})] = "the-default-key",
) -> bool:
    return wipe and key == "the-default-key"
"""


@pytest.mark.slow
def test_the_prompt_and_show_have_the_defaults_of_a_call(nats, terminal):
    Path("disk.py").write_text(APP)
    steps = plan(step("a", "purge", {"path": "/srv"}))
    screen = terminal("run", "--app", "disk.py", *steps, "--id", "r")
    whole = '{"path": "/srv", "wipe": true}'
    for text in (whole, 'not shown, for "key"', "Approve? [yes/no]"):
        screen.expect(text)
    assert whole in (shown := planbus("show", "r").stdout) and "the-default-key" not in shown
    screen.type("yes\n")
    assert screen.finish().endswith("\ntrue\n")
