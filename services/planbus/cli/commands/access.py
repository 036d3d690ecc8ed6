"""`planbus accounts`."""

from typing import Annotated

import typer
from typer import Argument, Option

from planbus.cli import options as o
from planbus.cli import output

cli = typer.Typer(rich_markup_mode=None)


@cli.command()
def accounts(
    file: Annotated[str, Argument(metavar="FILE", help="The users, with the role and the pools of each.")],
    out: Annotated[str, Option("--out", metavar="FOLDER", help="Where the keys are kept.")],
    storage: Annotated[
        str | None, Option("--storage", metavar="SIZE", help="The most to store, in all replicas: 20Gi, say.")
    ] = None,
    json: o.Json = False,
    namespace: o.Namespace = None,
) -> int:
    """Write the NATS accounts and permissions of a deployment, and a key for each user."""
    import os
    from pathlib import Path

    from planbus.admin.accounts import CONFIGURATION, key_file, parse_size, read_users, write_accounts
    from planbus.cli.render.pages import emit_table
    from planbus.hosting.roles import run_loop
    from planbus_bus.access.accounts import hub_account
    from planbus_bus.subjects import Subjects

    subjects, folder = Subjects(namespace or os.environ.get("PLANBUS_NAMESPACE") or "default"), Path(out)
    limit = None if storage is None else parse_size(storage)
    users = run_loop(read_users(Path(file)))
    fresh = write_accounts(users, subjects, folder, limit)
    for left in sorted(set(folder.glob("*.nk")) - {key_file(folder, user) for user in users}):
        output.note(f"{left} is the key of no user now, and opens nothing once the servers have reloaded.")
    if json:
        described = {
            user.name: {
                "roles": user.roles,
                "pools": user.pools,
                "key": str(key_file(folder, user)),
                "new": user.name in fresh,
            }
            for user in users
        }
        output.emit_json(
            {
                "configuration": str(folder / CONFIGURATION),
                "account": hub_account(subjects),
                "users": described,
            }
        )
        return 0
    rows = [
        [user.name, ", ".join(user.roles), "new" if user.name in fresh else "kept", ", ".join(user.pools)]
        for user in users
    ]
    emit_table(["USER", "ROLE", "KEY", "POOLS"], rows)
    output.note(
        f"Include {folder / CONFIGURATION} in each nats-server's configuration, and reload it with SIGHUP. "
        f"Give each process its own key: NATS_NKEY={folder / 'USER.nk'}."
    )
    return 0
