"""`run` and `wait`."""

import msgspec

from planbus.cli import output
from planbus.cli.app_options import check_models
from planbus.cli.logs import start_logging
from planbus.cli.run import private
from planbus.cli.run.follower import RunFollower, detached
from planbus.cli.run.options import RunOptions
from planbus.cli.run.planners import require_planner
from planbus.cli.run.request import Request
from planbus.cli.serve.process import join_callers_trace
from planbus.hosting.roles import run_loop, warn_of_unmatched_rules
from planbus_schemas.errors import BadInput


def run(session: RunOptions, request: Request, *, detach: bool) -> int:
    output.reserve_stdout()
    start_logging(verbose=session.verbose)
    if detach and (session.yes or session.grant_file is not None or session.concurrency is not None):
        raise BadInput(
            "--detach hosts and approves nothing, so --yes, --grant and --concurrency would have no effect. "
            "Give them to `planbus wait`."
        )
    submission = request.submission()
    join_callers_trace()
    policy = session.policy()
    roles = session.roles()
    app = roles.app if roles else None
    if app and request.to is None:
        submission.app = app.name
    # A written plan may never come to need the model of an app's own planner.
    if not detach and (session.source.models or submission.plan is None):
        check_models(app)
    if policy is not None:
        submission.policy = policy.as_data()
    if detach:
        warn_of_unmatched_rules(policy, app)
    elif roles:
        roles.policy = policy
    if app and not detach:
        submission.private = private.outline(app)
    if roles and roles.grant and roles.app and roles.app.name == submission.app:
        # Any later command on this server may be the one to go on with the run.
        submission.grant = roles.grant.as_data()

    async def main() -> int:
        async with session.place.connect() as client:
            if request.follows is not None and request.to is None and roles is None:
                submission.app = (await client.run(request.follows)._read()).app
            request.check_size(submission, await session.governing_policy(client._bus, submission))
            if detach:
                handle = await client._submit(submission, request.run_id, follows=request.follows)
                return await detached(session, handle)
            attendance = RunFollower(session, client, request.plan_file)
            if request.run_id is not None and await client.run(request.run_id)._exists():
                # Raises unless it is the same submission.
                handle = await client._submit(submission, request.run_id, follows=request.follows)
                return await attendance.join(roles, handle)
            if submission.plan is None:
                await require_planner(client._bus, session.place, session.source, submission.app, app)
            shares = submission.plan is None and app is not None and app._planner is None
            submit = private.submitter(
                client, roles, submission, request.run_id, shares_planner=shares, follows=request.follows
            )
            return await attendance.attend(roles, submit)

    return run_loop(main())


def wait(session: RunOptions, run_id: str) -> int:
    output.reserve_stdout()
    start_logging(verbose=session.verbose)
    policy = session.policy()
    early = session.roles()

    async def main() -> int:
        async with session.place.connect() as client:
            handle = client.run(run_id)
            found, submission = await private.submission_of(handle)
            roles, file, name = early, session.source.app_file, submission.app
            if roles and roles.app and roles.app.name != name and file is None:
                roles = session.roles(submission.private.app if submission.private else name)
            if roles and not found.end and (session.source.models or found.planned or not found.version):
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
                submission = await private.join(client._bus, roles, found, submission)
            if policy is not None and not found.end:
                if not (roles and roles.command and roles.command.submitted):
                    raise BadInput(f'This command does not host run "{run_id}", so leave out --policy.')
                submission = msgspec.structs.replace(submission, policy=policy.as_data())
            if not found.end:
                await session.governing_policy(client._bus, submission)
            return await RunFollower(session, client, None).follow(roles, handle)

    return run_loop(main())
