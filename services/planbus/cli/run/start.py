"""`run` and `wait`."""

import msgspec

from planbus.cli import output
from planbus.cli.app_options import check_models
from planbus.cli.logs import start_logging
from planbus.cli.plan_files import checked_plan, read_checked_plan
from planbus.cli.run import private
from planbus.cli.run.follower import RunFollower
from planbus.cli.run.options import RunOptions, RunRequest
from planbus.cli.serve.process import join_callers_trace
from planbus.cli.values import pairs, principal_of, text_of
from planbus.client.run_client import RunClient
from planbus.client.submission import make_submission
from planbus.hosting.roles import warn_of_unmatched_rules
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Submit
from planbus_schemas.names import checked


def _submission(request: RunRequest, to: str | None) -> Submit:
    """Needs no server and no app, so a mistake in the flags is reported at once."""
    if request.plan_file is None and not (request.goal and request.goal.strip()):
        raise BadInput('There is nothing to run. Give a goal, as in `planbus run "…"`, or --plan FILE.')
    if request.run_id is not None:
        checked("run id", request.run_id)
    if request.follows is not None:
        checked("run id", request.follows)
    if request.plan_only and request.plan_file is not None:
        raise BadInput("--plan-only makes a plan of a goal. To validate a file, use `planbus check FILE`.")
    plan = read_checked_plan(request.plan_file)
    return make_submission(
        request.goal and text_of(request.goal),
        plan,
        pairs("--input", request.inputs or []),
        "default" if to is None else to,
        principal_of(request.principal or []),
        pairs("--limit", request.limits or []),
        [text_of(pattern) for pattern in request.tools] if request.tools else None,
        plan_only=request.plan_only,
    )


def run(options: RunOptions, request: RunRequest, *, detach: bool) -> int:
    output.reserve_stdout()
    start_logging(verbose=options.verbose)
    if detach:
        options.check_detachable()
    submission = _submission(request, options.app.to)
    join_callers_trace()
    policy = options.policy()
    roles = options.roles()
    app = roles.app if roles else None
    if app and options.app.to is None:
        submission.app = app.name
    # A run with a given plan may never need the model of the app's own planner.
    if not detach and (options.app.models or submission.plan is None):
        check_models(app)
    if policy is not None:
        submission.policy = policy.as_data()
    if detach:
        warn_of_unmatched_rules(policy, app)
    elif roles:
        roles.policy = policy
    if app and not detach:
        submission.private = private.outline(app)
    if roles and roles.grant and app and app.name == submission.app:
        # Stored with the run, since any later command on this server may continue it.
        submission.grant = roles.grant.as_data()

    async def main(bus: Bus) -> int:
        if request.follows is not None and options.app.to is None and roles is None:
            submission.app = (await RunClient(bus, request.follows).read()).app
        governing = await options.governing_policy(bus, submission)
        if request.plan_file is not None and submission.plan is not None:
            limits = governing.limits_for(submission.principal, submission.limits)
            checked_plan(submission.plan, request.plan_file, limits)
        shares = submission.plan is None and app is not None and app.planner is None
        return await RunFollower(options, roles, request.plan_file).start(
            bus, submission, request.run_id, detach=detach, shares_planner=shares, follows=request.follows
        )

    return options.server.execute(main)


def wait(options: RunOptions, run_id: str) -> int:
    output.reserve_stdout()
    start_logging(verbose=options.verbose)
    policy = options.policy()
    preloaded = options.roles()

    async def main(bus: Bus) -> int:
        client = RunClient(bus, run_id)
        found, submission = await client.read_with_submission()
        roles, file, name = preloaded, options.app.app_file, submission.app
        if roles and roles.app and roles.app.name != name and file is None:
            roles = options.roles(submission.private.app if submission.private else name)
        if roles and not found.end and (options.app.models or found.planning.planned or not found.version):
            check_models(roles.app)
        if roles and roles.app and roles.app.name != name and not (found.end or submission.private):
            names = f'The run is of app "{name}", and {file} is app "{roles.app.name}".'
            output.note(f"{names} Something else has to serve the run's own tools.")
        if policy is not None and submission.policy not in (None, policy.as_data()):
            raise BadInput(
                f'Run "{run_id}" keeps the policy that it was submitted with, so --policy would have no '
                "effect. Leave it out, or cancel the run and start another."
            )
        if roles:
            roles.policy = policy
            submission = await private.join(bus, roles, found, submission)
        if policy is not None and not found.end:
            if not (roles and roles.command and roles.command.submitted):
                raise BadInput(f'This command does not host run "{run_id}", so leave out --policy.')
            submission = msgspec.structs.replace(submission, policy=policy.as_data())
        if not found.end:
            await options.governing_policy(bus, submission)
        return await RunFollower(options, roles).follow(client)

    return options.server.execute(main)
