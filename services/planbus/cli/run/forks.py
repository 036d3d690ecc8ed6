"""`fork`: prints what the new run reuses and repeats, and then follows it as `run` does."""

from planbus.cli import output
from planbus.cli.app_options import check_models
from planbus.cli.logs import start_logging
from planbus.cli.plan_files import read_checked_plan
from planbus.cli.run import private
from planbus.cli.run.follower import RunFollower
from planbus.cli.run.options import RunOptions
from planbus.cli.serve.process import join_callers_trace
from planbus.cli.values import pairs
from planbus.client.run_client import RunClient
from planbus.common.text import abridged
from planbus.insight import display
from planbus.runs.private import is_adopted
from planbus.runs.side_effects import FATES
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Fork
from planbus_schemas.names import checked
from planbus_schemas.outcomes import ForkPreview
from planbus_schemas.tools import RUN, name_in

_MAX_NAMED = 20


def fork(
    options: RunOptions,
    point: Fork,
    *,
    plan_file: str | None,
    inputs: list[str],
    limits: list[str],
    run_id: str | None,
    dry_run: bool,
    detach: bool,
) -> int:
    output.reserve_stdout()
    start_logging(verbose=options.verbose)
    if detach:
        options.check_detachable()
    if run_id is not None:
        checked("run id", run_id)
    edits = read_checked_plan(plan_file), pairs("--input", inputs), pairs("--limit", limits)
    policy = options.policy()
    join_callers_trace()

    async def main(bus: Bus) -> int:
        source = RunClient(bus, point.run_id)
        submission, preview = await source.prepare_fork(point, *edits)
        if dry_run and options.json:
            output.emit_json(preview)
        else:
            (output.emit if dry_run else output.note)(describe(preview, submission.app))
        if not (await source.read()).end:
            stop = options.server.command("cancel", source.id)
            output.note(f"Run {source.id} has not ended, and may yet do the same things. To stop it: {stop}")
        if dry_run:
            return 0
        roles = options.roles(submission.app)
        if policy is not None:
            submission.policy = policy.as_data()
        shares = submission.private is not None and submission.private.shares_planner
        if roles and roles.app:
            if roles.app.name != submission.app:
                raise BadInput(
                    f'Run "{source.id}" is of app "{submission.app}", and so is its fork, but '
                    f'{options.app.app_file} is app "{roles.app.name}". Give --app that app\'s file.'
                )
            if options.app.models and not detach:
                check_models(roles.app)
            submission.grant = roles.grant.as_data() if roles.grant else submission.grant
            shares = roles.app.planner is None and (
                shares or (not submission.private and (await source.read()).planning.planned)
            )
            if not detach:
                submission.private = private.outline(roles.app, adopted=is_adopted(submission))
        await options.governing_policy(bus, submission)
        follower = RunFollower(options, roles, plan_file)
        return await follower.start(bus, submission, run_id, detach=detach, shares_planner=shares)

    return options.server.execute(main)


def describe(preview: ForkPreview, app: str) -> str:
    start = f"at version {preview.plan_version} of its plan" if preview.plan_version else "from its goal"
    runs = _step_list(preview.to_run) if preview.plan_version or preview.to_run else "what is planned"
    lines = [
        f"A fork of run {preview.source}, {start}.",
        f"  Reuses: {_step_list(preview.reused)}",
        f"  Runs:   {runs}",
        f"  Repeats {display.counted(len(preview.repeats), 'side effect')}, each after a new approval:"
        if preview.repeats
        else "  Repeats no side effect.",
    ]
    for effect in preview.repeats:
        owner, _, tool = effect.pool.partition(":")
        call = f"a child run of app {owner}" if tool == RUN else name_in(app, effect.pool)
        where = "" if effect.run_id == preview.source else f" in run {effect.run_id}"
        lines.append(f"    {effect.step}: {call} {effect.args}, which {FATES[effect.fate]}{where}")
        lines += [f"      {each}" for each in effect.within]
    return display.visible("\n".join(lines))


def _step_list(keys: list[str]) -> str:
    return abridged(keys, _MAX_NAMED) or "nothing"
