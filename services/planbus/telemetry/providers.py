"""Whether this process has telemetry, and through which providers."""

import atexit
import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from planbus.telemetry import names

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter

    from planbus.telemetry.tracer import Tracer

#: The longest that a collector can hold up an exit, or the end of a router.
FLUSH_TIMEOUT_SECONDS = 2.0

#: Each is None while it is off.
tracer: "Tracer | None" = None
meter: "Meter | None" = None

_lock = threading.Lock()
_in_use: dict[str, Any] = {}
_tried: set[str] = set()
_flushes: queue.SimpleQueue[tuple[tuple[str, ...], Future[None]]] = queue.SimpleQueue()
_flushing_since = 0.0
_APIS = {"TRACES": ("trace", "get_tracer_provider"), "METRICS": ("metrics", "get_meter_provider")}


def captures_content() -> bool:
    return os.environ.get(names.CONTENT_VARIABLE, "").lower() in ("true", "span_only", "span_and_event")


def exporters_of(signal: str) -> list[str]:
    """Unlike the SDK's own default, nothing is exported until a variable says where to or how."""
    get = os.environ.get
    named = get(f"OTEL_{signal}_EXPORTER", "").strip().lower()
    if not (named or get("OTEL_EXPORTER_OTLP_ENDPOINT") or get(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")):
        return []
    return [name for each in (named or "otlp").split(",") if (name := each.strip()) not in ("", "none")]


def start(role: str, *, only: str | None = None) -> None:
    """Adopts the program's own providers, or builds those that the environment asks for. Idempotent."""
    global tracer, meter
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return
    with _lock:
        for signal in [only] if only else _APIS:
            if signal in _in_use:
                continue
            if (provider := (theirs := existing_provider(signal)) or _new_provider(signal, role)) is None:
                continue
            if not _in_use:
                # Started now, since a thread cannot be started once the interpreter is exiting.
                threading.Thread(target=_flush_loop, name="planbus-telemetry", daemon=True).start()
                atexit.register(flush_briefly)
            _in_use[signal] = provider
            if signal == "METRICS":
                meter = provider.get_meter(names.SCOPE)
            else:
                from planbus.telemetry.tracer import Tracer

                tracer = Tracer(provider, is_own=provider is not theirs)


def existing_provider(signal: str) -> Any:
    # A program that has not imported OpenTelemetry has no provider, and need not pay for the import.
    module, getter = _APIS[signal]
    get: Callable[[], Any] | None = getattr(sys.modules.get(f"opentelemetry.{module}"), getter, None)
    provider = get() if get else None
    # The API's own classes are stand-ins that do nothing.
    return None if type(provider).__module__.startswith(f"opentelemetry.{module}") else provider


def _new_provider(signal: str, role: str) -> Any:
    if signal in _tried or not (exporters := exporters_of(signal)):
        return None
    _tried.add(signal)
    from planbus.telemetry.exporters import install

    return install(signal, exporters, role)


def flush(*signals: str) -> Future[None]:
    """The future is done once everything recorded is sent or dropped. A caller need not wait for it."""
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()
    _flushes.put((signals, done))
    return done


def flush_briefly() -> None:
    # A flush that has already outlasted the timeout is not waited for again.
    if _in_use and not (_flushing_since and time.monotonic() > _flushing_since + FLUSH_TIMEOUT_SECONDS):
        wait([flush(*_APIS)], FLUSH_TIMEOUT_SECONDS)


def _flush_loop() -> None:
    global _flushing_since
    while True:
        signals, done = _flushes.get()
        _flushing_since = time.monotonic()
        for signal in signals:
            # An exporter logs its own failures.
            with contextlib.suppress(Exception):
                _in_use[signal].force_flush()
        _flushing_since = 0.0
        done.set_result(None)
