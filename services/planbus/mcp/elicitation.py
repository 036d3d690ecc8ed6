"""Converts a server's elicitation to a clarification question, and the answer to an MCP response."""

import asyncio
from typing import Any

from planbus.app.context import Asking, CallFailed, CallScope
from planbus.common.json_values import check_json, digest
from planbus.common.jsonschema.keywords import named
from planbus.common.redact import Redactor, redact_schema
from planbus.mcp.schemas import repair_schema
from planbus_schemas.codes import Code
from planbus_schemas.plans import Schema

_MAX_QUESTIONS = 25
_REPEAT_WARNING = (
    "\n(This tool is not idempotent. If its server has let the call go by the time you answer, "
    "it starts again, and repeats whatever it did before it asked.)"
)
_MAX_FORM_BYTES = 64 << 10


def clarification(params: Any) -> tuple[str, Schema]:
    """The text and the schema of the question. Raises CallFailed."""
    if not isinstance(params, dict) or check_json(params, nesting=32):
        raise _unusable("it is not plain JSON")
    text, form = str(params.get("message", "")), params.get("requestedSchema") or {}
    if params.get("mode") == "url":
        return f"{text}\nOpen {params.get('url')} and then answer true.", {"type": "boolean"}
    if not isinstance(form, dict):
        raise _unusable("it has no form")
    form = repair_schema(form, _MAX_FORM_BYTES).schema
    if not form.get("properties"):
        return text, {"type": "boolean"}
    return text, {**form, "type": ["object", "null"], "additionalProperties": False}


def response_to(params: dict[str, Any], answer: Any, secrets: Redactor) -> dict[str, Any]:
    if _declines(answer):
        return {"action": "decline"}
    if params.get("mode") == "url":
        return {"action": "accept"}
    fields = named(params.get("requestedSchema"), "properties")
    defaults = {name: each.get("default") for name, each in fields.items() if isinstance(each, dict)}
    given = answer if isinstance(answer, dict) else {}
    # A form may send back the masked default that it was shown.
    masked = {name for name, each in defaults.items() if given.get(name) == secrets.value(each) != each}
    content = defaults | {name: each for name, each in given.items() if name not in masked}
    return {"action": "accept", "content": {key: each for key, each in content.items() if each is not None}}


def _declines(answer: Any) -> bool:
    return answer is None or answer is False


def _unusable(why: str) -> CallFailed:
    return CallFailed(
        Code.TOOL_ERROR, f"the tool asked a question that planbus cannot pass on: {why}", "maybe"
    )


class Elicitation:
    """The questions of one call. Each is stored before it is asked, so that any executor can resume.

    An answer is matched to its question by content, since a restarted call may ask a different one.
    """

    def __init__(
        self, scope: CallScope, args: dict[str, Any], secrets: Redactor, *, idempotent: bool
    ) -> None:
        self._secrets = secrets
        self._scope = scope
        self._args = args
        self._warning = "" if idempotent else _REPEAT_WARNING
        self._asked: list[dict[str, Any]] = []
        # The indexes of the answers that the current request has consumed.
        self._used: list[int] = []

    @property
    def declined(self) -> bool:
        return bool(self._scope.answers) and _declines(self._scope.answers[-1])

    async def resume(self) -> dict[str, Any] | None:
        """Restores the state at the last question. Returns the reply that carried it, if there was one."""
        self._asked = [await self._store(index, {}) for index in range(len(self._scope.answers))]
        last = self._asked[-1] if self._asked else {}
        self._used = list(last.get("used", ()))
        return last.get("reply")

    def restart(self) -> None:
        self._used = []

    async def respond(self, questions: dict[str, Any], reply: dict[str, Any] | None) -> dict[str, Any]:
        """The response to each question. Raises Asking at the first that has no answer yet."""
        before, responses = list(self._used), {}
        for key, params in questions.items():
            text, schema = clarification(params)
            text, schema = self._secrets.text(text), redact_schema(schema, self._secrets)
            fingerprint = digest([text, schema])
            answered = (index for index, each in enumerate(self._asked) if each.get("about") == fingerprint)
            index = next((index for index in answered if index not in self._used), None)
            if index is None:
                raise await self._ask({"about": fingerprint, "text": text, "schema": schema}, before, reply)
            self._used.append(index)
            responses[key] = response_to(params, self._scope.answers[index], self._secrets)
        return responses

    async def _ask(self, question: dict[str, Any], used: list[int], reply: Any) -> Asking | CallFailed:
        if len(self._asked) >= _MAX_QUESTIONS:
            return CallFailed(Code.TOOL_ERROR, f"the tool asked over {_MAX_QUESTIONS} questions", "maybe")
        # A lost attempt may already have stored a question here. If so, that is the one to ask.
        stored = await self._store(len(self._asked), question | {"used": used, "reply": reply})
        stored = stored or question
        self._scope.question = Asking(stored["text"] + self._warning, stored["schema"])
        return self._scope.question

    async def _store(self, index: int, value: dict[str, Any]) -> dict[str, Any]:
        backend, name = self._scope.backend, f"mcp-question-{digest(self._args)}-{index}"
        if stored := await asyncio.wrap_future(backend.once_begin(name)):
            return dict(stored[0])
        await asyncio.shield(asyncio.wrap_future(backend.once_end(name, [value])))
        return value
