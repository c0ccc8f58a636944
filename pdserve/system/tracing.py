"""Sends spans to an OpenTelemetry collector, from a thread of their own."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pdserve import __version__
from pdserve.errors import StartupError

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

PATH = "/v1/traces"
EXPORT_SECONDS = 2  # for which a collector that is down delays an exit


def check_otel_installed(endpoint: str | None) -> None:
    """Raises StartupError if there is an endpoint, but not the extra that exports to it."""
    try:
        if endpoint is None or importlib.util.find_spec("opentelemetry.exporter.otlp.proto.http"):
            return
    except ImportError:
        pass
    raise StartupError("--otlp-endpoint needs the extra otel: pip install '.[otel]'")


@contextmanager
def open_tracer(endpoint: str | None, service: str) -> Iterator["Tracer | None"]:
    """A tracer that exports to `endpoint`, or None without one. The last spans are flushed on leaving."""
    if endpoint is None:
        yield None
        return
    check_otel_installed(endpoint)
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    name = os.environ.get("OTEL_SERVICE_NAME") or f"pdserve-{service}"
    resource = Resource.create({"service.name": name, "service.version": __version__})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter = OTLPSpanExporter(endpoint.removesuffix(PATH) + PATH, timeout=EXPORT_SECONDS)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    try:
        yield provider.get_tracer("pdserve")
    finally:
        provider.shutdown()
