"""The tools that MCP's conformance suite calls by name, and the planner that A2A's test kit expects."""

import asyncio

from planbus import Answer, App, Ask, Context, GiveUp, Plan, State, Step, ToolError

app = App("fixture")
read = app.tool(effect="read")

IMAGE = {"type": "image", "mimeType": "image/png", "data": "iVBORw0KGgo="}
RESOURCE = {"type": "resource", "uri": "test://notes", "mimeType": "text/plain", "text": "Notes"}
RESULTS = {
    "test_simple_text": "Some text.",
    "test_image_content": IMAGE,
    "test_audio_content": {"type": "audio", "mimeType": "audio/wav", "data": "UklGRg=="},
    "test_embedded_resource": RESOURCE,
    "test_multiple_content_types": ["Some text.", IMAGE, RESOURCE],
}


def giving(result):
    return lambda: result


for name, result in RESULTS.items():
    app.tool(name=name, effect="read")(giving(result))


@read
def test_error_handling():
    raise ToolError("it always fails")


@read
async def test_tool_with_progress(ctx: Context):
    for done in 1, 50, 100:
        await asyncio.sleep(0.3)
        ctx.progress(done=done, total=100)
    await asyncio.sleep(0.3)
    return "Done."


def form(**fields):
    return {"type": "object", "properties": fields}


@read
async def test_elicitation(message: str, ctx: Context):
    return await ctx.ask(message, form(username={"type": "string"}, email={"type": "string"}))


@read
async def test_elicitation_sep1034_defaults(ctx: Context):
    fields = form(
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    )
    return await ctx.ask("Check these.", fields)


@read
async def test_elicitation_sep1330_enums(ctx: Context):
    options = {"type": "string", "enum": ["option1", "option2", "option3"]}
    titled = [{"const": f"value{n}", "title": f"Choice {n}"} for n in (1, 2, 3)]
    fields = form(
        untitledSingle=options,
        titledSingle={"type": "string", "oneOf": titled},
        legacyEnum={"type": "string", "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
        untitledMulti={"type": "array", "items": options},
        titledMulti={"type": "array", "items": {"anyOf": titled}},
    )
    return await ctx.ask("Choose.", fields)


@read
async def linger(seconds: float):
    await asyncio.sleep(seconds)
    return "Done."


@app.tool
def pay():
    """It waits for an approval, which nobody gives."""


FILE = {"filename": "output.txt", "mediaType": "text/plain"}
#: By the start of a message's id. The first that fits counts.
ANSWERS = {
    "tck-artifact-text": "Generated text content",
    "tck-artifact-file-url": {"artifacts": [{"parts": [FILE | {"url": "https://example.com/output.txt"}]}]},
    "tck-artifact-file": {"artifacts": [{"parts": [FILE | {"raw": "dGNr"}]}]},
    "tck-stream-artifact-file": {"artifacts": [{"parts": [FILE | {"raw": "dGNr"}]}]},
    "tck-artifact-data": {"key": "value", "count": 42},
    "tck-message-response": {"message": {"parts": [{"text": "Direct message response"}]}},
    "": "Hello from TCK",
}


@app.planner
def plan(state: State):
    """A fixture for conformance tests."""
    message_id = (state.messages[-1].input or {}).get("message", {}).get("messageId", "")
    if message_id.startswith(("tck-input-required", "tck-cancel-001")):
        return Ask("What next?")
    if message_id.startswith("tck-reject-task"):
        return GiveUp("rejected")
    if message_id.startswith("tck-auth-required"):
        return Plan([Step("a", "pay")])
    for start, seconds in ("tck-delayed-complete", 2), ("test-resubscribe-message-id", 10):
        if message_id.startswith(start):
            return Plan([Step("a", "linger", {"seconds": seconds})], answer="${a}")
    return Answer(next(answer for start, answer in ANSWERS.items() if message_id.startswith(start)))
