"""`export` and `import`."""

from collections.abc import Iterable

import msgspec

from planbus.cli import output
from planbus.cli.values import text_of
from planbus.cli.world import files
from planbus.cli.world.reads import pages
from planbus.cli.world.target import Opened
from planbus.common.json_values import compact
from planbus.insight import display
from planbus.world import transfer


async def export(opened: Opened, file: str, prefix: str, latest: bool, at: int | None) -> None:
    lines = transfer.export(opened.world, text_of(prefix), latest=latest, at=at)
    header = line = await anext(lines)
    if file == "-":
        output.emit(compact(header))
        async for page in pages([compact(line)] async for line in lines):
            output.emit("\n".join(text for (text,) in page))
        return
    with files.replacing(file) as out:
        out.write(msgspec.json.encode(header) + b"\n")
        async for line in lines:
            out.write(msgspec.json.encode(line) + b"\n")
    counts = line["end"]
    opened.emit_result(
        {"file": file, "revision": header["revision"], **counts},
        f"Exported {display.counted(counts['versions'], 'version')} and "
        f"{display.counted(counts['declarations'], 'declaration')} to {files.name_of(file)}, "
        f"as of revision {header['revision']}.",
    )


async def import_lines(opened: Opened, lines: Iterable[str], name: str) -> None:
    done = await transfer.import_lines(opened.world, lines, name)
    text = (
        f"Imported {display.counted(done.written, 'version')} and "
        f"{display.counted(done.declarations, 'declaration')}, "
        f"from a file of {display.counted(done.keys, 'key')}."
    )
    opened.emit_result(
        done, text + (f" Already here: {display.counted(done.present, 'version')}." if done.present else "")
    )
