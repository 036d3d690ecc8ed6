"""The destination, format and level of a command's log."""

import logging
import os

from planbus.cli import output
from planbus.telemetry.logs import IN_SDK, LogFormatter
from planbus_schemas.errors import BadInput

_LEVELS = ("debug", "info", "warning", "error")


class _StderrHandler(logging.Handler):
    #: Whether this is a service that logs JSON, so that a line of plain text would break the stream.
    json_only = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            output.note(self.format(record))
        except Exception as error:
            # The standard report would print the record's arguments.
            output.note(f"A record of logger {record.name!r} cannot be formatted: {type(error).__name__}.")


_handler = _StderrHandler()
_handler.addFilter(lambda record: not IN_SDK.get() or record.name.partition(".")[0] == "planbus")


def _choice(variable: str, choices: tuple[str, ...]) -> str:
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in choices:
        raise BadInput(f"{variable} is {value!r:.100}. Use one of: {', '.join(choices)}.")
    return value


def start_logging(*, verbose: bool, role: str | None = None, log_format: str | None = None) -> None:
    """A service has a `role`, and each of its lines has the time."""
    if log_format not in (None, "text", "json"):
        raise BadInput(f"--log-format is {log_format!r:.100}. Use text or json.")
    as_json = (log_format or _choice("PLANBUS_LOG_FORMAT", ("text", "json"))) == "json"
    _handler.setFormatter(LogFormatter(json=as_json, role=role or "client", timed=role is not None))
    _handler.json_only = as_json and role is not None
    level = _choice("PLANBUS_LOG_LEVEL", _LEVELS).upper()
    logger = logging.getLogger("planbus")
    logger.addHandler(_handler)
    logger.setLevel("INFO" if verbose and level != "DEBUG" else level or "WARNING")
    # Otherwise each line would appear twice if the app sets up its own logging.
    logger.propagate = False
    if as_json:
        # Python would print these as plain text: warnings, and what is logged before the app is loaded.
        logging.lastResort = _handler
        logging.captureWarnings(True)
        warnings = logging.getLogger("py.warnings")
        warnings.addHandler(_handler)
        warnings.propagate = False


def log_for_app() -> None:
    """Call after loading the app. Its log joins planbus's own, unless it has set up logging itself."""
    if not (root := logging.getLogger()).handlers and _handler.formatter:
        root.addHandler(_handler)
        root.setLevel(_choice("PLANBUS_LOG_LEVEL", _LEVELS).upper() or root.level)


def announce(text: str, level: int = logging.INFO) -> None:
    """Print a service's status whatever the log level, as a log record if the log is JSON."""
    if _handler.json_only:
        _handler.handle(logging.LogRecord("planbus", level, "", 0, text, None, None))
    else:
        output.note(text)
