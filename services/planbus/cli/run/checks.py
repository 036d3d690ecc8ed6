"""`check`: validates a plan as a router would, without running it."""

import logging
from collections.abc import Callable
from typing import Any

from msgspec.structs import asdict

from planbus.app.definition import AppDefinition
from planbus.cli import output
from planbus.cli.app_options import AppOptions
from planbus.cli.connection import ConnectionOptions
from planbus.cli.logs import start_logging
from planbus.cli.plan_files import BadPlan, located, read_plan
from planbus.cli.values import pairs
from planbus.common.threads import run_loop
from planbus.hosting.loading import specs_of
from planbus.insight import display
from planbus.planner.consultation import consult_checks
from planbus.plans.context import ValidationContext
from planbus.plans.parse import parse_plan
from planbus.plans.references import INPUT
from planbus.plans.validate import validate
from planbus.policy.files import load_policy
from planbus.policy.policy import Policy
from planbus.policy.rule import RuleInput
from planbus.policy.select import select
from planbus.runs.secrets import mask_of_plan, tools_for_masking
from planbus.runs.state import Run
from planbus.runs.views import state_of
from planbus_schemas.intents import State
from planbus_schemas.messages import Stumbled, Submit
from planbus_schemas.names import checked
from planbus_schemas.plans import ANY_SIZE, Plan, Problem
from planbus_schemas.tools import CHECK, among, planning_apps, typed_apps


def check(
    server: ConnectionOptions,
    file: str,
    app_options: AppOptions,
    inputs: list[str] | None,
    policy_file: str | None,
    *,
    json: bool,
) -> int:
    output.reserve_stdout()
    # A check that raises is reported as a problem, so its traceback is not logged.
    start_logging(verbose=False)
    logging.getLogger("planbus.planner").setLevel(logging.ERROR)
    input_values = pairs("--input", inputs) if inputs else None
    policy = None if policy_file is None else load_policy(policy_file)
    try:
        data = read_plan(file)
    except BadPlan as error:
        output.note(str(error))
        if json:
            output.emit_json({"ok": False, "problems": [asdict(Problem("unreadable", str(error)))]})
        return 2
    app, to = app_options.definition(), app_options.to
    name = checked("app name", to) if to is not None else app.name if app else "default"
    plan, problems = parse_plan(data, ANY_SIZE)
    if plan is not None:
        problems = run_loop(_problems(server, data, name, app, input_values, policy))
    if json:
        output.emit_json({"ok": not problems, "problems": [asdict(problem) for problem in problems]})
    if problems:
        output.note(located(file, problems))
    elif plan and not json:
        output.emit(f"{file}: {display.counted(len(plan.steps), 'step')}, no problems.")
    return 2 if problems else 0


async def _problems(
    server: ConnectionOptions,
    data: Any,
    name: str,
    app: AppDefinition | None,
    input_values: dict[str, Any] | None,
    policy: Policy | None,
) -> list[Problem]:
    apps, inputs = None, {}
    if app:
        pools = {spec.pool: spec for spec in await specs_of(app)}
    else:
        async with server.connect() as bus:
            registry = bus.registry
            await registry.refresh()
        pools = registry.tools()
        apps, inputs = planning_apps(registry.pools), typed_apps(registry.pools)
        policy = policy or Policy.parse(select(registry.policies, Submit(app=name)).policy, "stored policy")
        if not pools:
            output.note(
                "No tools are registered here. To check against a file's, add --app FILE or --mcp FILE."
            )
        if f"{name}:{CHECK}" in registry.pools:
            output.note(f'App "{name}" has checks of its own. To run those too, add --app FILE.')
    for warning in policy.inspect(pools.values(), "of this app" if app else "here") if policy else ():
        output.note(warning)
    mask_of_plan(data, tools_for_masking(pools), name, {INPUT: input_values}, display.process_mask())
    policy = policy or Policy()
    limits = policy.limits_for({}, {})
    plan, problems = parse_plan(data, limits)
    if plan is None:
        return problems
    problems += validate(
        plan,
        ValidationContext(
            name, pools, input_values, limits, _allowed(name, policy), apps=apps, inputs=inputs
        ),
    )
    # As in a run, an app's checks see only plans that are valid.
    if app and app.name == name and not problems:
        run = Run("check", submission=Submit(app=name, input=input_values or {}))
        return await _objections(app, plan, state_of(run, pools))
    return problems


def _allowed(app: str, policy: Policy) -> Callable[[str], bool] | None:
    patterns = policy.setting("allowed_tools", RuleInput({}))[0]
    if patterns is None:
        return None
    return lambda pool: among(app, pool, patterns)


async def _objections(app: AppDefinition, plan: Plan, state: State) -> list[Problem]:
    reply = await consult_checks(app, "check", plan, state)
    if isinstance(reply, Stumbled):
        return [Problem("check", f"a check of the app raised {reply.message}. Fix the check.")]
    return [Problem("check", objection) for objection in reply.objections]
