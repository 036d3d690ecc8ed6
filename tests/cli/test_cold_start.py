"""Most of a cold start is spent on imports."""

from pathlib import Path

import pytest

from cli.harness import plan, planbus, step

APP = """
from planbus import App

app = App()

@app.tool(effect="read")
def one() -> int:
    return 1
"""


@pytest.mark.slow
def test_a_plain_run_imports_no_library_that_it_has_no_use_for():
    Path("app.py").write_text(APP)
    done = planbus("run", "--app", "app.py", *plan(step("a", "one")), PYTHONPROFILEIMPORTTIME="1")
    lines = [line for line in done.stderr.splitlines() if line.startswith("import time:")]
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert {"nats", "pydantic"} <= packages
    slow = {
        "pydantic_ai",
        "openai",
        "httpx",
        "mcp",
        "opentelemetry",
        "starlette",
        "uvicorn",
        "rich",
    }
    assert not packages & slow
