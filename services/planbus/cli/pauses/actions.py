"""What `pause` and `resume` do."""

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.render.pages import emit_listing
from planbus.cli.values import text_of
from planbus.client import pauses
from planbus.client.names import user_name
from planbus.insight import display
from planbus_bus.bus import Bus
from planbus_schemas.stored import Pause


def show(server: ConnectionOptions, *, json: bool) -> None:
    found = server.execute(pauses.paused)
    rows = ([each.name, output.local_time(each.at), each.by, each.reason] for each in found)
    emit_listing(found, ["PAUSED", "SINCE", "BY", "REASON"], rows, "Nothing is paused.", json=json)


def pause(server: ConnectionOptions, name: str, reason: str, by: str | None, *, json: bool) -> None:
    author = user_name(by and text_of(by))
    made = server.execute(lambda bus: pauses.pause(bus, text_of(name), by=author, reason=text_of(reason)))
    command = server.command("resume", made.name)
    text = f"Paused {made.name}. Running calls finish, and the rest wait for `{command}`."
    output.emit_result(made, text, json=json)


def resume(server: ConnectionOptions, name: str, *, json: bool) -> None:
    async def main(bus: Bus) -> tuple[Pause | None, Pause | None]:
        ended = await pauses.resume(bus, text_of(name))
        return ended, ended and bus.registry.pause_of(ended.name)

    ended, wider = server.execute(main)
    text = f"Resumed {ended.name}." if ended else f"{display.one_line(name)} is not paused."
    text += f" Its calls still wait, since {wider.name} is paused." if wider else ""
    output.emit_result({"resumed": ended and ended.name}, text, json=json)
