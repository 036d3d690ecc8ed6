"""A model that follows a script, with no server, and the replies to give it."""

import json

from planbus.models.chat import FunctionCall, Reply
from planbus.models.text_calls import as_messages
from planbus_schemas.outcomes import Cost


class Scripted:
    """Each reply is text, `Calls`, JSON data, a Reply or an exception. The last one repeats."""

    def __init__(self, *replies):
        self.replies = replies
        self.prompts = []

    async def ask(self, prompt):
        reply = self.replies[min(len(self.prompts), len(self.replies) - 1)]
        self.prompts.append(prompt)
        if isinstance(reply, Exception):
            raise reply
        return reply if isinstance(reply, Reply) else said(reply)

    def told(self, index=-1):
        return text_of(self.prompts[index])

    def offered(self, index=-1):
        return {function.name: function for function in self.prompts[index].functions}


class Calls(tuple):
    """The function calls of one reply. `+` joins them."""

    def __add__(self, other):
        return Calls((*self, *other))


def said(reply, cut=False):
    if isinstance(reply, Calls):
        return Reply("", cut, Cost(0.25, 100), "scripted", tuple(reply))
    return Reply(reply if isinstance(reply, str) else json.dumps(reply), cut, Cost(0.25, 100), "scripted")


def text_of(prompt):
    functions = [f"{it.name} {it.description} {json.dumps(it.parameters)}" for it in prompt.functions]
    return "\n".join([prompt.system, *functions, *(turn.content for turn in as_messages(prompt.turns))])


def call(function, /, **args):
    return Calls([FunctionCall(function, json.dumps(args))])


def ref(step, path=None):
    return f"${{{step}.{path}}}" if path else f"${{{step}}}"


def step(id, tool, args=None, **more):
    return {"id": id, "tool": tool, "args": args or {}, **more}


def plan(*steps, answer=None):
    return call("plan", steps=list(steps), **({} if answer is None else {"answer": answer}))


def ask(question):
    return call("ask_user", question=question)


def give_up(reason="it cannot be done"):
    return call("no_matching_function", reason=reason)
