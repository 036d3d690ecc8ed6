"""Function calling in plain text, for a server that has none. Most open models were trained on this form."""

import re
from collections.abc import Iterable, Sequence

from planbus.common.json_values import compact
from planbus.models.chat import Exchange, Function, FunctionCall, InvalidReply, Turn
from planbus.models.json_extraction import decode, object_end
from planbus.models.quoting import quote
from planbus_schemas.intents import Message

_OPENING = re.compile(r"<tool_call>\s*")
_QUOTED = re.compile(r'\{\s*"name":\s*"([^"\n]{1,200})",\s*"arguments":')
# Small models leave out the tags. A reply that starts with such an object is no answer to a person.
_BARE = re.compile(rf"^[ \t]*{_QUOTED.pattern}", re.MULTILINE)
_CLOSING = re.compile(r"\s*(?:</tool_call>)?\s*")
_FORM = '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'


def definition_text(function: Function) -> str:
    return quote(
        {"name": function.name, "description": function.description, "parameters": function.parameters}
    )


def instructions_for(functions: Iterable[Function]) -> str:
    definitions = "\n".join(map(definition_text, functions))
    return f"You can call these functions:\n<tools>\n{definitions}\n</tools>\nWrite each call as {_FORM}"


def calls_text(calls: Iterable[FunctionCall]) -> str:
    return "\n".join(
        f'<tool_call>{{"name": {quote(call.name)}, "arguments": {call.arguments or "{}"}}}</tool_call>'
        for call in calls
    )


def as_messages(turns: Sequence[Turn]) -> list[Message]:
    messages = []
    for turn in turns:
        if isinstance(turn, Exchange):
            results = "\n".join(f"<tool_response>{result}</tool_response>" for result in turn.results)
            messages += [Message("assistant", calls_text(turn.calls)), Message("user", results)]
        else:
            messages.append(turn)
    return messages


def quoted_calls(text: str) -> list[str]:
    """The names in what looks like calls, in text that holds no proper one."""
    return _QUOTED.findall(text)


def split_calls(text: str) -> tuple[str, list[FunctionCall]]:
    """The text before the first call, and the calls. Raises InvalidReply."""
    if _BARE.match(text.lstrip()) and not _OPENING.search(text):
        text = _BARE.sub(r"<tool_call>\g<0>", text)
    calls = []
    before = text[: opening.start()] if (opening := _OPENING.search(text)) else text
    while opening:
        end = object_end(text, opening.end())
        written = decode(text[opening.end() : end])
        if not (isinstance(written, dict) and isinstance(written.get("name"), str)):
            raise InvalidReply(f"write each call as {_FORM}")
        calls.append(FunctionCall(written["name"], compact(written.get("arguments", {}))))
        closing = _CLOSING.match(text, end)
        assert closing
        opening = _OPENING.search(text, closing.end())
        if "<tool_response>" in text[closing.end() : opening.start() if opening else None]:
            # The model has made up a result, and any later call rests on it.
            break
    return before, calls
