from types import SimpleNamespace

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from planbus.telemetry import providers
from support.collector import Collector, Span


@pytest.fixture
def collector():
    collector = Collector()
    yield collector
    collector.close()


@pytest.fixture
def fresh(monkeypatch):
    """This process as it was before it had telemetry, and so again afterwards."""
    for name, value in {"tracer": None, "meter": None, "_in_use": {}, "_tried": set()}.items():
        monkeypatch.setattr(providers, name, value)


@pytest.fixture
def host(fresh, monkeypatch):
    """A program that has set up providers of its own. The real global ones can be set only once."""
    exporter, reader = InMemorySpanExporter(), InMemoryMetricReader()
    provider = TracerProvider(sampling.ALWAYS_ON, shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    meters = MeterProvider([reader], shutdown_on_exit=False)
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: meters)

    def spans():
        return [
            Span(
                f"{it.context.trace_id:032x}",
                f"{it.context.span_id:016x}",
                f"{it.parent.span_id:016x}" if it.parent else "",
                it.name,
                "",
                dict(it.attributes),
                it.status.description or "",
            )
            for it in exporter.get_finished_spans()
        ]

    def points(name):
        scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
        found = (metric for scope in scopes for metric in scope.metrics if metric.name == name)
        return [point for metric in found for point in metric.data.data_points]

    return SimpleNamespace(provider=provider, tracer=provider.get_tracer("host"), spans=spans, points=points)
