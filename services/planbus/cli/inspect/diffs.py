"""`diff`."""

import os
import re
from itertools import pairwise
from typing import Any

import msgspec
from rich.text import Text

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.plan_files import checked_plan, read_plan
from planbus.cli.render.pages import emit_rows
from planbus.client.run_client import RunClient
from planbus.common.threads import run_loop
from planbus.insight import display
from planbus.plans.diff import PlanDiff, diff, diff_lines
from planbus.runs.private import visible_pools
from planbus.runs.secrets import mask_of_plan, tools_for_masking
from planbus.runs.versions import versions_in
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.plans import Plan

_STYLES = {"+": "green", "-": "red", "~": "yellow"}
_NamedPlan = tuple[str, Plan]


def compare(server: ConnectionOptions, old: str, new: str | None, *, json: bool) -> None:
    if new is None and _is_file(old):
        raise BadInput(f"There is nothing to compare {old} with. Give a second plan file, RUN or RUN@N.")
    sides = run_loop(_sides(server, old, new))
    compared = [(a, b, _masked(diff(before, after))) for (a, before), (b, after) in pairwise(sides)]
    if json:
        data: list[Any] = [{"old": a, "new": b, **msgspec.to_builtins(found)} for a, b, found in compared]
        output.emit_json(data if new is None else data[0])
        return
    rows = [] if compared else [Text(display.one_line(f"{sides[0][0]} is the first version of the plan."))]
    for a, b, found in compared:
        rows.append(Text(display.one_line(f"{a} → {b}", 1000), "bold"))
        rows += [
            Text(line, _STYLES.get(line.lstrip()[0], "")) for line in diff_lines(found) or ["No difference."]
        ]
    emit_rows(rows)


def _masked(found: PlanDiff) -> PlanDiff:
    """Masking comes after the comparison, so that a changed secret still shows as a change."""
    mask = display.process_mask()
    return msgspec.convert(mask.document(msgspec.to_builtins(found)), PlanDiff) if mask else found


def _is_file(side: str) -> bool:
    if os.path.exists(side):
        return not os.path.isdir(side)
    return side.lower().endswith((".yaml", ".yml", ".json"))


async def _sides(server: ConnectionOptions, old: str, new: str | None) -> list[_NamedPlan]:
    """The plans to compare, each with the next. Files alone need no server."""
    names = [old] if new is None else [old, new]
    files = {name: checked_plan(read_plan(name), name) for name in names if _is_file(name)}
    if files.keys() == set(names):
        return [(name, files[name]) for name in names]
    sides: list[_NamedPlan] = []
    async with server.connect() as bus:
        for name in names:
            if name in files:
                sides.append((name, files[name]))
                continue
            versions, pinned = await _versions(bus, name)
            sides += versions[-1:] if new is not None else versions[-2:] if pinned else versions
            await _learn_secrets(bus, versions[0][0].rpartition("@")[0], list(files.values()))
    return sides


async def _learn_secrets(bus: Bus, run_id: str, plans: list[Plan]) -> None:
    """Find the secrets in plan files, assuming that they are for the same app as the run."""
    if not plans:
        return
    run = await RunClient(bus, run_id).read()
    if tools := tools_for_masking(visible_pools(run.submission.private, bus.registry.pools)):
        for plan in plans:
            mask_of_plan(msgspec.to_builtins(plan), tools, run.app, {}, display.process_mask())


async def _versions(bus: Bus, name: str) -> tuple[list[_NamedPlan], bool]:
    """A run's plan versions up to the one in RUN@N, and whether `name` had that form."""
    run_id, last = name, None
    if (match := re.fullmatch(r"(.+)@v?([0-9]{1,9})", name)) and not await RunClient(bus, name).exists():
        run_id, last = match[1], int(match[2])
    await RunClient(bus, run_id).require()
    records = [record async for _, record in bus.log.read(run_id) if record]
    plans = [version.plan for version in versions_in(records)]
    if not plans:
        raise BadInput(f'Run "{run_id}" has no accepted plan. `planbus show` gives its status.')
    if last is not None and not 1 <= last <= len(plans):
        raise BadInput(f'Run "{run_id}" has no version {last}. Name one from 1 to {len(plans)}.')
    return [(f"{run_id}@{number}", plan) for number, plan in enumerate(plans[:last], 1)], last is not None
