"""Builds the SDK's providers from the OTEL_* variables. A mistake in those is logged, and stops no run."""

import logging
import os
import secrets
import sys
from functools import cached_property
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import SERVICE_INSTANCE_ID, SERVICE_NAME, OTELResourceDetector, Resource

from planbus.common.proxies import must_bypass_proxy
from planbus_schemas.errors import BadInput

log = logging.getLogger("planbus.telemetry")

_INSTANCE = secrets.token_hex(8)


def install(signal: str, exporters: list[str], role: str) -> Any:
    """Makes a provider the global one, so that a tool's own spans use it too. None if that fails."""
    try:
        made = [_exporter(signal, name) for name in exporters]
        return (_tracer_provider if signal == "TRACES" else _meter_provider)(made, _resource(role))
    except BadInput as error:
        log.warning("No %s are exported: %s", signal.lower(), error)
    except Exception as error:
        log.warning(
            "No %s are exported: %s. Check the OTEL_* variables.", signal.lower(), str(error).rstrip(".")
        )
    return None


class _Resource(Resource):
    """An exporter hashes the resource for each span, and the SDK computes that hash by writing JSON."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()


def _resource(role: str) -> Resource:
    ours = Resource.create({SERVICE_NAME: f"planbus-{role}", SERVICE_INSTANCE_ID: _INSTANCE})
    merged = ours.merge(OTELResourceDetector().detect())
    return _Resource(merged.attributes, merged.schema_url)


def _tracer_provider(exporters: list[Any], resource: Resource) -> Any:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    # The SDK's own shutdown waits half a minute for a collector that is down.
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return provider


def _meter_provider(exporters: list[Any], resource: Resource) -> Any:
    from opentelemetry import metrics
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader

    readers = [it if isinstance(it, MetricReader) else PeriodicExportingMetricReader(it) for it in exporters]
    metrics.set_meter_provider(provider := MeterProvider(readers, resource, shutdown_on_exit=False))
    return provider


def _exporter(signal: str, name: str) -> Any:
    installed = entry_points(group=f"opentelemetry_{signal.lower()}_exporter")
    variable, fix = f"OTEL_{signal}_EXPORTER", "Install its package, or use otlp, console or none."
    if name == "otlp":
        name, variable, fix = _otlp(signal)
    if name not in installed.names:
        raise BadInput(f"the exporter {name!r:.100}, which {variable} asks for, is not installed. {fix}")
    # Stdout is for a command's result.
    options: dict[str, Any] = {"out": sys.stderr} if name == "console" else {}
    if name == "otlp_proto_http" and must_bypass_proxy(_setting(signal, "ENDPOINT")[1] or "http://localhost"):
        options["session"] = session = import_module("requests").Session()
        session.trust_env = False
    return installed[name].load()(**options)


def _otlp(signal: str) -> tuple[str, str, str]:
    """The exporter's name, the variable that chose it, and what to do if it is missing."""
    protocol_variable, protocol = _setting(signal, "PROTOCOL")
    if protocol == "grpc":
        fix = "Run `pip install opentelemetry-exporter-otlp-proto-grpc`, or use http/protobuf and port 4318."
        return "otlp_proto_grpc", protocol_variable, fix
    if protocol not in ("", "http/protobuf"):
        raise BadInput(f"{protocol_variable} is {protocol!r:.100}. Use http/protobuf or grpc.")
    variable, endpoint = _setting(signal, "ENDPOINT")
    if endpoint and urlsplit(endpoint).scheme not in ("http", "https"):
        raise BadInput(f"{variable} is not a URL. Start it with http:// or https://.")
    source = variable if endpoint else f"OTEL_{signal}_EXPORTER"
    return "otlp_proto_http", source, 'Run: pip install "planbus[otel]"'


def _setting(signal: str, what: str) -> tuple[str, str]:
    own, shared = f"OTEL_EXPORTER_OTLP_{signal}_{what}", f"OTEL_EXPORTER_OTLP_{what}"
    variable = own if os.environ.get(own) else shared
    return variable, os.environ.get(variable, "").strip()
