"""The commands that answer questions, and stop or remove runs."""

import sys
from typing import Annotated

from typer import Argument

from planbus.cli import options as o
from planbus.cli.connection import ConnectionOptions
from planbus.cli.groups import Commands
from planbus_schemas.errors import BadInput

cli = Commands()


@cli.command()
def approve(
    run_id: o.RunId,
    question: o.SoleQuestion = None,
    by: o.By = None,
    reason: o.Reason = "",
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Approve a call or a plan."""
    from planbus.cli.steer import actions

    actions.approve_or_deny(server, run_id, question, by, reason, approved=True, json=json)


@cli.command()
def deny(
    run_id: o.RunId,
    question: o.SoleQuestion = None,
    by: o.By = None,
    reason: o.Reason = "",
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Deny a call or a plan."""
    from planbus.cli.steer import actions

    actions.approve_or_deny(server, run_id, question, by, reason, approved=False, json=json)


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
def cancel(
    run_id: o.RunId,
    by: o.By = None,
    reason: o.Reason = "",
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Stop a run, and undo what its plan can."""
    from planbus.cli.steer import actions

    actions.cancel(server, run_id, by, reason, json=json)


@cli.command()
def delete(run_id: o.RunId, by: o.By = None, *, server: ConnectionOptions) -> None:
    """Remove an ended run, with its own keys of the world."""
    from planbus.cli.steer import actions

    actions.delete(server, run_id, by)
