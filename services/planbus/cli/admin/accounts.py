"""`accounts`."""

import os
from pathlib import Path

from planbus.admin.accounts import CONFIGURATION, key_file, parse_size, read_users, write_accounts
from planbus.cli import output
from planbus.cli.render.pages import emit_table
from planbus.common.threads import run_loop
from planbus_bus.access.accounts import hub_account
from planbus_bus.subjects import Subjects


def write(file: str, out: str, storage: str | None, namespace: str | None, *, json: bool) -> None:
    subjects, folder = Subjects(namespace or os.environ.get("PLANBUS_NAMESPACE") or "default"), Path(out)
    limit = None if storage is None else parse_size(storage)
    users = run_loop(read_users(Path(file)))
    created = write_accounts(users, subjects, folder, limit)
    for unused in sorted(set(folder.glob("*.nk")) - {key_file(folder, user) for user in users}):
        output.note(f"{unused} belongs to no user now, and stops working once the servers have reloaded.")
    if json:
        described = {
            user.name: {
                "roles": user.roles,
                "pools": user.pools,
                "key": str(key_file(folder, user)),
                "new": user.name in created,
            }
            for user in users
        }
        configuration, account = str(folder / CONFIGURATION), hub_account(subjects)
        output.emit_json({"configuration": configuration, "account": account, "users": described})
        return
    rows = [
        [user.name, ", ".join(user.roles), "new" if user.name in created else "kept", ", ".join(user.pools)]
        for user in users
    ]
    emit_table(["USER", "ROLE", "KEY", "POOLS"], rows)
    output.note(
        f"Include {folder / CONFIGURATION} in each nats-server's configuration, and reload it with SIGHUP. "
        f"Give each process its own key: NATS_NKEY={folder / 'USER.nk'}."
    )
