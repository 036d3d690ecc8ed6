"""The commands that answer questions, and retry, stop or remove runs."""

import sys
from typing import Annotated

from typer import Argument, Option

from planbus.cli import options as o
from planbus.cli.connection import ConnectionOptions
from planbus.cli.filters import FilterOptions
from planbus.cli.groups import Commands, Without
from planbus_schemas.errors import BadInput

cli = Commands()

_Run = Annotated[str | None, Argument(metavar="RUN", help="A run's id. Leave it out to use filters.")]
_DryRun = Annotated[bool, Option("--dry-run", help="Say what would be done, and do nothing.")]
_Yes = Annotated[bool, Option("--yes", "-y", help="With filters: do not ask before acting on those shown.")]
_QuestionFilters = Annotated[FilterOptions, Without(["status", "error"])]


def _check_target(run_id: str | None, filters: FilterOptions, **needs_filters: bool) -> None:
    if run_id is None and not filters.given:
        raise BadInput("Name a run, or give a filter such as --principal tenant=acme or --since 12h.")
    if run_id is not None and filters.given:
        raise BadInput("Give a run or filters, not both.")
    if run_id is not None and (flag := next((name for name, on in needs_filters.items() if on), None)):
        raise BadInput(
            f"--{flag.replace('_', '-')} goes with filters, and not with one run. Nothing was done."
        )


@cli.command()
def approve(
    run_id: _Run = None,
    question: o.SoleQuestion = None,
    args: Annotated[
        str | None, Option("--args", metavar="JSON", help="Correct the call: an object of arguments.")
    ] = None,
    arg: Annotated[
        list[str] | None, Option("--arg", metavar="KEY=VALUE", help="Correct one argument. Repeatable.")
    ] = None,
    by: o.By = None,
    reason: o.Reason = "",
    yes: _Yes = False,
    dry_run: _DryRun = False,
    json: o.Json = False,
    *,
    filters: _QuestionFilters,
    server: ConnectionOptions,
) -> int:
    """Approve a call or a plan, or all that match."""
    from planbus.cli.steer import actions

    _check_target(run_id, filters, dry_run=dry_run)
    if run_id is not None:
        actions.approve_or_deny(
            server, run_id, question, by, reason, args, arg or [], approved=True, json=json
        )
        return 0
    if args is not None or arg:
        raise BadInput("A correction is for one call. Name its run, and leave out the filters.")
    from planbus.cli.steer import bulk

    where = filters.parsed()
    return bulk.approve_or_deny(server, where, by, reason, approved=True, yes=yes, dry_run=dry_run, json=json)


@cli.command()
def deny(
    run_id: _Run = None,
    question: o.SoleQuestion = None,
    by: o.By = None,
    reason: o.Reason = "",
    yes: _Yes = False,
    dry_run: _DryRun = False,
    json: o.Json = False,
    *,
    filters: _QuestionFilters,
    server: ConnectionOptions,
) -> int:
    """Deny a call or a plan, or all that match."""
    from planbus.cli.steer import actions

    _check_target(run_id, filters, dry_run=dry_run)
    if run_id is not None:
        actions.approve_or_deny(server, run_id, question, by, reason, None, [], approved=False, json=json)
        return 0
    from planbus.cli.steer import bulk

    where = filters.parsed()
    return bulk.approve_or_deny(
        server, where, by, reason, approved=False, yes=yes, dry_run=dry_run, json=json
    )


# Unknown options pass as arguments, so that a negative number needs no `--` before it.
@cli.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
def answer(
    run_id: o.RunId,
    question: Annotated[str, Argument(metavar="QUESTION", help="The question's id.")],
    value: Annotated[str, Argument(metavar="VALUE", help="JSON where it parses, else text.")],
    by: o.By = None,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Answer a clarification, or resolve an unknown outcome."""
    from planbus.cli.steer import actions

    if value.startswith("--") and "--" not in sys.argv:
        raise BadInput(f"No such option: {value}. If that is the answer, put `--` before it.")
    actions.answer(server, run_id, question, value, by, json=json)


@cli.command()
def retry(
    run_id: _Run = None,
    again: Annotated[bool, Option("--again", help="Also those that are retries themselves.")] = False,
    dry_run: _DryRun = False,
    json: o.Json = False,
    *,
    filters: FilterOptions,
    server: ConnectionOptions,
) -> int:
    """Go on from where a run failed, or all that match. Each is retried only once."""
    from planbus.cli.steer import bulk

    _check_target(run_id, filters, again=again)
    if run_id is None:
        return bulk.retry(server, filters.parsed(), again=again, dry_run=dry_run, json=json)
    bulk.retry_one(server, run_id, dry_run=dry_run, json=json)
    return 0


@cli.command()
def cancel(
    run_id: _Run = None,
    by: o.By = None,
    reason: o.Reason = "",
    dry_run: _DryRun = False,
    json: o.Json = False,
    *,
    filters: Annotated[FilterOptions, Without(["error"])],
    server: ConnectionOptions,
) -> int:
    """Stop a run, or all that match, and undo what their plans can."""
    from planbus.cli.steer import actions

    _check_target(run_id, filters, dry_run=dry_run)
    if run_id is not None:
        actions.cancel(server, run_id, by, reason, json=json)
        return 0
    from planbus.cli.steer import bulk

    return bulk.cancel(server, filters.parsed(), by, reason, dry_run=dry_run, json=json)


@cli.command()
def delete(
    run_id: _Run = None,
    by: o.By = None,
    dry_run: _DryRun = False,
    json: o.Json = False,
    *,
    filters: FilterOptions,
    server: ConnectionOptions,
) -> int:
    """Remove an ended run, or all that match, with their own keys of the world."""
    from planbus.cli.steer import actions

    _check_target(run_id, filters, dry_run=dry_run)
    if run_id is not None:
        actions.delete(server, run_id, by, json=json)
        return 0
    from planbus.cli.steer import bulk

    return bulk.delete(server, filters.parsed(), by, dry_run=dry_run, json=json)
