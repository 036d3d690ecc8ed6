"""Validates a caller's arguments, and builds a submission from them."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from planbus.common.config import parse_strict
from planbus.common.serialize.encoder import BadResult, to_json
from planbus.plans.parse import plan_data
from planbus.policy.key_acl import KeyPatterns, checked_world
from planbus.policy.settings import Bounds
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Submit, WorldKeys
from planbus_schemas.names import checked
from planbus_schemas.plans import Limits, Plan


def json_value(what: str, value: Any) -> Any:
    try:
        data = to_json(value)
    except BadResult as error:
        raise BadInput(f"The {what} {error}.") from None
    if (size := len(msgspec.json.encode(data))) > (limit := Limits().value_bytes):
        raise BadInput(
            f"The {what} is {size} bytes, and the most is {limit}. Pass the path of a file instead."
        )
    return data


def json_mapping(what: str, value: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise BadInput(f"`{what}` must be a mapping of names to values, not a {type(value).__name__}.")
    data: dict[str, Any] = json_value(what, dict(value or {}))
    return data


def _limits(limits: Mapping[str, float]) -> dict[str, Any]:
    return parse_strict(Bounds, json_mapping("limits", limits), "limits").model_dump(exclude_none=True)


def make_submission(
    goal: str | None,
    plan: Plan | Mapping[str, Any] | None,
    input: Mapping[str, Any] | None,
    app: str,
    principal: Mapping[str, Any] | None,
    limits: Mapping[str, float] | None,
    tools: Sequence[str] | None,
    *,
    plan_only: bool = False,
    world: KeyPatterns | WorldKeys | None = None,
) -> Submit:
    if not isinstance(goal, str | None):
        raise BadInput(f"A goal is text, not a {type(goal).__name__}. Pass a plan as plan=.")
    if plan is None and not (goal and goal.strip()):
        raise BadInput("Give a goal for the app's planner, or a plan.")
    if tools is not None and (isinstance(tools, str) or not all(isinstance(tool, str) for tool in tools)):
        raise BadInput('`tools` is a list of names or patterns, such as ["search", "fs.*"].')
    return Submit(
        app=checked("app name", app),
        goal=json_value("goal", goal),
        plan=None if plan is None else plan_data(plan, to_json),
        input=json_mapping("input", input),
        principal=json_mapping("principal", principal),
        limits=_limits(limits) if limits else {},
        tools=None if tools is None else list(tools),
        plan_only=bool(plan_only),
        world=checked_world(world),
    )
