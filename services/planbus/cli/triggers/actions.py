"""`triggers pause`, `resume`, `fire` and `remove`."""

from collections.abc import Awaitable, Callable

from msgspec import UNSET

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.values import text_of, value_of
from planbus.client import triggers
from planbus.client.names import user_name
from planbus.client.triggers import ListedTrigger, read_all
from planbus.triggers import control
from planbus.triggers.checks import key_named
from planbus_bus.bus import Bus


async def _find(bus: Bus, name: str) -> str:
    await bus.triggers.require_rights()
    return key_named(text_of(name), await read_all(bus))


def _change(
    server: ConnectionOptions, name: str, change: Callable[[Bus, str], Awaitable[None]], done: str, json: bool
) -> None:
    async def main(bus: Bus) -> ListedTrigger:
        await change(bus, key := await _find(bus, name))
        return (await read_all(bus))[key]

    listed = server.execute(main)
    output.emit_result(listed, f"{done} {listed.app}:{listed.name}.", json=json)


def pause(server: ConnectionOptions, name: str, by: str | None, *, json: bool) -> None:
    author = user_name(by and text_of(by))[:200]
    _change(server, name, lambda bus, key: control.pause(bus, key, author), "Paused", json)


def resume(server: ConnectionOptions, name: str, *, discard: bool, json: bool) -> None:
    _change(server, name, lambda bus, key: control.resume(bus, key, discard=discard), "Resumed", json)


def fire(server: ConnectionOptions, name: str, key: str | None, data: str | None, *, json: bool) -> None:
    async def main(bus: Bus) -> str:
        found = await _find(bus, name)
        value = UNSET if data is None else value_of(data)
        return await triggers.fire(bus, found, key and text_of(key), value, option="--{}")

    run_id = server.execute(main)
    output.emit_result({"run_id": run_id}, run_id, json=json)


def remove(server: ConnectionOptions, name: str, *, json: bool) -> None:
    async def main(bus: Bus) -> str:
        await triggers.remove(bus, key := await _find(bus, name))
        return key

    key = server.execute(main)
    output.emit_result({"removed": key}, f"Removed {key}.", json=json)
