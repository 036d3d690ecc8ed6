"""The commands that read a run's log for whoever debugs it. Each returns its exit code."""

from typing import Annotated

import typer
from typer import Option

from planbus.cli import options as o
from planbus.cli.connection import ConnectionOptions

cli = typer.Typer(rich_markup_mode=None)


@cli.command()
def trace(
    run: o.RunId,
    everything: Annotated[bool, Option("--all", help="Fold nothing.")] = False,
    step: Annotated[
        str | None, Option("--step", metavar="STEP", help="Only this step or item, with nothing folded.")
    ] = None,
    width: Annotated[
        int | None,
        Option("--width", metavar="N", min=40, max=1000, help="Default: the terminal's, else 120."),
    ] = None,
    json: o.Json = False,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """Draw a run as a waterfall across planner, router and executors."""
    from planbus.cli.inspect import traces

    return traces.trace(
        ConnectionOptions(nats, namespace), run, everything=everything, step=step, width=width, json=json
    )


@cli.command()
def explain(
    run: o.RunId,
    everything: Annotated[bool, Option("--all", help="Tell every decision, however routine.")] = False,
    json: o.Json = False,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """Say which layer a failure or a delay lay with, and tell the run's story."""
    from planbus.cli.inspect import explanations

    return explanations.explain(ConnectionOptions(nats, namespace), run, everything=everything, json=json)
