"""One request to one model, through pydantic-ai's direct API."""

import asyncio
import json
from typing import Any

from pydantic_ai import exceptions as x
from pydantic_ai import messages as m
from pydantic_ai.direct import model_request
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from planbus.common.model_spec import MAX_SECONDS, ModelSpec, OutputMode
from planbus.common.proxies import PROXY_STATUSES, proxy_note
from planbus.common.text import printable
from planbus.models.chat import Prompt, Reply
from planbus.models.faults import Fault, fault_for_status, too_long, without_traces_of_keys
from planbus.models.prices import cost_of
from planbus.models.providers import is_compatible, key_variable, settings_for
from planbus.telemetry.logs import in_sdk
from planbus.telemetry.names import RESPONSE_MODEL
from planbus.telemetry.spans import ActiveSpan, chat_span, count_tokens

_REPLY = "reply"


def output_modes(spec: ModelSpec, client: Model, prompt: Prompt) -> list[OutputMode]:
    """The output modes to try, strictest first."""
    if prompt.schema is None:
        return ["text"]
    if spec.output:
        return [spec.output]
    if is_compatible(spec):
        # Most such servers accept a forced tool call and then ignore it, so the model would see no schema.
        return ["schema", "json", "text"]
    offered: dict[OutputMode, object] = {
        # Claude takes only strict schemas, which turn an object with free keys into an empty one.
        "schema": client.profile.get("supports_json_schema_output") and "claude" not in spec.model,
        "tool": client.profile.get("supports_tools", True),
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
    schema = prompt.schema
    boxed = output == "tool" or (output == "schema" and not is_compatible(spec))
    if schema is not None and (boxed := boxed and not _is_plain_object(schema)):
        schema = _boxed(schema)
    try:
        async with asyncio.timeout(seconds):
            response = await model_request(
                client,
                _messages(prompt, output),
                model_settings=settings_for(spec, client),
                model_request_parameters=_parameters(schema, output),
                instrument=False,
            )
    except TimeoutError:
        fix = (
            f"If it is only slow, add ,timeout={MAX_SECONDS:g} to its name, "
            "or bound it with ,max_tokens=1000."
        )
        raise Fault("passing", f"did not reply within {seconds:.3g} s. {fix}") from None
    except Exception as error:  # A strange reply can break an SDK in any way.
        raise _fault_for_error(spec, client, error) from None
    span.set({RESPONSE_MODEL: response.model_name})
    if (usage := response.usage).total_tokens:
        count_tokens(span, spec.provider, spec.model, usage.input_tokens, usage.output_tokens)
    return _reply(spec, prompt, response, boxed)


def _is_plain_object(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "object" and not schema.keys() & {"anyOf", "oneOf", "allOf"}


def _boxed(schema: dict[str, Any]) -> dict[str, Any]:
    """Hosted providers want one object at the top of a schema."""
    inner = dict(schema)
    shared: dict[str, Any] = {key: inner.pop(key) for key in ("$defs", "definitions") if key in inner}
    return {"type": "object", "properties": {_REPLY: inner}, "required": [_REPLY], **shared}


def _unboxed(text: str) -> str:
    try:
        box = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if not isinstance(box, dict) or box.keys() != {_REPLY}:
        return text
    return json.dumps(box[_REPLY], ensure_ascii=False)


def _messages(prompt: Prompt, output: OutputMode) -> list[m.ModelMessage]:
    system = prompt.system
    if prompt.schema is not None and output in ("json", "text"):
        schema = json.dumps(prompt.schema, ensure_ascii=False, separators=(",", ":"))
        system += f"\n\nReply with JSON alone, which fits this JSON Schema:\n{schema}"
    return [
        m.ModelRequest([m.UserPromptPart(turn.content)], instructions=system or None)
        if turn.role == "user"
        else m.ModelResponse([m.TextPart(turn.content)])
        for turn in prompt.turns
    ]


def _parameters(schema: dict[str, Any] | None, output: OutputMode) -> ModelRequestParameters:
    if schema is None or output == "text":
        return ModelRequestParameters()
    # Never strict, which would make every optional key required.
    if output == "tool":
        tool = ToolDefinition(
            name=_REPLY,
            description="Always give your whole reply by calling this, once.",
            parameters_json_schema=schema,
            kind="output",
            strict=False,
        )
        return ModelRequestParameters(output_mode="tool", output_tools=[tool], allow_text_output=False)
    return ModelRequestParameters(
        output_mode="native" if output == "schema" else "prompted",
        output_object=OutputObjectDefinition(schema, name=_REPLY, strict=False),
        prompted_output_template=False,
    )


def _reply(spec: ModelSpec, prompt: Prompt, response: m.ModelResponse, boxed: bool) -> Reply:
    calls = [part for part in response.parts if isinstance(part, m.ToolCallPart) and part.tool_name == _REPLY]
    if calls:
        args = calls[0].args
        text = args if isinstance(args, str) else json.dumps(args or {}, ensure_ascii=False)
    else:
        text = "".join(part.content for part in response.parts if isinstance(part, m.TextPart))
    # Half of a surrogate pair could not be sent on the bus.
    text = (_unboxed(text) if boxed else text).encode(errors="replace").decode()
    sent = len(prompt.system) + sum(len(turn.content) for turn in prompt.turns)
    cost = cost_of(spec, response, sent=sent, received=len(text), hosted=not is_compatible(spec))
    if response.finish_reason == "content_filter":
        why = _quoted((response.provider_details or {}).get("refusal") or "its content filter stopped it")
        fix = "Reword the goal, or name a fallback."
        raise Fault("lasting", f"declined to reply ({why}). {fix}", cost=cost)
    cut = response.finish_reason == "length"
    if response.finish_reason == "error" or not (cut or text.strip()):
        what = "broke off its reply" if text.strip() else "gave an empty reply"
        raise Fault("passing", f"{what}. Try again, or name a fallback.", cost=cost)
    return Reply(text, cut, cost, spec.name)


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
    if isinstance(error, x.UserError):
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
