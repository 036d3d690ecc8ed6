"""`run` and `wait`."""

from planbus.cli import output
from planbus.cli.attendance import Attendance, detached
from planbus.cli.logs import start_logging
from planbus.cli.planners import offer_live_tools, require_planner
from planbus.cli.process import join_callers_trace
from planbus.cli.request import Request
from planbus.cli.session import Session
from planbus.cli.source import check_models
from planbus.client.handle import RunHandle
from planbus.hosting import left_behind, run_loop, warn_of_idle_rules
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Origin


def run(session: Session, request: Request, *, detach: bool) -> int:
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
    roles = session.roles(request.run_id)
    app = roles.app if roles else None
    if app and request.to is None:
        submission.app = app.name
    # A written plan may never come to need the model of an app's own planner.
    if not detach and (session.source.models or submission.plan is None):
        check_models(app)
    if policy is not None:
        submission.policy = policy.as_data()
        warn_of_idle_rules(policy, app)
    if roles and roles.grant and roles.app and roles.app.name == submission.app:
        # Any later command on this server may be the one to go on with the run.
        submission.grant = roles.grant.as_data()

    async def main() -> int:
        async with session.place.connect() as client:
            stored = await session.stored_policy(client._bus, hosting=roles is not None and not detach)
            request.check_size(submission, policy or stored)
            if request.follows is not None and request.to is None and roles is None:
                submission.app = (await client.run(request.follows)._read()).app
            if roles and roles.app and roles.visit and roles.app.name == submission.app:
                submission.origin = Origin(roles.visit.command, await left_behind(client._bus, roles.app))

            async def submit() -> RunHandle:
                if not detach:
                    await offer_live_tools(client._bus, submission, app)
                return await client._submit(submission, request.run_id, follows=request.follows)

            if detach:
                return await detached(session, await submit())
            joins = request.run_id is not None and await client.run(request.run_id)._exists()
            if submission.plan is None and not joins:
                await require_planner(client._bus, session.place, session.source, submission.app, app)
            return await Attendance(session, client, request.plan_file).attend(roles, submit)

    return run_loop(main())


def wait(session: Session, run_id: str) -> int:
    output.reserve_stdout()
    start_logging(verbose=session.verbose)
    policy = session.policy()
    early = session.roles(run_id)

    async def main() -> int:
        async with session.place.connect() as client:
            handle = client.run(run_id)
            found = await handle._read()
            roles, file = early, session.source.app_file
            if roles and roles.app and roles.app.name != found.app and file is None:
                roles = session.roles(run_id, found.app)
            if roles:
                roles.policy = policy
            if roles and not found.end and (session.source.models or found.planned or not found.version):
                check_models(roles.app)
            if roles and roles.app and roles.app.name != found.app and not found.end:
                names = f'The run is of app "{found.app}", and {file} is app "{roles.app.name}".'
                output.note(f"{names} Something else has to serve the run's own tools.")
            pinned = found.submission.policy is not None
            await session.stored_policy(client._bus, hosting=bool(roles) and not (pinned or found.end))
            if policy is not None and pinned and policy.as_data() != found.submission.policy:
                raise BadInput(
                    f'Run "{run_id}" keeps the policy that it was submitted with, so --policy would have no '
                    "effect. Leave it out, or cancel the run and start another."
                )

            async def known() -> RunHandle:
                return handle

            return await Attendance(session, client, None).attend(roles, known)

    return run_loop(main())
