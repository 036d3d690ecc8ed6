"""Log lines, in text or JSON, that say which role, run and trace they belong to."""

import json
import logging
import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from planbus.common.redact import Redactor, keys_in
from planbus.common.text import printable
from planbus.plans.secrets import Mask
from planbus.telemetry.providers import captures_content
from planbus_schemas.messages import Call

_MAX_LENGTH = 16_000
_MAX_CAUSES = 10


@dataclass
class LogContext:
    """The request that the current code is serving."""

    role: str
    run_id: str | None
    trace_id: str
    step: str | None = None
    #: Called only once there is text to redact.
    secrets: Callable[[], Mask] | None = None

    @cached_property
    def mask(self) -> Mask:
        return self.secrets() if self.secrets else Mask()

    @cached_property
    def env_keys(self) -> Redactor:
        return keys_in(os.environ)

    def redact(self, text: str, limit: int | None = None) -> str:
        return self.env_keys.text(self.mask.text(text, limit) if self.secrets else text, limit)


def call_log_context(run_id: str | None, trace_id: str, call: Call, schema: Any) -> LogContext:
    """`schema` is that of the tool's arguments."""
    return LogContext(
        "executor", run_id, trace_id, call.step, lambda: Mask.of(schema, call.args, call.secrets)
    )


LOG_CONTEXT: ContextVar[LogContext | None] = ContextVar("log_context", default=None)


@cache
def redact_log_records() -> None:
    """Removes secrets from every record that is logged while a request is served, for all handlers."""
    usual = logging.getLogRecordFactory()

    def redacted(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = usual(*args, **kwargs)
        if (context := LOG_CONTEXT.get()) and (current_mask() or context.env_keys):
            # A record that cannot be formatted is for its handler to report.
            with suppress(Exception):
                _redact(record, context)
        return record

    logging.setLogRecordFactory(redacted)


def _redact(record: logging.LogRecord, context: LogContext) -> None:
    """A record with no secret keeps its arguments and its exception, which a handler may want to use."""
    if record.exc_info and record.exc_info[1]:
        failure = "".join(traceback.format_exception(record.exc_info[1])).strip()
        if (shown := context.redact(failure)) != failure:
            record.exc_info, record.exc_text = None, shown
    if (shown := context.redact(message := record.getMessage())) != message:
        record.msg, record.args = shown, ()


@contextmanager
def log_context(context: LogContext) -> Iterator[None]:
    redact_log_records()
    token = LOG_CONTEXT.set(context)
    try:
        yield
    finally:
        LOG_CONTEXT.reset(token)


#: Set while planbus calls the SDK of a model or of MCP. Those log and trace entire messages, and addresses
#: with keys in them, and planbus reports their failures itself.
IN_SDK: ContextVar[bool] = ContextVar("in_sdk", default=False)


@contextmanager
def in_sdk() -> Iterator[None]:
    token = IN_SDK.set(True)
    try:
        yield
    finally:
        IN_SDK.reset(token)


def current_mask() -> Mask | None:
    """The secrets of the current request."""
    context = LOG_CONTEXT.get()
    return context.mask if context and context.secrets else None


def redact_text(text: str, limit: int = _MAX_LENGTH) -> str:
    """The start of the text, without the current request's secrets and the keys in the environment."""
    context = LOG_CONTEXT.get()
    return context.redact(text, limit) if context else keys_in(os.environ).text(text, limit)


def _redact_end(text: str) -> str:
    """Redacts the end of the text, which is the most useful part of a traceback."""
    return redact_text(text[-4 * _MAX_LENGTH :], 5 * _MAX_LENGTH)[-_MAX_LENGTH:]


def _ids() -> dict[str, str]:
    context = LOG_CONTEXT.get()
    return {name: getattr(context, name, None) or "" for name in ("role", "run_id", "trace_id", "step")}


def log_exception(
    log: logging.Logger, error: BaseException, message: str, *args: Any, level: int = logging.WARNING
) -> None:
    """Logs an exception. Its message may quote an argument, so it is shown only if content capture is on."""
    if log.isEnabledFor(level):
        record = log.makeRecord(log.name, level, "", 0, message, args, None)
        full = captures_content()
        record.exc_text = _redact_end(
            "".join(traceback.format_exception(error)) if full else _bare_traceback(error)
        ).strip()
        log.handle(record)


def _bare_traceback(error: BaseException) -> str:
    """A traceback with the types of its exceptions, and none of their messages."""
    blocks: list[str] = []
    waiting = [error]
    while waiting and len(blocks) < _MAX_CAUSES:
        each = waiting.pop()
        frames = "".join(traceback.format_tb(each.__traceback__))
        blocks.append(f"Traceback (most recent call last):\n{frames}{type(each).__qualname__}\n")
        cause = each.__cause__ or (None if each.__suppress_context__ else each.__context__)
        waiting += [
            *filter(None, [cause]),
            *(each.exceptions if isinstance(each, BaseExceptionGroup) else ()),
        ]
    return "That led to:\n".join(reversed(blocks))


class LogFormatter(logging.Formatter):
    """Text or JSON, with the ids of the run that is being served and without its secrets.

    Only a record's first line starts at the margin, so no text within a record can pass for another record.
    """

    def __init__(self, *, json: bool = False, role: str = "app", timed: bool = True) -> None:
        super().__init__()
        self._json, self._role, self._timed = json, role, timed

    def format(self, record: logging.LogRecord) -> str:
        ids = {name: value for name, value in _ids().items() if value}
        message = redact_text(record.getMessage())[:_MAX_LENGTH]
        failure = self.formatException(record.exc_info) if record.exc_info else record.exc_text
        failure = _redact_end(failure) if failure else ""
        moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + f".{int(record.msecs):03}Z"
        if self._json:
            line = {"time": moment, "level": record.levelname, "logger": record.name, "role": self._role}
            return json.dumps(line | ids | {"message": message} | ({"exception": failure} if failure else {}))
        ids = {"role": self._role, **ids} if self._timed else ids
        # The ids come before the message, where it cannot imitate them.
        about = " ".join(f"{name}={_quote(value)}" for name, value in ids.items())
        head = [moment] * self._timed + [record.levelname, about and f"[{about}]", f"{record.name}:", message]
        lines = [*" ".join(filter(None, head)).split("\n"), *failure.splitlines()]
        return "\n  | ".join(printable(line, 2 * _MAX_LENGTH) for line in lines)


def root_log_format() -> dict[str, Any] | None:
    """The arguments of the root logger's `LogFormatter`, if it has one."""
    formatters = (handler.formatter for handler in logging.getLogger().handlers)
    ours = next((each for each in formatters if isinstance(each, LogFormatter)), None)
    return {"json": ours._json, "timed": ours._timed} if ours else None


def _quote(value: str) -> str:
    value = value[:300]
    return json.dumps(value) if any(each in value for each in ' "=') or not value.isprintable() else value
