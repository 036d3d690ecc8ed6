"""Suppresses the logs and spans that the MCP SDK makes for planbus's connections.

Both changes are process-wide, because the SDK keeps its tracer and its loggers in module globals, and its
`Client` takes neither. Outside `IN_SDK`, the program's own use of the SDK is traced as before.
"""

import contextlib
import logging
from importlib import import_module
from typing import Any

from opentelemetry.trace import NoOpTracer

from planbus.telemetry.logs import IN_SDK


class _SuppressibleTracer:
    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(NoOpTracer() if IN_SDK.get() else self._original, name)


def silence_sdk() -> None:
    # Without a handler, Python would print the SDK's tracebacks, with URLs, for errors that planbus reports.
    for name in ("mcp", "client"):
        logging.getLogger(name).addHandler(logging.NullHandler())
    # The SDK's span of a call holds the server's error, which often quotes an argument, and each listing of
    # tools would start a trace. An unsampled parent span is no substitute: samplers may ignore it, and the
    # SDK would pass it on to the server.
    with contextlib.suppress(ImportError, AttributeError):
        spans: Any = import_module("mcp.shared._otel")
        spans._tracer = _SuppressibleTracer(spans._tracer)
