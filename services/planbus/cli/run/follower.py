"""What `run`, `wait` and `fork` have in common: submitting a run, and following it or detaching from it."""

import secrets
import signal
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from typing import Any

from planbus.app.registration import HostedRun
from planbus.cli import output
from planbus.cli.render.questions import instructions
from planbus.cli.run import private, results
from planbus.cli.run.options import RunOptions
from planbus.cli.run.planners import require_planner
from planbus.cli.run.watcher import RunWatcher
from planbus.cli.serve.process import LifespanFailed, cancelled_by_signals, hosted
from planbus.client.run_client import RunClient
from planbus.client.submit import submit
from planbus.common.documents import yaml_text
from planbus.hosting.roles import Roles
from planbus.insight import display
from planbus.runs.private import host_id
from planbus.runs.state import Run
from planbus.runs.views import report_of
from planbus_bus.bus import Bus
from planbus_schemas.errors import Unreachable
from planbus_schemas.messages import Submit
from planbus_schemas.tools import STANDING


async def _leave_detached(options: RunOptions, client: RunClient) -> int:
    command = options.wait_command(client.id, with_policy=False)
    if not await client.bus.has_live(STANDING):
        output.note(f"No router is running. To go on: {command}{'' if options.app.hosts else ' --app FILE'}")
    elif options.app.models or options.app.mcp_files:
        output.note(f"--detach serves no model and no tool. If nothing else does, go on with: {command}")
    await results.print_status(client, client.id, json=options.json)
    return 0


class RunFollower:
    """Follows a run until it ends, it needs an answer that cannot be asked for here, or a signal comes."""

    def __init__(self, options: RunOptions, roles: Roles | None, plan_file: str | None = None) -> None:
        self._options, self._roles, self._plan_file = options, roles, plan_file
        self._watcher: RunWatcher | None = None
        self._code: int | None = None

    async def start(
        self,
        bus: Bus,
        submission: Submit,
        run_id: str | None,
        *,
        detach: bool,
        shares_planner: bool,
        follows: str | None = None,
    ) -> int:
        """Submit the run, or join the one that `run_id` names. Returns the exit code."""
        options, roles = self._options, self._roles
        if detach:
            return await _leave_detached(options, await submit(bus, submission, run_id, follows=follows))
        if run_id is not None and await RunClient(bus, run_id).exists():
            # Raises unless it is the same submission.
            client = await submit(bus, submission, run_id, follows=follows)
            if roles:
                await private.join(bus, roles, *await client.read_with_submission())
            return await self.follow(client)
        if submission.plan is None and submission.fork is None:
            await require_planner(bus, options, submission.app, roles.app if roles else None)
        if roles:
            run_id = run_id or secrets.token_hex(8)
            roles.command = HostedRun(run_id, host_id(run_id), shares_planner=shares_planner)
        return await self.follow(lambda: private.submit_hosted(bus, roles, submission, run_id, follows))

    async def follow(self, run: RunClient | Callable[[], Awaitable[RunClient]]) -> int:
        """`run` exists, or is a function that submits it once the roles are hosted."""
        options, roles = self._options, self._roles
        with cancelled_by_signals() as signals:
            try:
                async with hosted(roles, options.server) if roles else nullcontext():
                    client = run if isinstance(run, RunClient) else await run()
                    self._watcher = RunWatcher(client, options.server, yes=options.yes)
                    try:
                        self._code = self._print_result(await self._watcher.follow())
                    finally:
                        if signals and roles:
                            output.note("Leaving once the calls under way are done. Ctrl-C again to quit.")
            except LifespanFailed as error:
                # The run's result has been printed, and the exit code must agree with it.
                if self._code is None:
                    raise
                output.note(str(error))
        return await self._interrupted(signals[0]) if self._code is None else self._code

    def _print_result(self, run: Run) -> int:
        if (plan := results.plan_made(run)) is not None:
            return self._print_plan(run, plan)
        if self._options.json:
            output.emit_report(report_of(run))
        if run.end:
            return results.print_result(run, self._plan_file, json=self._options.json)
        output.note(f"\nRun {run.id} waits for a person.\n")
        output.note(instructions(self._options.server, list(run.questions.values())))
        output.note(f"\nThen go on with:\n  {self._wait_command(run)}")
        return 3

    def _print_plan(self, run: Run, plan: dict[str, Any]) -> int:
        options = self._options
        shown = display.process_mask().document(plan)
        output.emit(output.as_json(shown) if options.json else yaml_text(shown), styled=options.json)
        if shown["steps"] != plan["steps"]:
            output.note("The plan spells out a secret, shown as ***. Write ${input.NAME} in its place.")
        if not plan["steps"]:
            output.note("The planner answered at once, so the plan has no steps.")
        command = options.run_command(run.submission)
        output.note(f"Nothing has run. Save the plan as FILE, and run it with:\n  {command}")
        return 0

    async def _interrupted(self, number: int) -> int:
        if self._watcher is None:
            raise KeyboardInterrupt
        run = self._watcher.run
        if self._watcher.client.bus.connected:
            with suppress(Unreachable):
                run = await self._watcher.client.read()
        if self._options.json:
            output.emit_report(report_of(run))
        output.note(f"Run {run.id} is left as it is ({run.status}).")
        output.note(f"  Follow it: {self._wait_command(run)}")
        output.note(f"  Stop it:   {self._options.server.command('cancel', run.id)}")
        return 130 if number == signal.SIGINT else 128 + number

    def _wait_command(self, run: Run) -> str:
        return self._options.wait_command(run.id, with_policy=run.submission.policy is None)
