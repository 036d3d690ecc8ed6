"""The spans that a process opens around its own work. With telemetry off, they only carry the ids along."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from planbus.plans.secrets import Mask
from planbus.runs.state import Run
from planbus.telemetry import names, providers
from planbus.telemetry.ids import Parent, span_id_of, valid_trace_id, work_id
from planbus.telemetry.logs import LOG_CONTEXT, LogContext, call_log_context, redact_log_records
from planbus_bus.trace import CURRENT_TRACE, is_trace_id, new_trace
from planbus_schemas.messages import Call, Clarify, Envelope, Failed, Stumbled
from planbus_schemas.tools import CHECK, FILL

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from planbus.telemetry.tracer import Tracer


class ActiveSpan:
    """An open span. With telemetry off it holds only the ids."""

    def __init__(self, trace_id: str, traceparent: str, span: "Span | None" = None) -> None:
        self.trace_id = trace_id
        #: The header for messages sent from within the span. Empty if there is no span.
        self.traceparent = traceparent
        self._span = span
        self._failed = False
        self.recorded = span is not None and span.is_recording()

    def set(self, attributes: Mapping[str, Any]) -> None:
        if self._span:
            self._span.set_attributes({key: value for key, value in attributes.items() if value is not None})

    def fail(self, code: str) -> None:
        """Marks the span as failed. Only the first code counts."""
        if self._span and self._span.is_recording() and providers.tracer and not self._failed:
            self._failed = True
            providers.tracer.fail(self._span, code)

    def end(self) -> None:
        if self._span:
            self._span.end()

    def record_outcome(self, reply: object) -> str:
        """Returns the outcome. The router exports its message, since it knows all of a run's secrets."""
        if not isinstance(reply, Failed | Stumbled):
            return "asked" if isinstance(reply, Clarify) else "ok"
        code = reply.failure.code.value if isinstance(reply, Failed) else "planner_error"
        self.fail(code)
        return code


#: The span of the request that the current code is serving.
REQUEST_SPAN: ContextVar[ActiveSpan | None] = ContextVar("request_span", default=None)


class _Current:
    """Makes a span the current one, and then ends it. An exception's message may quote an argument, so only
    its type is recorded.
    """

    def __init__(self, tracer: "Tracer", started: "Span") -> None:
        self._tracer, self._started = tracer, started

    def __enter__(self) -> ActiveSpan:
        self._token = self._tracer.enter(self._started)
        self._opened = ActiveSpan(*new_trace(), self._started)
        return self._opened

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception):
            self._opened.fail(type(error).__name__)
        self._tracer.leave(self._token)
        self._opened.end()


def _parent(tracer: "Tracer", traceparent: str | None, trace_id: str) -> Parent:
    return Parent.parse(traceparent) or Parent(trace_id, None, tracer.samples(trace_id))


@contextmanager
def span(
    name: str,
    attributes: Mapping[str, Any],
    *,
    kind: str = "INTERNAL",
    trace_id: str | None = None,
) -> Iterator[ActiveSpan]:
    """Opens a child of the current span, unless `trace_id` names another trace."""
    trace_id, traceparent = new_trace(trace_id)
    if (tracer := providers.tracer) is None:
        yield ActiveSpan(trace_id, traceparent)
        return
    parent = _parent(tracer, traceparent, trace_id)
    with _Current(tracer, tracer.start(name, parent, attributes, kind=kind)) as opened:
        yield opened


@contextmanager
def client_span(verb: str, name: str, trace_id: str | None, *, waits: bool = False) -> Iterator[ActiveSpan]:
    """Only a client that sends something pays for starting telemetry."""
    providers.start("client")
    with span(f"{verb} {name}", {}, kind="CLIENT" if waits else "PRODUCER", trace_id=trace_id) as opened:
        yield opened


class _RequestScope:
    """Ties whatever is logged, submitted or traced within it to the request with this `traceparent`."""

    def __init__(self, context: LogContext, traceparent: str) -> None:
        self._context = context
        self._traceparent = traceparent

    def __enter__(self) -> ActiveSpan:
        context, traceparent = self._context, self._traceparent
        trace_id = traceparent.split("-")[1] if traceparent else valid_trace_id(context.trace_id)
        opened = ActiveSpan(trace_id, traceparent)
        redact_log_records()
        self._tokens = (
            LOG_CONTEXT.set(context),
            CURRENT_TRACE.set((trace_id, traceparent)),
            REQUEST_SPAN.set(opened),
        )
        return opened

    def __exit__(self, *_: object) -> None:
        log_token, trace_token, span_token = self._tokens
        REQUEST_SPAN.reset(span_token)
        CURRENT_TRACE.reset(trace_token)
        LOG_CONTEXT.reset(log_token)


@contextmanager
def _server_span(
    context: LogContext,
    traceparent: str,
    name: str,
    attributes: Mapping[str, Any],
    span_id: str | None = None,
) -> Iterator[ActiveSpan]:
    """Its parent is the request's. A span that was open when the server was started plays no part."""
    with _RequestScope(context, traceparent) as opened:
        if tracer := providers.tracer:
            merged = {names.RUN_ID: context.run_id, names.STEP_ID: context.step, **attributes}
            parent = _parent(tracer, traceparent, opened.trace_id)
            with _Current(
                tracer, tracer.start(name, parent, merged, kind="SERVER", span_id=span_id)
            ) as opened:
                REQUEST_SPAN.set(opened)
                yield opened
        else:
            yield opened


def tool_span(
    request: Envelope, call: Call, schema: Any, headers: Mapping[str, str]
) -> AbstractContextManager[ActiveSpan]:
    context = call_log_context(request.run_id, request.trace_id, call, schema)
    if not providers.tracer:
        return _RequestScope(context, headers.get("traceparent", ""))
    attributes = {
        names.OPERATION: names.EXECUTE_TOOL,
        names.TOOL_NAME: call.tool,
        names.CALL_ID: call.id,
        names.ATTEMPT: call.attempt,
    }
    name = f"{names.EXECUTE_TOOL} {call.tool}"
    return _server_span(context, headers.get("traceparent", ""), name, attributes, work_id(call.id))


def planner_span(request: Envelope, headers: Mapping[str, str]) -> AbstractContextManager[ActiveSpan]:
    app, _, target = request.to.partition(":")
    verb = {CHECK: names.CHECK, FILL: names.FILL}.get(target, names.PLAN)
    context = LogContext("planner", request.run_id, request.trace_id)
    attributes = {names.OPERATION: verb if verb == names.PLAN else None, names.AGENT_NAME: app}
    traceparent = headers.get("traceparent", "")
    return _server_span(context, traceparent, f"{verb} {app}", attributes, work_id(request.id))


def agent_span(
    request: Envelope, call: Call, schema: Any, headers: Mapping[str, str]
) -> AbstractContextManager[ActiveSpan]:
    """A named agent's request belongs to no run, and its sender may have no span."""
    trace_id = request.trace_id if is_trace_id(request.trace_id) else new_trace()[0]
    context = LogContext("agent", None, trace_id, None, lambda: Mask.of(schema, call.args))
    attributes = {names.OPERATION: names.INVOKE_AGENT, names.AGENT_NAME: call.tool}
    given, name = headers.get("traceparent", ""), f"{names.INVOKE_AGENT} {call.tool}"
    return _server_span(context, given if trace_id in given else "", name, attributes)


def world_write_span(keys: int) -> AbstractContextManager[object]:
    """Records only the number of keys, which may be made from arguments. A write starts no trace."""
    within = providers.tracer and new_trace()[1]
    return span(names.WRITE_WORLD, {names.KEYS: keys}, kind="CLIENT") if within else nullcontext()


def chat_span(provider: str, model: str) -> AbstractContextManager[ActiveSpan]:
    return span(f"{names.CHAT} {model}", _model_attributes(provider, model), kind="CLIENT")


def start_chat_span(provider: str, model: str) -> ActiveSpan:
    """For a framework that tells of a model call's start and end in two callbacks. Call its `end`."""
    trace_id, traceparent = new_trace()
    if (tracer := providers.tracer) is None or (parent := Parent.parse(traceparent)) is None:
        return ActiveSpan(trace_id, traceparent)
    started = tracer.start(f"{names.CHAT} {model}", parent, _model_attributes(provider, model), kind="CLIENT")
    return ActiveSpan(trace_id, traceparent, started)


def count_tokens(chat: ActiveSpan, provider: str, model: str, sent: int, received: int) -> None:
    chat.set({names.INPUT_TOKENS: sent, names.OUTPUT_TOKENS: received})
    if providers.meter:
        usage = providers.meter.create_histogram(
            *names.TOKEN_USAGE, explicit_bucket_boundaries_advisory=[4.0**power for power in range(12)]
        )
        for kind, tokens in (("input", sent), ("output", received)):
            usage.record(tokens, {**_model_attributes(provider, model), names.TOKEN_TYPE: kind})


def _model_attributes(provider: str, model: str) -> dict[str, str]:
    provider = provider.removeprefix("gateway/").removesuffix("-chat").removesuffix("-responses")
    known_as = names.PROVIDERS.get(provider, provider)
    return {names.OPERATION: names.CHAT, names.PROVIDER: known_as, names.REQUEST_MODEL: model}


def root_parent(run: Run) -> Parent:
    """The submitter's span and its sampling decision. Failing those, the router's sampler decides."""
    if given := Parent.parse(run.traceparent):
        return given
    trace_id = valid_trace_id(run.trace_id)
    return Parent(trace_id, None, bool(providers.tracer and providers.tracer.samples(trace_id)))


def traceparent_of(run: Run, request: str) -> str | None:
    """The header to send with a request. A router that exports no spans passes on the submitter's."""
    if providers.tracer and providers.tracer.sets_ids:
        trace_id, _, sampled = root_parent(run)
        return Parent(trace_id, span_id_of(run, request), sampled).header
    return run.traceparent
