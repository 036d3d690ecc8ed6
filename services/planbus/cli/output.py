"""The two streams: results on stdout, all else on stderr. Neither can crash the command."""

import codecs
import io
import json
import os
import select
import sys
import time
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

from planbus.insight.display import escape_controls, masked, masked_document, visible
from planbus_schemas.errors import PlanbusError

if TYPE_CHECKING:
    from planbus_schemas.outcomes import Report

_ENCODING = getattr(sys.__stderr__, "encoding", None) or "utf-8"
_CHUNK_CHARACTERS = 1 << 16


@dataclass
class _Stdout:
    fd: int = 1
    written: bool = False


_stdout = _Stdout()


class _TolerantFile(io.FileIO):
    """Ignores write errors: a closed stderr must not stop a run, or fail a tool that prints."""

    def write(self, data: Any) -> int:
        _write(self.fileno(), bytes(data))
        return len(data)


def prepare() -> None:
    for fd in range(3):
        try:
            os.fstat(fd)
        except OSError:
            # Otherwise the next socket would get this descriptor, and receive the output.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    raw = _TolerantFile(2, "w", closefd=False)
    sys.stderr = io.TextIOWrapper(io.BufferedWriter(raw), _ENCODING, "backslashreplace", line_buffering=True)


def reserve_stdout() -> None:
    """From here on, what an app or its subprocesses print goes to stderr."""
    if _stdout.fd == 1:
        _stdout.fd = os.dup(1)
        os.dup2(2, 1)
        sys.stdout = sys.stderr


def unicode_terminal() -> bool:
    return codecs.lookup(_ENCODING).name == "utf-8"


def note(text: str, end: str = "\n") -> None:
    sys.stderr.write(visible(text) + end)
    sys.stderr.flush()


def local_time(at: float) -> str:
    """A stored time may be any number, even one outside the range of dates."""
    try:
        return time.strftime("%F %T", time.localtime(at))
    except (OverflowError, ValueError, OSError):
        return f"{at:g}"


def stdout_is_terminal() -> bool:
    return os.isatty(_stdout.fd)


def wrote_stdout() -> bool:
    return _stdout.written


def emit(text: str, *, styled: bool = False, end: str = "\n") -> None:
    """Write to stdout. A pipe or a file gets unescaped UTF-8. `styled` text is already masked and escaped."""
    _stdout.written = True
    text = text if styled else masked(text)
    encoding = "utf-8"
    if stdout_is_terminal():
        text, encoding = text if styled else escape_controls(text), _ENCODING
    _write(_stdout.fd, (text if text.endswith(end) else text + end).encode(encoding, "backslashreplace"))


def as_json(value: Any, indent: int | None = 2) -> str:
    import msgspec

    data = masked_document(msgspec.to_builtins(value))
    return escape_controls(json.dumps(data, indent=indent, ensure_ascii=not unicode_terminal()))


def emit_json(value: Any, indent: int | None = 2) -> None:
    emit(as_json(value, indent), styled=True)


def emit_result(data: Any, text: str, *, json: bool) -> None:
    if json:
        emit_json(data)
    else:
        emit(text)


def emit_report(report: "Report") -> None:
    """Streamed, since a thousand questions may share one large value, which JSON repeats for each."""
    import msgspec

    rest = msgspec.to_builtins(msgspec.structs.replace(report, questions=[]))
    stream_json(masked_document(rest) | {"questions": report.questions})


def stream_json(data: Any) -> None:
    """Like `emit_json`, but in chunks. Only the structs in `data` are masked here."""
    import msgspec

    def plain(struct: Any) -> Any:
        return masked_document(msgspec.to_builtins(struct))

    _stdout.written = True
    encoding, text = _ENCODING if stdout_is_terminal() else "utf-8", io.StringIO()
    encoder = json.JSONEncoder(indent=2, ensure_ascii=not unicode_terminal(), default=plain)
    for piece in chain(encoder.iterencode(data), [None]):
        text.write("\n" if piece is None else piece)
        if piece is None or text.tell() > _CHUNK_CHARACTERS:
            _write(_stdout.fd, escape_controls(text.getvalue()).encode(encoding, "backslashreplace"))
            text = io.StringIO()


def _write(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])
        except OSError as error:
            # A closed pipe means that the reader has all it wants. A result lost to a full disk is an error.
            if fd == 2 or isinstance(error, BrokenPipeError):
                return
            raise PlanbusError(f"Cannot write to stdout: {error.strerror}. Send it elsewhere.") from None
