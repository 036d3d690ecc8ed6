"""The one way to turn a user's file into text: as UTF-8, with or without a byte order mark."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from planbus.common.text import printable
from planbus_schemas.errors import BadInput

MAX_FILE_BYTES = 64 << 20
#: An audit event, with the path, before each read. It tells `up --reload` which files to watch.
READ_EVENT = "planbus.read"


def unreadable(name: str, cause: str, line: int | None = None) -> BadInput:
    return BadInput(f"Cannot read {name}{f', line {line}' if line else ''}: {cause}")


def file_name(path: Path, what: str) -> str:
    """A file as errors name it, such as "the plan a.yaml"."""
    return f"the {what} {printable(str(path), 500)}"


def read_text(path: Path, what: str, *, max_bytes: int = MAX_FILE_BYTES) -> str:
    """The file's text, with Unix line ends. Raises BadInput, which calls the file a `what`."""
    name = file_name(path, what)
    sys.audit(READ_EVENT, path)
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except FileNotFoundError:
        raise unreadable(name, "there is no such file. Check the path.") from None
    except IsADirectoryError:
        raise unreadable(name, "it is a directory. Name a file.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise unreadable(name, f"{cause}. Check the path and its permissions.") from None
    if len(raw) > max_bytes:
        size = f"{max_bytes:,} bytes" if max_bytes % (1 << 20) else f"{max_bytes >> 20} MiB"
        raise unreadable(name, f"the file is over {size}. Check the path, or make the file smaller.")
    return decode_text(raw.replace(b"\r\n", b"\n").replace(b"\r", b"\n"), name)


def read_lines(file: IO[bytes], name: str) -> Iterator[str]:
    """The lines of a stream of any length, without their ends."""
    try:
        for number, raw in enumerate((raw for chunk in file for raw in chunk.splitlines()), 1):
            yield decode_text(raw, name, number)
    except OSError as error:
        raise unreadable(name, f"{error.strerror}. Check the path and its permissions.") from None


def decode_text(raw: bytes, name: str, line: int = 1) -> str:
    """Raises BadInput unless `raw` is UTF-8 text. `line` is the number of its first line."""
    # UTF-16 with no byte order mark can be valid UTF-8, in which every other character is a NUL.
    if (at := raw.find(0)) >= 0:
        cause = "it has a NUL byte, so it is UTF-16, UTF-32 or not text"
    else:
        try:
            return raw.decode().lstrip("\ufeff")
        except UnicodeDecodeError as error:
            at, cause = error.start, f"the byte 0x{raw[error.start]:02X} is not valid UTF-8"
    raise unreadable(name, f"{cause}. Save the file as UTF-8.", line + raw.count(b"\n", 0, at))
