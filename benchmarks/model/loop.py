"""The usual agent loop, to compare with: the model makes one call, sees its result, and goes on.

It has what the model planner has: worked examples, replies bound by a schema with a branch for each tool,
and the router's objections fed back.
"""

import json
from typing import Any

from planbus import Answer, GiveUp, Intent, Plan, State, Step
from planbus.models.chat import Chat, ModelError, Prompt
from planbus_schemas.intents import Message

SYSTEM = """\
You reach the user's goal by calling tools, one call at a time. Each reply is one JSON object:
{"why": "what to do next", "tool": "NAME", "args": {...}} calls a tool, and you then get its result.
{"answer": ...} ends the work. Give it as soon as the results meet the goal. Never repeat a call.
{"give_up": "reason"} says that none of the tools fits the goal."""

EXAMPLES = [
    (
        "Tools:\n- price(item: string): The price of an item in euros.\n"
        "- convert(amount: number, to: string): Convert euros to another currency.\n\n"
        "Goal: What does a lamp cost in yen?",
        {"why": "find the lamp's price", "tool": "price", "args": {"item": "lamp"}},
    ),
    (
        "Result: 40",
        {"why": "convert that price to yen", "tool": "convert", "args": {"amount": 40, "to": "yen"}},
    ),
    ("Result: 6400", {"answer": 6400}),
    (
        "Tools:\n- weather(city: string): Today's weather in a city.\n\nGoal: Who wrote Hamlet?",
        {"give_up": "no tool looks up authors"},
    ),
]


def planner(chat: Chat) -> Any:
    async def decide(state: State) -> Intent:
        steps = state.plan.steps if state.plan else []
        try:
            said = json.loads((await chat.ask(Prompt(SYSTEM, turns(state, steps), schema(state)))).text)
        except ModelError as error:
            return GiveUp(str(error))
        except ValueError:
            return GiveUp("the reply was cut short")
        if "answer" in said:
            return Answer(said["answer"])
        if "give_up" in said:
            return GiveUp(said["give_up"])
        if any((step.tool, step.args) == (said["tool"], said["args"]) for step in steps):
            # A small model that has nothing more to do often repeats itself in place of answering.
            return Answer(state.results.get(steps[-1].id))
        # Optional, so that a call that fails is one more thing to read, as it is in such loops.
        step = Step(f"call{len(steps) + 1}", said["tool"], said["args"], why=said["why"], optional=True)
        return Plan([*steps, step])

    return decide


def turns(state: State, steps: list[Step]) -> list[Message]:
    told = [f"Tools:\n{tools(state)}\n\nGoal: {state.goal}"]
    said = []
    for step in steps:
        said.append({"why": step.why, "tool": step.tool, "args": step.args})
        failure = state.failures.get(step.id)
        told.append(
            f"Error: {failure.message}" if failure else f"Result: {json.dumps(state.results[step.id])}"
        )
    if state.rejected:
        last = state.rejected.get("plan", {}).get("steps", [state.rejected])[-1]
        said.append({key: value for key, value in last.items() if key not in ("id", "optional")})
        told.append(
            "Error: " + " ".join(each.message for each in state.triggers if each.reason == "rejected")
        )
    messages = []
    for user, model in [*EXAMPLES, *zip(told, said, strict=False)]:
        messages += [Message("user", user), Message("assistant", json.dumps(model))]
    return [*messages, Message("user", told[-1])]


def tools(state: State) -> str:
    lines = []
    for name, spec in sorted(state.tools.items()):
        args, required = spec.args["properties"], spec.args.get("required", [])
        signature = (f"{arg}{'' if arg in required else '?'}: {args[arg].get('type', 'any')}" for arg in args)
        lines.append(f"- {name}({', '.join(signature)}): {spec.description}")
        lines += [f"    {arg}: {args[arg]['description']}" for arg in args if "description" in args[arg]]
    return "\n".join(lines)


def schema(state: State) -> dict[str, Any]:
    def only(**properties: Any) -> dict[str, Any]:
        closed = {"required": list(properties), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}

    text = {"type": "string", "maxLength": 200}
    calls = [
        only(why=text, tool={"const": name}, args=spec.args) for name, spec in sorted(state.tools.items())
    ]
    return {"anyOf": [*calls, only(answer={"anyOf": [{"type": "number"}, text]}), only(give_up=text)]}
