"""`erase`."""

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.values import principal_of, text_of
from planbus.client.erasure import Erasure, erase
from planbus.common.text import printable
from planbus.insight.display import counted
from planbus_schemas.errors import BadInput

_SHOWN = 20


def erase_principal(
    server: ConnectionOptions,
    principal: list[str],
    keys: list[str],
    timeout: float,
    *,
    dry_run: bool,
    json: bool,
) -> int:
    if not (whose := principal_of(principal, selects=True)):
        raise BadInput("Say whose data is to go, as in --principal tenant=acme.")
    prefixes = [text_of(prefix) for prefix in keys]
    erasure = server.execute(lambda bus: erase(bus, whose, prefixes, dry_run=dry_run, timeout=timeout))
    output.emit_result(erasure, _described(erasure), json=json)
    return 1 if erasure.left else 0


def _described(erasure: Erasure) -> str:
    runs, threads = counted(len(erasure.runs), "run"), counted(len(erasure.threads), "thread")
    verb = "Would erase" if erasure.dry_run else "Erased"
    lines = [f"{verb} {runs}, {threads} and {counted(erasure.purged_keys, 'shared key')}."]
    sections = {
        "Runs:": erasure.runs if erasure.dry_run else [],
        "Threads:": erasure.threads if erasure.dry_run else [],
        "Its runs wrote these shared keys, which stay. Add --keys PREFIX to purge them:": erasure.shared_keys,
        "These runs were started for those keys, hold their values, and go with them:": erasure.derived_runs,
        "Not erased yet. Routers go on with these:": [f"{run}: {why}." for run, why in erasure.left.items()],
    }
    for heading, names in sections.items():
        if names:
            lines += [heading, *(f"  {printable(name, 300)}" for name in names[:_SHOWN])]
        if len(names) > _SHOWN:
            lines.append(f"  and {len(names) - _SHOWN} more, which --json lists")
    return "\n".join(lines)
