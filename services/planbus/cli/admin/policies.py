"""`policy apply`, `show`, `history` and `clear`."""

from contextlib import aclosing

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.logs import start_logging
from planbus.cli.render.pages import emit_listing
from planbus.cli.values import text_of
from planbus.client.names import user_name
from planbus.common.documents import yaml_text
from planbus.hosting.roles import inspect_policy
from planbus.policy.files import load_policy
from planbus.policy.store import APPLY
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.names import checked
from planbus_schemas.stored import PolicyVersion


def _owner(app: str | None) -> str:
    return "the namespace" if app is None else f'app "{checked("app name", app)}"'


def apply(server: ConnectionOptions, file: str, by: str | None, *, json: bool) -> None:
    start_logging(verbose=False)
    policy = load_policy(file)

    async def main(bus: Bus) -> PolicyVersion:
        await inspect_policy(bus, policy, None)
        source = f"{APPLY} {text_of(file)}"
        return await bus.policies.set(None, policy.as_data(), by=user_name(by and text_of(by)), source=source)

    stored = server.execute(main)
    output.emit_result(stored, f"{file} is version {stored.version} of the namespace's policy.", json=json)


def clear(server: ConnectionOptions, app: str | None, by: str | None, *, json: bool) -> None:
    owner = _owner(app)

    async def main(bus: Bus) -> PolicyVersion:
        await bus.registry.refresh()
        if (current := bus.registry.policies.get(app)) is None or current.policy is None:
            raise BadInput(f"There is no policy of {owner}. `planbus policy show` names those there are.")
        author = user_name(by and text_of(by))
        return await bus.policies.set(app, None, by=author, source="planbus policy clear")

    stored = server.execute(main)
    output.emit_result(stored, f"Cleared the policy of {owner}.", json=json)


def show(server: ConnectionOptions, app: str | None, version: int | None, *, json: bool) -> None:
    owner = _owner(app)

    async def main(bus: Bus) -> tuple[PolicyVersion | None, list[str]]:
        found = await bus.policies.get(app, version)
        stored = bus.registry.policies.items()
        return found, sorted(name for name, each in stored if name and each.policy is not None)

    found, apps = server.execute(main)
    if found is None and version is not None:
        raise BadInput(
            f"The policy of {owner} has no version {version}. `planbus policy history` lists them."
        )
    if found is None or found.policy is None:
        output.note(f"There is no policy of {owner}.")
    else:
        output.note(f"Version {found.version} of the policy of {owner}: {_change(found)}.")
    if app is None and apps:
        output.note(f"Apps with a policy, which --to shows: {', '.join(apps)}.")
    if json:
        output.emit_json(found or PolicyVersion(policy=None))
    elif found and found.policy is not None:
        output.emit(yaml_text(found.policy))


def history(server: ConnectionOptions, app: str | None, limit: int, *, json: bool) -> None:
    owner = _owner(app)

    async def main(bus: Bus) -> list[PolicyVersion]:
        found: list[PolicyVersion] = []
        async with aclosing(bus.policies.history(app)) as versions:
            while len(found) < limit and (version := await anext(versions, None)):
                found.append(version)
        return found

    versions = server.execute(main)
    rows = ([str(v.version), output.local_time(v.at) if v.at else "", v.by, _change(v)] for v in versions)
    empty = f"There has been no policy of {owner}."
    emit_listing(versions, ["VERSION", "AT", "BY", "CHANGE"], rows, empty, json=json)


def _change(version: PolicyVersion) -> str:
    if version.policy is None:
        return "cleared"
    if version.lapsed:
        return "the app was started with no policy, so only its retention counts"
    return f"set by {version.source}" if version.source else "set by an earlier planbus"
