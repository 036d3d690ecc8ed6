"""`runs` and `tools`."""

from collections import Counter

import msgspec

from planbus.app.registration import has_private_secret_marks
from planbus.cli import output
from planbus.cli.app_options import AppOptions
from planbus.cli.connection import ConnectionOptions
from planbus.cli.logs import start_logging
from planbus.cli.render.pages import emit_listing
from planbus.client.client import Client
from planbus.client.filters import ALL_RUNS, RunFilter
from planbus.client.listing import agents_per_pool, find_runs
from planbus.common.threads import run_loop
from planbus.history.secrets import SecretCollector
from planbus.hosting.loading import specs_of
from planbus.insight import display
from planbus.runs.secrets import tools_for_masking
from planbus_bus.bus import Bus
from planbus_schemas.names import principal_value
from planbus_schemas.outcomes import Summary
from planbus_schemas.tools import ToolSpec, name_in


def runs(server: ConnectionOptions, where: RunFilter, limit: int, *, json: bool) -> None:
    async def read(bus: Bus) -> list[Summary]:
        found = await find_runs(bus, where, limit)
        await bus.registry.refresh()
        # A goal may contain a value that its plan passes as a secret.
        has_secrets = tools_for_masking(bus.registry.pools) or await has_private_secret_marks(bus)
        for run in found:
            if has_secrets and run.goal:
                await SecretCollector(bus.log, bus.registry, display.process_mask()).collect(run.run_id)
                run.goal = display.process_mask().listed_goal(run.goal)
        return found

    found = server.execute(read)
    heads = ["RUN", "STATUS", "STARTED", "APP", "TENANT", "ERROR", "GOAL"]
    rows = [_run_row(run) for run in found]
    shown = [n for n, head in enumerate(heads) if head not in ("TENANT", "ERROR") or any(r[n] for r in rows)]
    empty = "There are no runs. `planbus run` starts one." if where == ALL_RUNS else "No run matches."
    if where.status and where == RunFilter(status=where.status):
        empty = f"No run is {where.status}."
    table = ([row[n] for n in shown] for row in rows)
    emit_listing(found, [heads[n] for n in shown], table, empty, json=json)


def _run_row(run: Summary) -> list[str]:
    links = {"child of": run.parent, "retry of": run.retry_of, "retried as": run.retried_as}
    goal = "".join(f"({link} {other}) " for link, other in links.items() if other) + (run.goal or "")
    tenant = principal_value(run.principal, "tenant")
    return [run.run_id, run.status, _when(run.started_at), run.app, tenant, run.error or "", goal]


def _when(at: float | None) -> str:
    return "not yet" if at is None else output.local_time(at)


def tools(server: ConnectionOptions, app_options: AppOptions, *, json: bool) -> None:
    async def read(bus: Bus) -> tuple[list[ToolSpec], Counter[str], set[str]]:
        specs = await Client(bus).tools()
        return specs, await agents_per_pool(bus), {s.pool for s in specs if bus.registry.pause_of(s.pool)}

    output.reserve_stdout()
    start_logging(verbose=False)
    home, live, paused = app_options.to or "default", None, set[str]()
    if (app := app_options.definition(check_name=True)) is None:
        specs, live, paused = server.execute(read)
    else:
        home, specs = app.name, run_loop(specs_of(app))
    counted = [(spec, None if live is None else live[spec.pool]) for spec in specs]
    data = [
        {**msgspec.to_builtins(spec), "executors": count, "paused": spec.pool in paused}
        for spec, count in counted
    ]
    heads = ["TOOL", "EFFECT", "IDEMPOTENT", *([] if live is None else ["EXECUTORS"]), "DESCRIPTION"]
    start = server.command("executor", app="FILE")
    empty = f"No tools are registered. Start `{start}`, or with --mcp FILE."
    rows = (_row(spec, home, count, spec.pool in paused) for spec, count in counted)
    emit_listing(data, heads, rows, app_options.lack_of_tools() if app else empty, json=json)


def _row(spec: ToolSpec, home: str, executors: int | None, paused: bool) -> list[str]:
    return [
        name_in(home, spec.pool),
        spec.effect,
        "yes" if spec.idempotent else "no",
        *([] if executors is None else [f"{executors}{', paused' * paused}"]),
        spec.description.partition("\n")[0],
    ]
