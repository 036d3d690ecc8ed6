"""A model that follows a script, with no server, and the replies to give it."""

import json

from planbus.models.chat import Reply
from planbus_schemas.outcomes import Cost


class Scripted:
    """Each reply is text, JSON data, a Reply or an exception. The last one repeats."""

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


def said(reply, cut=False):
    return Reply(reply if isinstance(reply, str) else json.dumps(reply), cut, Cost(0.25, 100), "scripted")


def text_of(prompt):
    return "\n".join([prompt.system, *(turn.content for turn in prompt.turns)])


def ref(step, path=None):
    return {"value_of": step} | ({"path": path} if path else {})


def step(id, tool, args=None, **more):
    return {"id": id, "why": "", "tool": tool, "args": args or {}, **more}


def intent(kind, **fields):
    return {"reply": {"intent": kind, **fields}}


def plan(*steps, answer=None):
    return intent("plan", steps=list(steps), answer=answer)


def answer(value, *based_on):
    return intent("answer", based_on=list(based_on), answer=value)


def give_up(reason="it cannot be done"):
    return intent("give_up", reason=reason)
