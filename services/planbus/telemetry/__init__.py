"""Traces, metrics and logs. Importing this package imports nothing of OpenTelemetry."""
