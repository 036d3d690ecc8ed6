"""Private hosting: the app that `run`, `wait` or `fork` hosts serves only that command's run."""

import secrets

import msgspec

from planbus.app.definition import AppDefinition
from planbus.app.registration import HostedRun
from planbus.cli import output
from planbus.cli.run.planners import note_lack_of_tools
from planbus.client.listing import agents_per_pool
from planbus.client.run_client import RunClient
from planbus.client.submit import submit
from planbus.hosting.roles import Roles
from planbus.plans.parse import parse_plan
from planbus.runs.private import host_id, is_adopted
from planbus.runs.state import Run
from planbus_bus.bus import Bus
from planbus_schemas.messages import Submit
from planbus_schemas.plans import ANY_SIZE
from planbus_schemas.tools import PLANNER, PrivateApp, ToolSpec, tool_of


def outline(app: AppDefinition, *, adopted: bool = False) -> PrivateApp:
    """Enough of the app to select a policy, before its MCP servers have listed their tools."""
    has_tools = bool(app.tools or app.servers)
    return PrivateApp(app=app.name, specs=[ToolSpec(app=app.name, name="tool")] * has_tools, adopted=adopted)


async def submit_hosted(
    bus: Bus, roles: Roles | None, submission: Submit, run_id: str | None, follows: str | None
) -> RunClient:
    """Call it once `roles` are hosted, since only then are the app's definitions complete."""
    command = roles.command if roles else None
    if roles and command and command.hosted:
        adopted = submission.private is not None and submission.private.adopted
        submission.private = msgspec.structs.replace(command.hosted, adopted=adopted)
        await note_lack_of_tools(bus, roles.app, command.hosted)
    client = await submit(bus, submission, run_id, follows=follows)
    if command:
        command.submitted = True
    return client


async def join(bus: Bus, roles: Roles, run: Run, submission: Submit) -> Submit:
    """Host the app for an existing run, unless services do. Returns the resulting submission."""
    app, private = roles.app, submission.private
    assert app
    # No run uses the queues of a random host id, so by default the command is only a router.
    roles.command = HostedRun(run.id, secrets.token_hex(8))
    if run.end:
        return submission
    if private and private.app != app.name:
        output.note(f'Run {run.id} needs app "{private.app}" from --app, and this is app "{app.name}".')
        return submission
    if not (private or submission.origin or _uses(submission, app)):
        output.note(
            f'Run {run.id} is of app "{submission.app}", and this is app "{app.name}". This only follows it.'
        )
        return submission
    if not (private or submission.origin) and await _has_services(bus, app):
        output.note(
            f'Services are running app "{app.name}", and run {run.id} is theirs. This only follows it.'
        )
        return submission
    shares_planner = (
        private.shares_planner if private else f"{app.name}:{PLANNER}" in await agents_per_pool(bus)
    )
    roles.command = HostedRun(
        run.id,
        (private and private.id) or host_id(run.id),
        submitted=True,
        shares_planner=shares_planner and app.planner is None,
        policy=None if roles.policy is None else roles.policy.as_data(),
    )
    return msgspec.structs.replace(submission, private=outline(app, adopted=is_adopted(submission)))


def _uses(submission: Submit, app: AppDefinition) -> bool:
    """Whether the run is the app's, or was submitted with a plan that calls it."""
    plan = None if submission.plan is None else parse_plan(submission.plan, ANY_SIZE)[0]
    tools = map(tool_of, plan.steps if plan else ())
    return submission.app == app.name or any(tool.startswith(f"{app.name}:") for tool in tools)


async def _has_services(bus: Bus, app: AppDefinition) -> bool:
    """Whether services are alive for the tools, or for the planner of a command that has no tools."""
    served = {pool for pool in await agents_per_pool(bus) if "#" not in pool}
    if not (app.tools or app.servers):
        return f"{app.name}:{PLANNER}" in served
    return any(pool.startswith(f"{app.name}:") and ":@" not in pool for pool in served)
