"""Converts a tool's reply to a step's result, or to its failure."""

import json
from typing import Any

from planbus.app.context import CallFailed
from planbus.common.json_values import check_json, compact
from planbus.common.jsonschema.validate import fits, violations
from planbus.mcp.tool_specs import McpTool
from planbus_schemas.codes import Code


def result_value(reply: dict[str, Any], tool: McpTool) -> Any:
    """Raises CallFailed."""
    blocks, structured = reply.get("content") or [], reply.get("structuredContent")
    if not isinstance(blocks, list) or not all(map(_is_block, blocks)):
        raise _unusable("its content is not a list of blocks")
    texts = [text for block in blocks if (text := _text_of(block)) is not None]
    if reply.get("isError"):
        why = "\n".join(texts).strip() or (compact(structured) if structured else "the tool gave no reason")
        # Servers turn any exception into such a reply, so the call may have taken effect.
        raise CallFailed(Code.TOOL_ERROR, why, "maybe")
    if tool.override.content:
        return {"content": [_block_value(block) for block in blocks], "structuredContent": structured}
    if tool.override.text:
        if len(texts) < len(blocks):
            raise _unusable('its override says "text", and it returned something else')
        return texts if tool.override.as_list else "\n".join(texts)
    if tool.override.as_list:
        return _items(blocks, structured)
    if structured is None and tool.spec.result.get("type") == "array":
        return _validated(_list_from_blocks(blocks, tool), tool)
    if tool.structured:
        value = _unwrap_and_validate(
            structured if "structuredContent" in reply else _parsed("".join(texts)), tool
        )
        return _with_attachments(value, _attachments(blocks, value))
    if structured is not None:
        # Without a schema, assume a wrapper only around a value that needs one: a non-object.
        wrapped = _is_wrapper(structured) and not isinstance(structured["result"], dict)
        attachments = _attachments(blocks, structured)
        return _with_attachments(
            structured["result"] if wrapped and not attachments else structured, attachments
        )
    values = [_block_value(block) for block in blocks]
    return values if len(values) > 1 else next(iter(values), None)


def _items(blocks: list[dict[str, Any]], structured: Any) -> list[Any]:
    """Servers send a list as one block per item, as a single block, or as structured content."""
    inner = structured["result"] if _is_wrapper(structured) else structured
    if isinstance(inner, list):
        return inner
    values = [_block_value(block) for block in blocks] or [inner] * (inner is not None)
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def _list_from_blocks(blocks: list[dict[str, Any]], tool: McpTool) -> Any:
    """The list that an outputSchema promises, from a reply with no structured content."""
    values = [_block_value(block) for block in blocks]
    if len(values) == 1:
        inner = values[0].get("result") if tool.wrapped and isinstance(values[0], dict) else values[0]
        # One list is the whole result, unless it only makes sense as an item.
        if isinstance(inner, list) and (fits(tool.spec.result, inner) or not fits(tool.spec.result, values)):
            return inner
    return values


def _attachments(blocks: list[dict[str, Any]], structured: Any) -> list[Any]:
    """The images, audio and resources beside structured content. Text blocks there only repeat it."""
    found = [_block_value(block) for block in blocks if block.get("type") != "text"]
    included, pending = set[str](), [structured] if found else []
    while pending:
        if isinstance(part := pending.pop(), str):
            included.add(part)
        pending += part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()

    def is_included(block: dict[str, Any]) -> bool:
        body = next((block[key] for key in ("data", "blob", "text", "uri") if key in block), block)
        return isinstance(body, str) and body in included

    return [block for block in found if not is_included(block)]


def _with_attachments(value: Any, attachments: list[Any]) -> Any:
    if not attachments:
        return value
    if not isinstance(value, dict) or "_content" in value:
        raise _unusable(
            "its structured content has no place for the image, audio or resource beside it. "
            'Set "content": true in its override'
        )
    return value | {"_content": attachments}


def _unusable(why: str) -> CallFailed:
    return CallFailed(Code.INVALID_RESULT, f"the tool's result cannot be used: {why}", "yes")


def _unwrap_and_validate(value: Any, tool: McpTool) -> Any:
    if tool.wrapped:
        if not isinstance(value, dict) or "result" not in value:
            raise _unusable('its outputSchema requires "result", which is missing')
        value = value["result"]
    return _validated(value, tool)


def _validated(value: Any, tool: McpTool) -> Any:
    if problems := violations(tool.spec.result, value):
        raise _unusable(f"it does not fit its outputSchema: {'; '.join(problems)}")
    return value


def _is_wrapper(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == ["result"]


def _is_block(block: Any) -> bool:
    return isinstance(block, dict) and (block.get("type") != "text" or isinstance(block.get("text"), str))


def _text_of(block: dict[str, Any]) -> str | None:
    holder = block.get("resource") if block.get("type") == "resource" else block
    text = holder.get("text") if isinstance(holder, dict) else None
    return text if isinstance(text, str) else None


def _block_value(block: dict[str, Any]) -> Any:
    if block.get("type") == "text":
        return _parsed(block["text"])
    if block.get("type") == "resource" and isinstance(block.get("resource"), dict):
        block = {"type": "resource", **block["resource"]}
    return {key: value for key, value in block.items() if key not in ("_meta", "annotations")}


def _parsed(text: str) -> Any:
    """An object or a list, if the text is one. "007" and "true" stay text."""
    if text.lstrip()[:1] not in ("{", "["):
        return text
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return text if check_json(value, nesting=60) else value
