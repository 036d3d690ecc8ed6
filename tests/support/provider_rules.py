"""What OpenAI, Anthropic and Gemini all document as a valid function.

Names: OpenAI's `FunctionDefinition` and Gemini's `FunctionDeclaration`. Keywords: those that Gemini lists for
JSON Schema, which is the shortest list. OpenAI and Anthropic want one object at the top, with no union, and
Anthropic restricts its keys. OpenAI refuses an array with no `items`.
"""

import re

KEYWORDS = {
    *("type", "description", "enum", "items", "minItems", "maxItems", "minimum", "maximum"),
    *("anyOf", "properties", "additionalProperties", "required"),
}


def assert_portable(function):
    assert_valid(function.name, function.parameters)


def assert_valid(name, schema):
    assert re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name), name
    assert schema["type"] == "object" and not schema.keys() & {"anyOf", "enum"}, name
    assert all(re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", key) for key in schema["properties"]), name
    pending = [schema]
    while pending:
        if isinstance(part := pending.pop(), bool):
            continue
        assert part.keys() <= KEYWORDS, (name, part.keys() - KEYWORDS)
        assert ("items" in part) == (part.get("type") == "array"), name
        assert set(part.get("required", ())) <= part.get("properties", {}).keys(), name
        assert all(type(value) in (str, int, float) for value in part.get("enum", ())), name
        pending += [*part.get("properties", {}).values(), *part.get("anyOf", ())]
        pending += [part[key] for key in ("items", "additionalProperties") if key in part]
