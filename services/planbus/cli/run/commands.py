"""The commands that start, follow and try out runs. Each returns its exit code."""

from typing import Annotated

from typer import Argument, Option

from planbus.cli import options as o
from planbus.cli.app_options import AppOptions, ToolOptions
from planbus.cli.connection import ConnectionOptions
from planbus.cli.groups import Commands, Without
from planbus.cli.run.options import RunOptions, RunRequest

cli = Commands()


@cli.command()
def init(
    folder: Annotated[str, Argument(metavar="FOLDER", help="Where to write. It is made if need be.")] = ".",
    json: o.Json = False,
) -> None:
    """Write a small working app, with a policy and a test."""
    from planbus.cli.run import scaffold

    scaffold.init(folder, json=json)


@cli.command()
def run(
    request: RunRequest,
    options: RunOptions,
    detach: Annotated[bool, Option("--detach", help="Print the run's id once it is stored.")] = False,
) -> int:
    """Submit a goal or a plan, and follow it to its end.

    \b
      planbus run "what changed this week?" --model openai:MODEL --mcp mcp.json
      planbus run --plan plan.yaml --app app.py

    With --app, --mcp or --model, this process hosts those, and a router unless one is running.
    Exits with 0 on success, 1 on failure, 2 on bad input, and 3 if the run waits for a person.
    """
    from planbus.cli.run import start

    return start.run(options, request, detach=detach)


@cli.command()
def chat(
    thread: Annotated[
        str | None, Option("--thread", metavar="ID", help="Go on with this thread, or name a new one.")
    ] = None,
    principal: o.Principal = None,
    *,
    options: Annotated[RunOptions, Without(["json"])],
) -> int:
    """Talk to an app, one message a line.

    \b
      planbus chat --app app.py --model openai:MODEL

    It hosts what `run` would. Type /approve or /deny for an approval, and /cancel to stop a run. At the end
    of its input it exits with 0, with 1 if a message or a run failed, or with 3 if one waits for a person.
    """
    from planbus.cli.run import chat

    return chat.chat(options, thread, principal or [])


@cli.command()
def wait(run_id: o.RunId, options: Annotated[RunOptions, Without(["to"])]) -> int:
    """Follow a run to its end, as `run` does."""
    from planbus.cli.run import start

    return start.wait(options, run_id)


@cli.command()
def fork(
    source_id: o.RunId,
    before: Annotated[
        str | None,
        Option("--before", metavar="STEP", help="Run this step again, and all that depends on it."),
    ] = None,
    version: Annotated[
        int | None,
        Option("--at-version", metavar="N", min=1, help="Start from where the run took this plan."),
    ] = None,
    plan: Annotated[
        str | None, Option("--plan", metavar="FILE", help="An edited plan to go on with.")
    ] = None,
    inputs: o.Inputs = None,
    limits: Annotated[
        list[str] | None, Option("--limit", metavar="NAME=N", help="Replace a limit of the run. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what it would reuse and repeat.")] = False,
    run_id: Annotated[str | None, Option("--id", metavar="RUN", help="Name the new run.")] = None,
    *,
    options: Annotated[RunOptions, Without(["to"])],
    detach: Annotated[bool, Option("--detach", help="Print the new run's id once it is stored.")] = False,
) -> int:
    """Start a new run that reuses the results of another.

    By default it goes on from where that run failed. A side effect that it would repeat is named, and needs
    an approval whatever the policy allows. It hosts, follows and exits as `run` does.
    """
    from planbus.cli.run import forks
    from planbus_schemas.messages import Fork

    return forks.fork(
        options,
        Fork(source_id, before, version),
        plan_file=plan,
        inputs=inputs or [],
        limits=limits or [],
        run_id=run_id,
        dry_run=dry_run,
        detach=detach,
    )


@cli.command()
def check(
    plan: Annotated[str, Argument(metavar="PLAN", help="A plan file, in YAML or JSON.")],
    app: ToolOptions,
    inputs: o.Inputs = None,
    policy: o.PolicyFile = None,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> int:
    """Validate a plan, and run nothing. With --app or --mcp, no server is needed."""
    from planbus.cli.run import checks

    return checks.check(server, plan, app, inputs, policy, json=json)


@cli.command("eval")
def evaluate(
    cases: Annotated[str, Argument(metavar="CASES", help="A file of cases, in YAML or JSON.")],
    app: AppOptions,
    policy: o.PolicyFile = None,
    grant: o.GrantFile = None,
    names: Annotated[
        list[str] | None, Option("--case", metavar="NAME", help="Only this case, or pattern. Repeatable.")
    ] = None,
    repeats: Annotated[int, Option("--repeats", metavar="N", help="Try each case this often.")] = 1,
    threshold: Annotated[
        float, Option("--threshold", metavar="SHARE", help="The share of trials that must pass.")
    ] = 1.0,
    record: Annotated[
        str | None, Option("--record", metavar="FILE", help="Keep the model's replies in this file.")
    ] = None,
    replay: Annotated[
        str | None, Option("--replay", metavar="FILE", help="Use recorded replies in place of a model.")
    ] = None,
    json: o.Json = False,
    verbose: o.Verbose = False,
) -> int:
    """Test a planner, or score whole runs, on a file of cases.

    It needs no server. Exits with 0 if enough trials pass, 1 if too few do, and 2 on bad input or if the
    model gives no reply.
    """
    from planbus.cli.run import evals

    return evals.score(
        cases,
        app,
        names or [],
        repeats=repeats,
        threshold=threshold,
        policy=policy,
        grant=grant,
        record=record,
        replay=replay,
        json=json,
        verbose=verbose,
    )
