"""The backup file, in gzipped JSON lines: a header, stored messages, and a trailer with their checksum."""

import base64
import gzip
import hashlib
import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Annotated, Literal

import msgspec

from planbus_bus.provisioning.store_format import STORE_FORMAT
from planbus_schemas.errors import BadInput

FORMAT = 1
# A server's largest message, escaped.
_MAX_LINE_BYTES = 64 << 20


class Header(msgspec.Struct, tag="planbus backup", tag_field="kind"):
    v: int
    store: int = 1
    taken_at: Annotated[float, msgspec.Meta(gt=0, lt=1e11)] = 1.0


class Message(msgspec.Struct, tag="message", tag_field="kind", omit_defaults=True):
    """`subject` lacks `planbus.NAMESPACE.`, so that any namespace can take it."""

    subject: Annotated[str, msgspec.Meta(pattern=r"\A[^\s.]+(\.[^\s.]+)+\Z", max_length=3000)]
    seq: int
    data: str
    encoding: Literal["text", "base64"] = "text"

    @classmethod
    def of(cls, subject: str, seq: int, data: bytes) -> "Message":
        try:
            return cls(subject, seq, data.decode())
        except UnicodeError:
            return cls(subject, seq, base64.b64encode(data).decode(), "base64")

    @property
    def body(self) -> bytes:
        return self.data.encode() if self.encoding == "text" else base64.b64decode(self.data)


class Trailer(msgspec.Struct, tag="end", tag_field="kind"):
    #: The world's revision.
    revision: int
    #: The runs that were deleted while the backup was taken, of which it may have only a part.
    deleted: list[str]
    sha256: str = ""


class Writer:
    def __init__(self, stream: gzip.GzipFile) -> None:
        self._stream = stream
        self._hash = hashlib.sha256()

    def add(self, item: Header | Message | Trailer) -> None:
        if isinstance(item, Trailer):
            item.sha256 = self._hash.hexdigest()
        line = msgspec.json.encode(item) + b"\n"
        self._hash.update(line)
        self._stream.write(line)


@contextmanager
def writing(path: Path) -> Iterator[Writer]:
    """Only the owner can read the file. It gets its name only once it is complete and on disk."""
    if os.path.lexists(path):
        raise BadInput(f"{path} is already there, and a backup replaces nothing. Name a new file.")
    part = None
    try:
        descriptor, part = tempfile.mkstemp(".part", "planbus-", path.parent)
        with open(descriptor, "wb") as file:
            with gzip.GzipFile("", "wb", 3, file, mtime=0) as stream:
                yield Writer(stream)
            file.flush()
            os.fsync(descriptor)
        os.replace(part, path)
        _sync_folder(path.parent)
    except OSError as error:
        # A lost connection to the server is an OSError too, but has no errno.
        if error.errno is None:
            raise
        raise BadInput(f"Cannot write {path}: {error.strerror}. No backup was made.") from None
    finally:
        if part:
            with suppress(OSError):
                os.unlink(part)


def _sync_folder(folder: Path) -> None:
    # Not every system or file system lets a folder be synced.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Archive:
    """A backup file, which is verified completely when it is opened."""

    header: Header
    trailer: Trailer

    def __init__(self, file: IO[bytes], name: Path) -> None:
        self._file = file
        self._name = name
        for _ in self.messages():
            pass

    def messages(self) -> Iterator[Message]:
        began = False
        try:
            self._file.seek(0)
            with gzip.GzipFile(mode="rb", fileobj=self._file) as stream:
                self.header = _parse_header(line := stream.readline(_MAX_LINE_BYTES))
                began, digest = True, hashlib.sha256(line)
                self._refuse_if_newer(stream)
                decode = msgspec.json.Decoder(Message | Trailer).decode
                while isinstance(item := decode(line := stream.readline(_MAX_LINE_BYTES)), Message):
                    digest.update(line)
                    yield item
                if item.sha256 != digest.hexdigest() or stream.read(1):
                    raise ValueError("its checksum is wrong")
                self.trailer = item
        except BadInput:
            raise
        except (OSError, EOFError, ValueError, RecursionError, zlib.error, msgspec.MsgspecError) as error:
            damaged = began or isinstance(error, EOFError | zlib.error)
            what = f"is damaged or cut short ({error})" if damaged else "was not made by `planbus backup`"
            raise BadInput(f"{self._name} {what}. Nothing was restored: use another backup.") from None

    def _refuse_if_newer(self, rest: gzip.GzipFile) -> None:
        if self.header.v > FORMAT or self.header.store > STORE_FORMAT:
            # Damage can change a version too, and gzip's own checksum is at the end.
            rest.seek(0, os.SEEK_END)
            raise BadInput(f"{self._name} was made by a newer planbus. Upgrade planbus to restore it.")


def _parse_header(line: bytes) -> Header:
    header = msgspec.json.decode(line, type=Header | Trailer)
    if not isinstance(header, Header):
        raise ValueError("it has no header")
    return header


@contextmanager
def reading(path: Path) -> Iterator[Archive]:
    if path.exists() and not path.is_file():
        raise BadInput(f"{path} is not a plain file. Name one that `planbus backup` made.")
    try:
        file = path.open("rb")
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    with file:
        yield Archive(file, path)
