"""The root of the command line: its global flags, and every command under a heading.

Each folder's `commands.py` declares flags only, and imports the work when a command runs. A command
returns its exit code, or nothing for 0.
"""

from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperGroup

from planbus.cli import options as o
from planbus.cli import output
from planbus.cli.admin import commands as admin
from planbus.cli.inspect import commands as inspect
from planbus.cli.pauses import commands as pauses
from planbus.cli.run import commands as run
from planbus.cli.serve import commands as serve
from planbus.cli.steer import commands as steer
from planbus.cli.tokens import commands as tokens
from planbus.cli.triggers import commands as triggers
from planbus.cli.usage import commands as usage
from planbus.cli.world import commands as world

_HEADINGS = {
    "Run": ("init", "run", "chat", "wait", "fork", "check", "eval"),
    "Steer": ("approve", "deny", "answer", "retry", "cancel", "delete"),
    "Inspect": ("runs", "show", "explain", "trace", "diff", "tools", "world"),
    "Serve": ("up", "router", "planner", "executor", "console", "mcp"),
}


class _GroupWithHeadings(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        placed = {name for names in _HEADINGS.values() for name in names}
        rest = tuple(name for name in self.commands if name not in placed)
        for heading, names in {**_HEADINGS, "Operate": rest}.items():
            rows = [(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names]
            with formatter.section(heading):
                formatter.write_dl(rows)


cli = typer.Typer(
    cls=_GroupWithHeadings,
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for folder in (run, steer, inspect, serve, admin, pauses, usage):
    cli.add_typer(folder.cli)
cli.add_typer(world.cli, name="world")
cli.add_typer(admin.policy_cli, name="policy")
cli.add_typer(tokens.cli, name="tokens")
cli.add_typer(triggers.cli, name="triggers")


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        output.emit(f"planbus {version('planbus')}")
        raise typer.Exit


@cli.callback()
def planbus(
    context: typer.Context,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run AI agents: planners, a router and executor pools over NATS JetStream."""
    context.default_map = {context.invoked_subcommand or "": {"nats": nats, "namespace": namespace}}
