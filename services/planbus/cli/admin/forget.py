"""`tools --forget`."""

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.run import prompts
from planbus.client.dependents import Dependent, dependents_of, describe
from planbus.client.listing import agents_per_pool
from planbus.common.text import preview, suggest
from planbus.insight import display
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.tools import pool_of


def forget(server: ConnectionOptions, name: str, app: str | None, *, force: bool, json: bool) -> None:
    pool = pool_of(app or "default", name)

    async def main(bus: Bus) -> tuple[list[str], list[Dependent]]:
        pools = await _unserved_pools(bus, pool)
        if dependents := await dependents_of(bus, set(pools)):
            count = display.counted(len(dependents), "live run")
            warning = f"Forgetting {pool} would affect {count}:\n{describe(dependents)}"
            if force:
                output.note(warning)
            else:
                await _confirm(warning, ask=prompts.is_interactive() and not json)
                # A service may have started while the question was open.
                pools = await _unserved_pools(bus, pool)
        await bus.registry.unregister(pools)
        return pools, dependents

    pools, dependents = server.execute(main)
    total = f" ({len(pools):,} in all)" if pool.endswith("*") else ""
    result = {"forgotten": pool} | ({"runs": [each.run_id for each in dependents]} if dependents else {})
    output.emit_result(result, f"Forgot {pool}{total}.", json=json)


async def _unserved_pools(bus: Bus, pattern: str) -> list[str]:
    registry = bus.registry
    await registry.refresh()
    home, _, tool = pattern.partition(":")
    pools = [
        each for each, spec in registry.pools.items() if each == pattern or (spec.app, "*") == (home, tool)
    ]
    if not pools:
        fix = suggest(pattern, registry.pools) or " `planbus tools` lists the tools."
        raise BadInput(f"The registry has no {preview(pattern)}.{fix}")
    servers = await agents_per_pool(bus)
    if served := next((each for each in pools if servers[each]), None):
        raise BadInput(
            f'"{served}" is still served, by {display.counted(servers[served], "agent")}. '
            "Stop what serves it, and then forget it."
        )
    return pools


async def _confirm(warning: str, *, ask: bool) -> None:
    if not ask:
        raise BadInput(f"{warning}\nNothing was forgotten. Let them end or cancel them, or add --force.")
    if not await prompts.confirm(f"{warning}\nTheir calls to it will fail. Forget it?"):
        raise BadInput("Nothing was forgotten.")
