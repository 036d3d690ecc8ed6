"""Logging as a command sets it up, in this process."""

import logging

from planbus.cli import logs


def log_everything(monkeypatch):
    """To stderr, until the test ends. Call it in the test, once pytest has added its own handlers."""
    monkeypatch.setattr(logs._handler, "formatter", logs.LogFormatter())
    monkeypatch.setattr(logging.root, "handlers", [logs._handler])
    monkeypatch.setattr(logging.Logger, "isEnabledFor", lambda *_: True)
