"""Threads: users who write at any moment, their planner, and what must hold of their messages."""

import asyncio
import random

from planbus import GiveUp, Plan, Step
from planbus_schemas import events as e

MESSAGES = 8
CHECK = "thread"


def chat_planner(state):
    """Each message replaces what the one before it asked for."""
    if state.failures:
        return GiveUp("a step failed")
    text = state.messages[-1].content
    chance, name = random.Random(text), text.rpartition(" ")[2]
    args = {"tag": f"{state.goal}/{name}", "take": 0, "seconds": chance.choice((0, 0, 1.2, 2))}
    return Plan([Step(name, chance.choice(("look", *["append"] * 4, "send")), args)], answer=text)


class Chats:
    def __init__(self, seed, theme, referee):
        self.seed, self.referee = seed, referee
        #: By thread: the texts in the order sent, those that logs have with their runs, and the live run.
        self.sent = {f"chat{number}": [] for number in range(theme.threads)}
        self.taken = {thread: [] for thread in self.sent}
        self.live = {}
        #: By text, the run that its sender was told of, and when.
        self.told = {}

    async def talk(self, client, thread, insist, app):
        chance, runs = random.Random(f"{self.seed} {thread}"), []
        for number in range(MESSAGES):
            await asyncio.sleep(chance.choice((0, 0.005, 0.02, 0.05, 0.4, 2)))
            self.sent[thread].append(text := f"{self.seed} {thread} m{number}")
            run = await insist(client.thread(thread, app=app).send, text, id=f"m{number}", timeout=None)
            self.told[text] = run.id, self.referee.kernel.now
            runs.append(run)
            if chance.random() < 0.15:
                await insist(run.cancel, by="user")
        await runs[-1].result()
        messages = await insist(client.thread(thread, app=app).messages)
        shown = [each.content for each in messages if each.role == "user"]
        self.require(shown == self.sent[thread], f"{thread} reads as {shown}")
        told = [(text, self.told[text][0]) for text in self.sent[thread]]
        self.require(told == self.taken[thread], f"{thread} was told {told}, and has {self.taken[thread]}")

    def require(self, holds, text):
        self.referee.require(holds, CHECK, text)

    def on_event(self, book, event):
        if (thread := book.run_id.partition("~")[0]) not in self.sent:
            return
        if isinstance(event, e.RunStarted):
            self.require(thread not in self.live, f"{book.run_id} starts beside {self.live.get(thread)}")
            self.live[thread] = book.run_id
        elif isinstance(event, e.RunEnded):
            self.live.pop(thread, None)
        if isinstance(event, e.RunStarted | e.MessageReceived):
            text = event.submission.goal if isinstance(event, e.RunStarted) else event.text
            due = self.sent[thread][len(self.taken[thread]) :][:1]
            self.require([text] == due, f"{book.run_id} takes {text}, and the next is {due}")
            self.taken[thread].append((text, book.run_id))

    def on_claimed_start(self, book, step, claimed_at):
        """Once `send` has returned, what the message replaced must not begin."""
        for text, (run_id, at) in self.told.items():
            replaced = run_id == book.run_id and text.rpartition(" ")[2] > step
            self.require(not (replaced and at < claimed_at), f"{step} of {run_id} began after {text}")
