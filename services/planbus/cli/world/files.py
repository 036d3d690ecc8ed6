"""The files that the world's commands read and write. `-` is stdin."""

import io
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from planbus.cli.values import value_of
from planbus.common.documents import encoding_of, read_document
from planbus.common.text import printable
from planbus_schemas.errors import BadInput
from planbus_schemas.plans import Limits

_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")


def name_of(file: str) -> str:
    return "stdin" if file == "-" else printable(file, 500)


def _unreadable(file: str, error: OSError) -> BadInput:
    return BadInput(f"Cannot read {name_of(file)}: {error.strerror}. Check the path and its permissions.")


@contextmanager
def opened(file: str, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
    """As text, in whichever of Unicode's encodings it has."""
    try:
        raw = io.BufferedReader(io.FileIO(0, closefd=False) if file == "-" else io.FileIO(file))
        head = raw.peek(4096)[:4096]
    except OSError as error:
        raise _unreadable(file, error) from None
    with raw:
        if head.startswith(_ARCHIVES):
            raise BadInput(f"Cannot read {name_of(file)}: it is compressed. Unpack it, or pipe it to `-`.")
        # A bad byte is let through, so that it is met on its own line and not a buffer earlier.
        yield io.TextIOWrapper(raw, encoding_of(head), "surrogateescape", newline)


def lines(text: io.TextIOWrapper, file: str) -> Iterator[str]:
    number = 1
    try:
        for line in text:
            line.encode()
            yield line
            number += 1
    except UnicodeError:
        raise BadInput(
            f"Cannot read {name_of(file)}, line {number}: it is not valid {text.encoding}. Save it as UTF-8."
        ) from None
    except OSError as error:
        raise _unreadable(file, error) from None


def value_in(file: str) -> Any:
    """JSON where it parses, else text. A file named .json has to parse."""
    most = Limits().value_bytes
    with opened(file, newline="") as text:
        try:
            content = text.read(most + 1).removeprefix("\ufeff")
            content.encode()
        except UnicodeError:
            raise BadInput(f"Cannot read {name_of(file)}: it is not text. Save it as UTF-8.") from None
    if len(content) >= most:
        raise BadInput(f"{name_of(file)} is over {most} bytes. Store it elsewhere, and write where it is.")
    value = value_of(content)
    return (
        read_document(Path(file), "value") if value == content and file.lower().endswith(".json") else value
    )


@contextmanager
def replacing(file: str) -> Iterator[IO[bytes]]:
    """Replaces the file atomically when the block succeeds. A pipe or a device is written directly."""
    draft = None
    try:
        old = os.stat(file) if os.path.exists(file) else None
        if old and not stat.S_ISREG(old.st_mode):
            with open(file, "wb") as direct:
                yield direct
            return
        path = Path(os.path.realpath(file))
        draft = path.parent / f".planbus-export-{secrets.token_hex(4)}.tmp"
        # Readable only by the owner, like the store and a backup.
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as out:
            if old:
                draft.chmod(stat.S_IMODE(old.st_mode))
            yield out
            out.flush()
            os.fsync(out.fileno())
        draft.replace(path)
    except OSError as error:
        # Losing the server is an OSError too, and has its own message.
        if error.errno is None:
            raise
        raise BadInput(f"Cannot write {printable(file, 500)}: {error.strerror}. Name another file.") from None
    finally:
        if draft:
            with suppress(OSError):
                draft.unlink()
