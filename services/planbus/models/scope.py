"""What a model may use: its own app's tools, and the tools and apps that the app's `uses` adds.

In a tenant's run it may also name facts, but only if the run's `world` bounds them.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from planbus.common.text import listing, preview, suggest
from planbus.models.grounding import plan_steps
from planbus.plans.fields import unchanged
from planbus.plans.references import roots
from planbus_schemas.intents import State
from planbus_schemas.names import TENANT, principal_value
from planbus_schemas.plans import Step


def in_scope(state: State) -> State:
    """The state without the other apps' tools, and the other apps, that `uses` leaves out."""
    tools = {name: spec for name, spec in state.tools.items() if ":" not in name or _is_used(name, state)}
    apps = {name: about for name, about in state.apps.items() if _is_used(name, state)}
    return msgspec.structs.replace(state, tools=tools, apps=apps)


def _is_used(name: str, state: State) -> bool:
    """A pattern with a colon is for tools, and one without is for apps."""
    return any(fnmatchcase(name, each) for each in state.uses if (":" in each) == (":" in name))


def scope_problems(steps: list[dict[str, Any]], state: State) -> list[str]:
    """The calls that a model's plan may not make. `state` has not been through `in_scope`.

    What is out of scope gets the same message as what does not exist. The router's validator
    lists everything in the registry, so a misspelt name is left to it only if nothing is hidden.
    """
    offered = in_scope(state)
    own = {spec.app for name, spec in state.tools.items() if ":" not in name}
    hides = (len(offered.tools), len(offered.apps)) != (len(state.tools), len(state.apps))
    problems = list(_fact_problems(steps, state))
    for step in steps:
        for kind, name in _targets(step):
            known = offered.tools if kind == "tool" else offered.apps
            app, colon, bare = name.partition(":")
            if kind == "tool" and (app in own or not colon):
                allowed = (bare if colon else name) in known or not hides
            else:
                allowed = name in known or (kind == "app" and name in own)
            if not (allowed or _is_kept(step, state)):
                fix = suggest(name, known) or (f" The {kind}s are {listing(sorted(known))}." if known else "")
                problems.append(f"step {preview(step['id'])}: there is no {kind} {preview(name)}.{fix}")
    return problems


def _fact_problems(steps: list[dict[str, Any]], state: State) -> Iterator[str]:
    """With no `world`, a `wait` or an `assumes` could read any tenant's fact that a user asks for.

    A step of a submitted plan may stay, unless the model has changed a step that its key could come from.
    `steps` has each step after those that it refers to.
    """
    if state.shared_keys is not None or not principal_value(state.principal, TENANT):
        return
    if not any(step.get("wait") or step.get("assumes") for step in steps):
        return
    chosen: set[str] = set()
    for step in steps:
        keys = list(assumes) if isinstance(assumes := step.get("assumes"), dict) else []
        if _is_kept(step, state) and chosen.isdisjoint(roots([step, keys])):
            continue
        chosen.add(step["id"])
        if step.get("wait") or assumes:
            yield (
                f"step {preview(step['id'])}: a model cannot use `wait` or `assumes` in this run, which has "
                "a tenant and no `world`. Whoever starts the run must pass `world`, with that tenant's keys."
            )


def _targets(step: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The tools and apps that a step names. Malformed parts are left for the validator to reject."""
    fallbacks = step.get("fallbacks")
    for call in (step, step.get("undo"), *(fallbacks if isinstance(fallbacks, list) else ())):
        for kind in ("tool", "app"):
            if isinstance(call, dict) and isinstance(name := call.get(kind), str) and name:
                yield kind, name


def _is_kept(written: dict[str, Any], state: State) -> bool:
    """A submitted plan may name any tool, and a model that revises it may repeat such a step unchanged."""
    try:
        step = msgspec.convert(written, Step)
    except msgspec.ValidationError:
        return False
    return any(
        unchanged(step, old) and (not step.fill or step.why == old.why)
        for old in plan_steps(state)
        if old.id == step.id
    )
