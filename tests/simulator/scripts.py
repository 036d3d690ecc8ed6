"""The runs of a seed. A run's goal names it, and its script follows from that name alone."""

import asyncio
import random
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace

from planbus import Answer, Ask, Continue, GiveUp, Plan, Step
from planbus_schemas.plans import Action
from simulator.chats import chat_planner
from simulator.themes import theme_of
from simulator.waits import wait_step

APP = "shop"
#: An app with no planner, whose runs borrow the shop's tools.
BARE = "bare"
#: A step of every plan that must be rejected.
POISON = "poison"
#: Ends the id of a step that repeats another's call. With `ECHO`, its arguments are known only at dispatch.
COPY, ECHO = "-copy", "echo"
#: The policy denies this team its payments. With a space after it, that rule cannot be evaluated.
BARRED = "audit"
MAX_ATTEMPTS = 3
MAX_REPLANS = 3
_FLAWS = ("retry", "retry", "retry always", "error", "error", "crash", "overrun", "ask", "replan")
_DOUBTS = ("crash always", "crash, then error", "retry, then crash", "overrun")
_LIMITS = ({"usd": 0.15}, {"usd": 0.3}, {"usd": 0.8}, {"calls": 14}, {"calls": 24}, {"steps": 9})
_QUICK = {"looks": "look", "appends": "append", "puts": "put"}
_TOOLS = {"observe": "look", "items": "append", "delay": "append", "guarded": "send", **_QUICK}


@dataclass
class Script:
    name: str
    app: str
    plan: Plan
    planned: bool
    #: What the planner does first, and what it does about a failure.
    opening: str
    temper: str
    revises: bool
    thinks: float
    starts_at: float
    cancels_after: float | None
    deleted: bool
    limits: dict
    #: Whether the planner plans a finished call again, with its arguments "known" or "later".
    repeats: str | None
    principal: dict


@lru_cache(maxsize=256)
def script_of(name):
    chance, theme = random.Random(name), theme_of(int(name.partition("-")[0]))
    depth = name.count("-") - 1
    app = APP if depth or chance.random() < 0.75 else BARE
    steps = []
    for number in range(chance.randint(1, 2) if depth else chance.randint(2, 5)):
        kind = chance.choice([kind for kind in theme.steps if kind != "child" or depth < 2])
        if kind == "wait":
            steps.append(wait_step(chance, name, f"s{number}", steps))
            continue
        after = [step.id for step in steps if chance.random() < 0.35]
        steps.append(replace(_step(chance, theme, name, f"s{number}", kind), after=after))
    return Script(
        name,
        app,
        Plan(steps=steps, goal=name, answer=name if app == BARE or chance.random() < 0.7 else None),
        planned=app == APP and (bool(depth) or chance.random() < 0.5),
        opening=chance.choice(("plan", "plan", "plan", "plan", "ask", "invalid", "forbidden")),
        temper=chance.choice(("mends", "mends", "mends", "gives up", "never learns")),
        revises=chance.random() < 0.5,
        thinks=chance.choice((0, 0.05, 0.3, 1.5)),
        starts_at=chance.uniform(0, 8),
        cancels_after=chance.choice((0, 0.03, 0.1, 0.5, 2, 6)) if chance.random() < theme.cancels else None,
        deleted=chance.random() < theme.deletions,
        limits=chance.choice(_LIMITS) if chance.random() < theme.budgets else {},
        repeats=chance.choice(("known", "later")) if chance.random() < theme.repeats else None,
        principal={"team": f"{BARRED} "} if chance.random() < theme.typos else {},
    )


def _step(chance, theme, run, name, kind):
    if kind == "child":
        return Step(name, app=APP, goal=f"{run}-{name}", optional=chance.random() < 0.2)
    tag = f"{run}/{name}" + "[${item}]" * (kind in ("items", *_QUICK))
    flaw = (
        chance.choice(_DOUBTS if kind in ("put", "puts") else _FLAWS) if chance.random() < theme.flaws else ""
    )
    args = {"tag": tag, "take": 0, "seconds": chance.choice(theme.seconds), "flaw": flaw}
    step = Step(name, f"{APP}:{_TOOLS.get(kind, kind)}", args, optional=chance.random() < 0.1)
    if kind == "pay":
        args["usd"] = chance.choice((50, 50, 300, 300, 700, 900))
    elif kind == "observe":
        step.observe = True
    elif kind == "items":
        step.for_each, step.concurrency = [0, 1, 2], chance.choice((None, 1, 2))
    elif kind in _QUICK:
        # Enough in a row for routers to begin making direct calls.
        items = 2 if args["seconds"] or flaw else 12
        step.for_each, step.concurrency = list(range(items)), chance.choice((None, 1, 1, 3))
        # So that a timer may be set between two direct calls.
        step.delay = chance.choice((0, 0, 6))
    elif kind == "delay":
        step.delay = chance.choice((0.3, 2, 6))
    elif kind == "guarded":
        step.assumes = {f"open/{tag}": {"not": {"const": False}}}
    if kind in ("append", "send", "pay") and chance.random() < 0.4:
        step.undo = Action(tool=f"{APP}:append", args={"tag": f"{run}/undo:{name}", "take": 0})
    if kind in ("send", "pay", "look", "put") and chance.random() < max(0.3, theme.flaws):
        tool = chance.choice(("append", "send"))
        step.fallbacks = [Action(tool=f"{APP}:{tool}", args={"tag": tag, "take": 0})]
    return step


def _retake(step, take, flaw):
    """The same step with other arguments, and so other work, which no earlier approval covers."""
    if step.id == ECHO or step.wait:
        return step
    if step.id.endswith(COPY) and not step.again:
        return replace(step, again=True)
    if step.app:
        return replace(step, goal=f"{step.goal}t{take}")

    def again(action):
        return action and replace(action, args=action.args | {"take": take})

    args = step.args | {"take": take, "flaw": flaw} | ({"usd": 50} if "usd" in step.args else {})
    return replace(
        step, args=args, assumes={}, undo=again(step.undo), fallbacks=[*map(again, step.fallbacks)]
    )


async def planner(state):
    if state.thread:
        return chat_planner(state)
    script = script_of(state.goal)
    await asyncio.sleep(script.thinks)
    if state.plan is None:
        return _open(script, state)
    failed = [step for step in state.plan.steps if state.statuses.get(step.id) == "failed"]
    failed = [step.id for step in failed if not step.optional or state.reason == "contradiction"]
    if failed and script.temper == "gives up":
        return GiveUp("a step failed")
    if script.repeats and not (failed or state.revisions) and (copy := _copy(script, state)):
        return replace(state.plan, steps=[*state.plan.steps, *copy])
    revising = script.revises and not state.revisions and state.reason in ("observation", "replan")
    steps = [
        _retake(step, state.revisions + 1, "error" if script.temper == "never learns" else "")
        if step.id in failed
        or (revising and state.statuses.get(step.id) in ("pending", "waiting", "delayed"))
        else step
        for step in state.plan.steps
    ]
    if steps != state.plan.steps:
        return replace(state.plan, steps=steps)
    return Answer(script.name) if state.reason == "finished" else Continue()


def _copy(script, state):
    """It says `again` only once it has been turned down."""
    for step in state.plan.steps:
        plain = step.tool.endswith(("append", "send")) and not (step.for_each or step.fallbacks)
        if plain and state.statuses[step.id] == "succeeded":
            again = any(trigger.reason == "rejected" for trigger in state.triggers)
            copy = Step(step.id + COPY, step.tool, step.args, again=again)
            if script.repeats == "known":
                return [copy]
            echo = Step(ECHO, "echo", {"text": step.args["tag"]})
            return [echo, replace(copy, args=step.args | {"tag": f"${{{ECHO}}}"})]
    return None


def _open(script, state):
    if state.reason != "start" or script.opening == "plan":
        return script.plan
    if script.opening == "ask":
        return Ask("Shall I go on?")
    bait = Step(POISON, "append", {"tag": f"{script.name}/{POISON}", "take": 0})
    rest = [Step("circle", "look", bait.args, after=["circle"])] if script.opening == "invalid" else []
    return Plan(steps=[bait, *rest])


async def check(plan):
    return "it is poisoned" if len(plan.steps) == 1 and plan.steps[0].id == POISON else None
