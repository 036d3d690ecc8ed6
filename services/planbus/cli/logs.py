"""Where a command's log goes, in which form, and how much of it."""

import logging
import os

from planbus.cli import output
from planbus.telemetry.logs import IN_SDK, LogFormatter
from planbus_schemas.errors import BadInput

_LEVELS = ("debug", "info", "warning", "error")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            output.note(self.format(record))
        except Exception as error:
            # The standard report would print the record's arguments.
            output.note(f"A record of logger {record.name!r} cannot be formatted: {type(error).__name__}.")


_handler = _Notes()
_handler.addFilter(lambda record: not IN_SDK.get() or record.name.partition(".")[0] == "planbus")


def _choice(variable: str, choices: tuple[str, ...]) -> str:
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in choices:
        raise BadInput(f"{variable} is {value!r:.100}. Use one of: {', '.join(choices)}.")
    return value


def start_logging(*, verbose: bool, role: str | None = None, form: str | None = None) -> None:
    """A service has a `role`, and each of its lines has the time."""
    if form not in (None, "text", "json"):
        raise BadInput(f"--log-format is {form!r:.100}. Use text or json.")
    as_json = (form or _choice("PLANBUS_LOG_FORMAT", ("text", "json"))) == "json"
    _handler.setFormatter(LogFormatter(json=as_json, role=role or "client", timed=role is not None))
    level = _choice("PLANBUS_LOG_LEVEL", _LEVELS).upper()
    logger = logging.getLogger("planbus")
    logger.addHandler(_handler)
    logger.setLevel("INFO" if verbose and level != "DEBUG" else level or "WARNING")
    # An app that sets up logging of its own would show each line twice.
    logger.propagate = False
    if as_json:
        # Python would print these bare: warnings, and what is logged before the app is loaded.
        logging.lastResort = _handler
        logging.captureWarnings(True)
        warnings = logging.getLogger("py.warnings")
        warnings.addHandler(_handler)
        warnings.propagate = False


def log_for_app() -> None:
    """Once the app is loaded. Unless it has set up logging itself, what it logs joins planbus's own lines."""
    if not (root := logging.getLogger()).handlers and _handler.formatter:
        root.addHandler(_handler)
        root.setLevel(_choice("PLANBUS_LOG_LEVEL", _LEVELS).upper() or root.level)


def announce(text: str, level: int = logging.INFO) -> None:
    """A service's word on itself, at any level, which must not break a stream of JSON."""
    if isinstance(form := _handler.formatter, LogFormatter) and form._json and form._timed:
        _handler.handle(logging.LogRecord("planbus", level, "", 0, text, None, None))
    else:
        output.note(text)
