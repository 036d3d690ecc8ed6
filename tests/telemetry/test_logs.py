import json
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest

import planbus
from planbus.cli.logs import start_logging
from planbus.telemetry import names
from planbus.telemetry.logs import LogContext, log_context, log_exception
from planbus.testing import simulate
from support.logs import log_everything

HOSTILE = "x\n2026-01-01 ERROR forged\r\x1b[2K\u2028\x85y"


def record(message):
    return logging.LogRecord("shop", logging.WARNING, "", 0, message, None, None)


def test_no_text_starts_a_line_or_poses_as_an_id():
    with log_context(LogContext("executor", 'r] role="x', "t", HOSTILE)):
        text = planbus.LogFormatter(timed=False).format(record(HOSTILE))
        line = planbus.LogFormatter(json=True).format(record(HOSTILE))
    first, second = text.splitlines()
    assert first.startswith('WARNING [role=executor run_id="r] role=\\"x" trace_id=t step="x\\n')
    assert second.startswith("  | 2026") and second.isprintable()
    assert line.isprintable() and json.loads(line)["message"] == HOSTILE


@pytest.mark.parametrize("asked", [False, True])
def test_a_traceback_has_its_messages_only_when_content_is_asked_for(caplog, monkeypatch, asked):
    monkeypatch.setenv(names.CONTENT_VARIABLE, str(asked))
    argument = "order 17"
    try:
        try:
            raise KeyError(argument)
        except KeyError as error:
            raise ExceptionGroup(argument, [ValueError(argument)]) from error
    except ExceptionGroup as group:
        log_exception(logging.getLogger("shop"), group, "It raised.")
    assert all(part in caplog.text for part in ("KeyError", "ValueError", "test_logs.py"))
    assert (argument in caplog.text) == asked


@pytest.mark.parametrize("variable", ["PLANBUS_LOG_FORMAT", "PLANBUS_LOG_LEVEL"])
def test_a_wrong_setting_names_the_right_ones(monkeypatch, variable):
    monkeypatch.setenv(variable, "loud")
    with pytest.raises(planbus.PlanbusError, match=f"{variable} is 'loud'. Use one of"):
        start_logging(verbose=False)


@pytest.mark.slow
async def test_no_level_shows_a_prompt(monkeypatch, capsys):
    pytest.importorskip("pydantic_ai")
    from planbus.models.calling import Model
    from planbus.models.chat import Prompt
    from planbus_schemas.intents import Message
    from support.model_server import ModelServer

    log_everything(monkeypatch)
    with ModelServer("yes") as server:
        name = f"anthropic:claude-any,url={server.url}"
        await Model(name).ask(Prompt("Be brief.", [Message("user", "Is order 987654 paid?")]))
    logging.getLogger("shop").debug("Its own line")
    assert "987654" in server.requests[0].text
    logged = capsys.readouterr().err
    assert "987654" not in logged and "Its own line" in logged


@pytest.mark.slow
def test_a_service_that_logs_json_writes_nothing_else(tmp_path):
    (tmp_path / "app.py").write_text(
        "import logging, warnings, planbus\n"
        "app = planbus.App()\n"
        "warnings.warn('old')\n"
        "logging.getLogger('shop').warning('loading')\n"
    )
    command = [sys.executable, "-m", "planbus", "executor", "--app", "app.py", "--log-format", "json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    old, loading, last = map(json.loads, done.stderr.splitlines())
    assert "UserWarning: old" in old["message"] and loading["message"] == "loading"
    assert (done.returncode, last["level"]) == (2, "ERROR") and "has no tools" in last["message"]


def test_the_snippets_of_the_manual_run(monkeypatch):
    monkeypatch.setattr(logging.getLogger("shop"), "handlers", [])
    page = (Path(__file__).parents[2] / "docs/telemetry.md").read_text()
    traced, _, secret = spaces = [{} for _ in range(3)]
    for code, space in zip(re.findall(r"```python\n(.*?)```", page, re.S), spaces, strict=True):
        exec(code, space)

    def calling(tool, **args):
        return {"steps": [{"id": "a", "tool": tool, "args": args}], "answer": "${a}"}

    with simulate(traced["app"], plan=calling("find_order", order=1)) as run:
        assert run.answer == 40
    with simulate(secret["app"], plan=calling("deploy", host="alpha", token="alpha")) as run:
        assert run.approve().answer == "deployed to alpha with 5 characters"
        assert "deployed to *** with" in run.transcript
