"""The MCP SDK's client, without its spans. The SDK has no setting for that, so this uses its private names.

The SDK's span of a call holds the server's error, which often quotes an argument, and each listing of tools
would start a trace. An unsampled parent span is no substitute: samplers may ignore it, and the SDK would pass
it on to the server.
"""

import logging
from contextlib import AsyncExitStack
from typing import Any

from mcp import Client, ClientSession
from mcp.client._middleware import with_trace_context
from mcp.shared._middleware import send_through
from mcp.shared._otel import SendSpan
from opentelemetry.trace import NonRecordingSpan, get_current_span

# Without a handler, Python would print the SDK's tracebacks, with URLs, for errors that planbus reports.
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())


class UntracedClient(Client):
    async def _build_session(self, exit_stack: AsyncExitStack) -> ClientSession:
        session = await super()._build_session(exit_stack)

        async def run_middleware(method: str, params: Any, opts: Any, write: Any) -> dict[str, Any]:
            # The dispatcher opens no span if it is given one. This one only carries the trace context.
            span = SendSpan(NonRecordingSpan(get_current_span().get_span_context()))
            layers, opts = with_trace_context(span, session._layers), {**opts, "_span": span}
            return await send_through(layers, method, params, lambda final: write(method, final, opts))

        session._run_middleware = run_middleware  # type: ignore[method-assign]
        return session
