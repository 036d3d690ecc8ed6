"""One request to one model, through pydantic-ai's direct API."""

import asyncio
import re
from typing import Any

from pydantic_ai import exceptions as x
from pydantic_ai import messages as m
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings

from planbus.common.model_spec import MAX_SECONDS, ModelSpec, OutputMode
from planbus.common.proxies import PROXY_STATUSES, proxy_note
from planbus.common.text import printable, sendable
from planbus.models.chat import Prompt, Reply, TextSink
from planbus.models.encoding import Request, encode
from planbus.models.faults import Fault, fault_for_status, too_long, without_traces_of_keys
from planbus.models.prices import cost_of
from planbus.models.providers import is_compatible, key_variable, settings_for
from planbus.models.truncation import fills_a_context, lengthened, was_truncated, whole_text
from planbus.telemetry.logs import in_sdk
from planbus.telemetry.names import RESPONSE_MODEL
from planbus.telemetry.spans import ActiveSpan, chat_span, count_tokens


def output_modes(spec: ModelSpec, client: Model, prompt: Prompt) -> list[OutputMode]:
    """The output modes to try, strictest first. For functions, `tool` is the provider's function calling."""
    has_tools = client.profile.get("supports_tools", True)
    if prompt.functions:
        return ["tool", "text"] if has_tools and spec.output not in ("json", "text") else ["text"]
    if prompt.schema is None:
        return ["text"]
    # Claude takes only strict schemas, which turn an object with free keys into an empty one.
    only_strict = "claude" in spec.model and not is_compatible(spec)
    if spec.output:
        return ["tool" if only_strict and spec.output == "schema" else spec.output]
    if is_compatible(spec):
        # Most such servers accept a forced tool call and then ignore it, so the model would see no schema.
        return ["schema", "json", "text"]
    offered: dict[OutputMode, object] = {
        "schema": client.profile.get("supports_json_schema_output") and not only_strict,
        "tool": has_tools,
        "json": client.profile.get("supports_json_object_output"),
        "text": True,
    }
    return [output for output, supported in offered.items() if supported]


async def send_request(
    spec: ModelSpec, client: Model, prompt: Prompt, output: OutputMode, seconds: float
) -> Reply:
    """The model's reply, or a `Fault`."""
    with chat_span(spec.provider, spec.model) as span, in_sdk():
        try:
            return await _send(spec, client, prompt, output, seconds, span)
        except Fault as fault:
            span.fail(fault.kind)
            raise


async def _send(
    spec: ModelSpec, client: Model, prompt: Prompt, output: OutputMode, seconds: float, span: ActiveSpan
) -> Reply:
    request = encode(prompt, output, hosted=not is_compatible(spec))
    settings = settings_for(spec, client)
    if prompt.functions:
        # The next consultation starts with the same text. No other prompt is sent twice.
        settings["cache"] = True
    try:
        async with asyncio.timeout(seconds):
            response = await _response(client, request, settings, prompt.sink)
            cut_at = await _cut_at(spec, client, prompt, output, settings, response)
    except TimeoutError:
        fix = f"If it is only slow, add ,timeout={MAX_SECONDS:g} or ,thinking=low to its name."
        raise Fault("passing", f"did not reply within {seconds:.3g} s. {fix}") from None
    except Exception as error:  # A strange reply can break an SDK in any way.
        fault = _fault_for_error(spec, client, error)
        if prompt.sink and _cannot_stream(error):
            fault.kind = "stream"
        raise fault from None
    span.set({RESPONSE_MODEL: response.model_name})
    if (usage := response.usage).total_tokens:
        count_tokens(span, spec.provider, spec.model, usage.input_tokens, usage.output_tokens)
    return _reply(spec, prompt, request, response, cut_at)


async def _response(
    client: Model, request: Request, settings: ModelSettings, sink: TextSink | None
) -> m.ModelResponse:
    options: dict[str, Any] = {"model_settings": settings, "model_request_parameters": request.parameters}
    if sink is None:
        return await model_request(client, request.messages, instrument=False, **options)
    async with model_request_stream(client, request.messages, instrument=False, **options) as stream:
        async for event in stream:
            if isinstance(event, m.PartStartEvent) and isinstance(event.part, m.TextPart):
                sink.write(sendable(event.part.content))
            elif isinstance(event, m.PartDeltaEvent) and isinstance(event.delta, m.TextPartDelta):
                sink.write(sendable(event.delta.content_delta))
    response = stream.get()
    # A stream that the server has closed early looks complete, but for the reason that it gives at its end.
    if not (response.provider_details or {}).keys() & {"finish_reason", "refusal"}:
        response.finish_reason = "error"
    return response


async def _cut_at(
    spec: ModelSpec,
    client: Model,
    prompt: Prompt,
    output: OutputMode,
    settings: ModelSettings,
    response: m.ModelResponse,
) -> int | None:
    """How many tokens the user's own server read, if it cut the prompt.

    If that takes a second request, its usage is added to the response's.
    """
    read = response.usage.input_tokens
    if not (is_compatible(spec) or spec.url):
        return None
    if was_truncated(prompt, read):
        return read
    if not fills_a_context(read):
        return None
    # It may have just that length, so see whether the server reads a longer one.
    longer = encode(lengthened(prompt), output, hosted=not is_compatible(spec))
    second = (await _response(client, longer, settings, None)).usage
    response.usage = response.usage + second
    return read if second.input_tokens <= read else None


def _cannot_stream(error: Exception) -> bool:
    """Whether the server refused to stream, or sent a reply that is no stream."""
    if isinstance(error, x.ModelHTTPError):
        is_refusal = error.status_code in (400, 422, 500, 501)
        return is_refusal and bool(re.search(r"\bstream", str(_provider_message(error)), re.IGNORECASE))
    return isinstance(error, x.ModelEmptyResponseError)


def _reply(
    spec: ModelSpec, prompt: Prompt, request: Request, response: m.ModelResponse, cut_at: int | None
) -> Reply:
    text, calls = request.decode(response)
    written = (text + "".join(call.name + call.arguments for call in calls)).strip()
    sent, hosted = whole_text(prompt), not is_compatible(spec)
    cost = cost_of(spec, response, sent=len(sent), received=len(written), hosted=hosted)
    if cut_at:
        fix = "Give the server a larger context (OLLAMA_CONTEXT_LENGTH, --ctx-size), or offer fewer tools."
        raise Fault(
            "too_long", f"read only {cut_at:,} tokens, so its server cut the prompt. {fix}", cost=cost
        )
    if response.finish_reason == "content_filter":
        why = _quoted((response.provider_details or {}).get("refusal") or "its content filter stopped it")
        fix = "Reword the goal, or name a fallback."
        raise Fault("lasting", f"declined to reply ({why}). {fix}", cost=cost)
    cut = response.finish_reason == "length"
    if cut and not written:
        fix = "Thinking counts against it. Raise max_tokens in its name, or add ,thinking=low."
        raise Fault("lasting", f"reached its limit of tokens before it began to reply. {fix}", cost=cost)
    if response.finish_reason == "error" or not written:
        what = "broke off its reply" if written else "gave an empty reply"
        raise Fault("passing", f"{what}. Try again, or name a fallback.", cost=cost)
    return Reply(text, cut, cost, spec.name, calls)


def _fault_for_error(spec: ModelSpec, client: Model, error: Exception) -> Fault:
    detail = _quoted(_provider_message(error))
    if isinstance(error, x.ModelQuotaExceededError):
        fix = "Check the account's billing, or name a fallback."
        return Fault("lasting", f"has no quota left ({detail}). {fix}")
    if isinstance(error, x.ModelContextWindowExceededError):
        return too_long(f"({detail})")
    if isinstance(error, x.ModelHTTPError):
        # Google answers 400 to a wrong key.
        wrong_key = isinstance(error, x.ModelAuthenticationError) and error.status_code == 400
        status = 401 if wrong_key else error.status_code
        fault = fault_for_status(status, detail, error.retry_after, key=key_variable(spec))
        if status in (404, 405) and spec.provider == "openai-responses":
            fault.message += f" If the server has only chat completions, write openai:{spec.model}."
        if status in PROXY_STATUSES:
            fault.message += proxy_note(client.base_url or "")
        return fault
    if isinstance(error, x.ModelConnectionError):
        address = _quoted(spec.url or _without_password(client.base_url or "its address"))
        fix = f"Check that its server is running.{proxy_note(client.base_url or '')}"
        return Fault("passing", f"cannot be reached at {address} ({detail}). {fix}")
    if isinstance(error, x.ContentFilterError):
        return Fault("lasting", f"declined to reply ({detail}). Reword the goal, or name a fallback.")
    if isinstance(error, x.UserError | x.ModelRequestRejectedError):
        return Fault("form", f"cannot take the request ({detail}). Check the options in its name.")
    return Fault("passing", f"sent something that is no reply ({detail}). Check the server's address.")


def _without_password(url: str) -> str:
    scheme, slashes, rest = url.partition("?")[0].partition("//")
    return scheme + slashes + rest.rpartition("@")[2]


def _provider_message(error: Exception) -> object:
    """The provider's own error message, from whichever field holds it."""
    if not isinstance(error, x.ModelHTTPError):
        return error
    body = error.body
    for key in ("error", "detail", "message"):
        if isinstance(body, dict) and body.get(key):
            body = body[key]
    return body or ""


def _quoted(detail: object) -> str:
    # Keys are redacted before the text is cut, or half of one could remain.
    return printable(" ".join(without_traces_of_keys(str(detail)[:10_000]).split()), 300).rstrip(".")
