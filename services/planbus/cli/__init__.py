"""The `planbus` command. Each command imports what it needs when it runs, so that `--help` is fast."""

import sys
from itertools import takewhile
from typing import NoReturn

from planbus.cli import output
from planbus_schemas.errors import BadInput, PlanbusError


def main() -> NoReturn:
    output.prepare()
    arguments = sys.argv[1:]
    try:
        code = _dispatch(arguments)
    except PlanbusError as error:
        from logging import ERROR

        from planbus.cli.logs import announce

        announce(str(error), ERROR)
        _emit_json_error(arguments, error)
        code = 2
    except KeyboardInterrupt:
        _emit_json_error(arguments, BadInput("Interrupted."), interrupted=True)
        code = 130
    sys.exit(code)


def _dispatch(arguments: list[str]) -> int:
    import typer

    from planbus.cli.commands import cli

    try:
        code = typer.main.get_command(cli).main(arguments or ["--help"], "planbus", standalone_mode=False)
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "planbus")
        raise BadInput(f"{error.format_message()}\nSee `{command} --help`.") from None
    if code == 130:
        raise KeyboardInterrupt
    return int(code or 0)


def _emit_json_error(arguments: list[str], error: PlanbusError, *, interrupted: bool = False) -> None:
    """With --json, stdout holds one value even if the arguments could not be parsed."""
    if "--json" in takewhile(lambda argument: argument != "--", arguments) and not output.wrote_stdout():
        from planbus.cli.run.results import error_report

        output.emit_json(error_report(error, interrupted=interrupted))
