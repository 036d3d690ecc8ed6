"""Random plans, policies and intents. A call's arguments name its step, or its original, and its item."""

import random

import msgspec

from planbus.plans.references import dependencies
from planbus_schemas.intents import Answer, Ask, Continue, GiveUp, Propose
from planbus_schemas.plans import Step

_TOOLS = ["read"] * 5 + ["cache", "put", "write", "write", "charge", "charge", "send", "send"]
_IDS = list("abcdefghij")
KEYS = ["k", "k0", "k1", "k2", "k3", "k4"]
_ASSUMED = [{"type": "integer", "minimum": 1}, {"minimum": 1}, {"minimum": 1}]


class Dice(random.Random):
    """Each seed leaves some features out and overdoes others, which finds more than even odds do."""

    def __init__(self, seed):
        super().__init__(seed)
        self.tools = self.sample(_TOOLS, self.choice([2, 4, len(_TOOLS)]))
        self.planner = self.random() < 0.7
        #: Many child runs under a tight budget.
        self.thrifty = self.planner and self.random() < 0.25
        self.fixed_prices = self.random() < 0.7
        #: The `for_each` of each step that has one.
        self.lists = {}
        self._odds = {"child": 0.5} if self.thrifty else {}

    def has(self, feature, odds=(0, 0.2, 0.2, 0.7)):
        if feature not in self._odds:
            self._odds[feature] = self.choice(odds)
        return self.random() < self._odds[feature]


def invent_policy(rng):
    choices = {
        "review_plan": [True],
        "observe": ["always", "as_planned"],
        "on_unknown": ["ask", "retry", "assume_failed", "fail"],
        "approval_expires": [5, 100],
        "queue_seconds": [5, 100],
        "repeats": [1, 2, 10],
        "repairs": [0, 10],
        "retries": [{"attempts": 1}, {"attempts": 2, "backoff": 0}, {"attempts": 4, "backoff": 20}],
    }
    policy = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.25}
    policy["limits"] = {
        "replans": rng.choice([3, 12]),
        "calls": 300,
        "seconds": 1e7,
        "depth": rng.choice([1, 2]),
    }
    if rng.random() < 0.15:
        policy["limits"] |= rng.choice([{"steps": 5}, {"calls": 9}, {"usd": 0.5}, {"seconds": 60}])
    elif rng.thrifty:
        unit, most = rng.choice([("steps", 20), ("calls", 40), ("usd", 1.2), ("usd", 0.5), ("tokens", 120)])
        policy["limits"][unit] = type(most)(most * rng.choice([0.25, 0.5, 1, 4]))
    odd = {"properties": {"item": {"enum": [1, 3]}}, "required": ["item"]}
    policy["rules"] = [
        rng.choice([{"tool": rng.choice(rng.tools)}, {"effect": "write"}, {"args": odd}])
        | {"review": rng.choice(["ask", "ask", "allow", "deny"])}
        for _ in range(rng.choice([0, 0, 1, 2]))
    ]
    return policy


def invent_step(rng, name, others, *, deepest=False):
    step = {"id": name, "tool": "commit" if rng.random() < 0.01 else rng.choice(rng.tools)}
    args = {"step": name}
    if rng.has("for_each", (0.1, 0.4, 0.9)):
        items = rng.sample(range(5), rng.choice([0, 1, 2, 3, 3, 4, 5]))
        step["for_each"] = f"${{{rng.choice(others)}}}" if others and rng.random() < 0.25 else items
        args["item"] = "${item}"
        if rng.random() < 0.5:
            step["concurrency"] = rng.randint(1, 2)
    if others and rng.random() < 0.4:
        args["from"] = f"${{{rng.choice(others)}{'[0]' if rng.random() < 0.15 else ''}}}"
    lists = [each for each in others if each in rng.lists] if "for_each" in step else []
    if lists and rng.has("at item", (0, 0.3, 0.8)):
        other = rng.choice(lists)
        args["from"] = f"${{{other}[item]}}"
        step["for_each"] = rng.lists[other] if rng.random() < 0.9 else step["for_each"]
    rng.lists.pop(name, None)
    if "for_each" in step:
        rng.lists[name] = step["for_each"]
    if rng.has("when", (0, 0.2, 0.6)):
        conditions = [(f"${{{each}}}", rng.choice([{"minItems": 2}, {"const": None}])) for each in others]
        conditions += [("${item}", {"enum": [0, 1, 2]})] * 3 * ("for_each" in step)
        conditions += [(args["from"], {"minItems": 1})] * 2 if "from" in args else []
        step["when"] = dict(rng.sample(conditions, min(len(conditions), rng.randint(1, 2))))
    if rng.has("assumes", (0, 0.3, 0.9)):
        keys = ["k", "k", "k0", *["k${item}"] * 3 * ("for_each" in step)]
        keys += [f"k${{{rng.choice(others)}[0]}}"] if others else []
        step["assumes"] = {key: rng.choice(_ASSUMED) for key in rng.sample(keys, rng.randint(1, 2))}
    extras = {
        "after": rng.sample(others, min(len(others), 2)),
        "expect": {"type": "array"},
        "observe": True,
        "optional": True,
        "delay": rng.choice([1, 50, 1e-30]),
        "estimate": {"usd": 0.05},
        "fallbacks": [{"tool": rng.choice(rng.tools), "args": args} for _ in range(rng.randint(1, 2))],
        "undo": {"tool": rng.choice(rng.tools), "args": {"undo": f"${{{name}}}"}},
    }
    if rng.planner and not deepest and rng.has("child", (0, 0, 0.1, 0.3)):
        step = step | {"app": "default", "goal": f"do {name}", "tool": ""}
    elif rng.has("fill", (0, 0, 0.2, 0.7)):
        step["fill"] = ["blank"]
    elif rng.has("prompt", (0, 0, 0.2, 0.6)):
        step, args = step | {"tool": "", "prompt": " ".join(args.values())}, {}
    elif rng.has("wait", (0, 0, 0.2, 0.6)):
        key = rng.choice(["k", "k0", "nothing", *["k${item}"] * 3 * ("for_each" in step)])
        wait = {"fact": key, "timeout": rng.choice([0, 5, 500])}
        step, args = step | {"tool": "", "wait": wait | rng.choice([{}, {"until": {"minimum": 2}}])}, {}
    return step | {"args": args} | {name: value for name, value in extras.items() if rng.has(name)}


def invent_plan(rng, steps=(), past=(), count=None, *, deepest=False):
    steps = list(steps)
    names = [*past, *(step["id"] for step in steps)]
    free = [name for name in _IDS if name not in names]
    for name in free[: rng.randint(1, 5) if count is None else count]:
        steps.append(invent_step(rng, name, list(names), deepest=deepest))
        names.append(name)
    answer = rng.choice([None, "done", *(f"${{{name}}}" for name in names[-1:])])
    return {"steps": steps, "answer": answer}


def invent_edit(rng, plan):
    steps, names = msgspec.json.decode(msgspec.json.encode(plan.steps)), []
    for index, step in enumerate(steps):
        if rng.random() < 0.25:
            steps[index] = invent_step(rng, step["id"], list(names))
        names.append(step["id"])
    return invent_plan(rng, steps, count=rng.randint(0, 1))


def invent_intent(rng, state, written):
    """`written` holds each step's latest definition, so that a dropped one may come back."""
    roll, deepest = rng.random(), state.input.get("step", "a") != "a"
    if roll < 0.02:
        return GiveUp("no way")
    if roll < 0.07:
        return Ask("which?", rng.choice([None, {"type": "string"}]))
    if roll < (0.6 if state.reason == "finished" else 0.12):
        return Answer("so", rng.sample(list(state.statuses), min(len(state.statuses), rng.choice([0, 0, 1]))))
    if roll < (0.5 if state.reason in ("observation", "replan") else 0.14):
        return Continue()
    listed = msgspec.to_builtins(state.plan.steps) if state.plan else []
    written |= {step["id"]: step for step in listed}
    names, careless = {step["id"] for step in listed}, rng.random() < 0.1
    steps, usable = [], []
    for name, step in sorted(written.items()):
        status = state.statuses.get(name)
        fixed = status in ("succeeded", "running", "unknown") and not careless
        if rng.has("drop", (0.05, 0.15, 0.5)) or (name not in names and rng.random() < 0.5):
            usable += [name] * fixed
            continue
        broken = not set(dependencies(msgspec.convert(step, Step))) <= set(usable)
        if not fixed and (rng.random() < 0.15 or (broken and not careless)):
            step = invent_step(rng, name, list(usable), deepest=deepest)
        elif not fixed and isinstance(step.get("for_each"), list) and rng.random() < 0.5:
            step = step | {"for_each": rng.sample(range(5), rng.randint(1, 5))}
        steps.append(step)
        usable.append(name)
    past = [name for name in usable if name not in {step["id"] for step in steps}]
    plan = invent_plan(rng, steps, past, rng.choice([0, 0, 1, 2]) if written else None, deepest=deepest)
    originals = [s for s in written.values() if s.get("tool") and not (s.get("fill") or "from" in s["args"])]
    if originals and rng.has("repeat", (0, 0.3, 0.8)):
        plan["steps"] += invent_copy(rng, rng.choice(originals), f"copy{len(written)}")
    return Propose(plan)


def invent_copy(rng, original, name):
    """The same calls under another id. Some take their items from a step that has yet to run."""
    copy = {"id": name, "tool": original["tool"], "args": original["args"], "again": rng.random() < 0.3}
    if "item" not in copy["args"]:
        return [copy]
    if rng.random() < 0.5:
        return [copy | {"for_each": rng.sample(range(5), 2)}]
    source = {"id": f"{name}-list", "tool": "read", "args": {"step": f"{name}-list"}}
    return [source, copy | {"for_each": f"${{{source['id']}}}"}]
