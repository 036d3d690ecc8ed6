"""Keeps the SDK's own logs and spans out of planbus's, and leaves a program's other use of the SDK alone."""

import contextlib
import logging
from importlib import import_module
from typing import Any

from opentelemetry.trace import NoOpTracer

from planbus.telemetry.logs import IN_SDK


class _Tracer:
    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def __getattr__(self, name: str) -> Any:
        return getattr(NoOpTracer() if IN_SDK.get() else self._usual, name)


def silence_sdk() -> None:
    # It logs tracebacks, with addresses in them, of what is reported in a sentence.
    for name in ("mcp", "client"):
        logging.getLogger(name).addHandler(logging.NullHandler())
    # Its span of a call has the server's error, which often quotes an argument, and each listing of tools
    # would be a trace. It has no setting for either.
    with contextlib.suppress(ImportError, AttributeError):
        spans: Any = import_module("mcp.shared._otel")
        spans._tracer = _Tracer(spans._tracer)
