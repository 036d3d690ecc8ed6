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
from planbus.common.documents import read_document
from planbus.common.files import decode_text, unreadable
from planbus.common.text import printable
from planbus_schemas.errors import BadInput
from planbus_schemas.plans import Limits

_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")


def name_of(file: str) -> str:
    return "stdin" if file == "-" else printable(file, 500)


@contextmanager
def opened(file: str) -> Iterator[IO[bytes]]:
    try:
        stream = io.BufferedReader(io.FileIO(0, closefd=False) if file == "-" else io.FileIO(file))
        head = stream.peek(8)
    except OSError as error:
        raise unreadable(name_of(file), f"{error.strerror}. Check the path and its permissions.") from None
    with stream:
        if head.startswith(_ARCHIVES):
            raise unreadable(name_of(file), "it is compressed. Unpack it, or pipe it to `-`.")
        yield stream


def value_in(file: str) -> Any:
    """JSON where it parses, else text. A file named .json has to parse."""
    limit = Limits().value_bytes
    with opened(file) as stream:
        raw = stream.read(limit)
    if len(raw) == limit:
        raise BadInput(f"{name_of(file)} is over {limit} bytes. Store it elsewhere, and write where it is.")
    value = value_of(text := decode_text(raw, name_of(file)))
    return read_document(Path(file), "value") if value == text and file.lower().endswith(".json") else value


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
