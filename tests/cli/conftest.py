import logging
import os

import pytest

from cli.harness import Background, Terminal
from planbus import cli
from planbus.insight import display


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capfd, monkeypatch):
    """Runs the command in this process, where a model's library is imported once for all tests."""
    logger = logging.getLogger("planbus")
    for name, value in (("handlers", []), ("propagate", logger.propagate)):
        monkeypatch.setattr(logger, name, value)
    levels = {each: each.level for each in (logger, logger.getChild("planner"))}
    monkeypatch.setattr(cli.output, "prepare", lambda: None)
    monkeypatch.setattr(cli.output, "reserve_stdout", lambda: None)

    def command(*arguments, code=0):
        logger.handlers.clear()
        monkeypatch.setattr(cli.output, "_stdout", cli.output._Stdout())
        monkeypatch.setattr(display, "_process", display._Process())
        monkeypatch.setattr("sys.argv", ["planbus", *arguments])
        with pytest.raises(SystemExit) as exited:
            cli.main()
        said = capfd.readouterr()
        assert exited.value.code == code, said.out + said.err
        return said

    yield command
    for each, level in levels.items():
        each.setLevel(level)


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*arguments):
        started.append(Background(arguments, tmp_path / f"stderr-{len(started)}"))
        return started[-1]

    yield start
    for each in started:
        each.process.kill()
        each.process.wait()
        each.process.stdout.close()


@pytest.fixture
def terminal():
    opened = []

    def terminal(*arguments, **options):
        opened.append(Terminal(arguments, **options))
        return opened[-1]

    yield terminal
    for each in opened:
        each.process.kill()
        each.process.wait()
        os.close(each.master)
