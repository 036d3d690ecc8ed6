"""The usual agent loop, to compare with: the model's own function calling, on the tools' own schemas.

As in most frameworks, a call with bad arguments is not made, and the model is told why.
"""

import json
import re

import jsonschema_rs
from cases import Call, Case, Tool

from planbus.models.chat import Chat, Exchange, Function, FunctionCall, ModelError, Prompt, Turn
from planbus_schemas.intents import Message


async def run(case: Case, chat: Chat, calls: list[Call]) -> str:
    """Adds each call that is made to `calls`, and returns how the loop ended."""
    tools = {re.sub(r"[^\w-]", "_", tool.name): tool for tool in case.tools}
    functions = tuple(Function(name, tool.description, tool.args) for name, tool in tools.items())
    turns: list[Turn] = [Message("user", case.goal)]
    while True:
        try:
            reply = await chat.ask(Prompt("", list(turns), functions=functions))
        except ModelError:
            return "planner_error"
        if not reply.calls:
            return "succeeded"
        turns.append(Exchange(list(reply.calls), [result_of(call, tools, calls) for call in reply.calls]))


def result_of(call: FunctionCall, tools: dict[str, Tool], calls: list[Call]) -> str:
    if (tool := tools.get(call.name)) is None:
        return f"Error: there is no function {call.name}."
    try:
        args = json.loads(call.arguments or "{}")
        jsonschema_rs.validate(tool.args, args)
    except ValueError as error:
        return f"Error: {str(error).splitlines()[0]}"
    calls.append((tool.name, args))
    return json.dumps(tool.work(**args))
