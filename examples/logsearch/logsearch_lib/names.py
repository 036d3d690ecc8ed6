"""File names and log text, made safe for JSON and for a terminal."""

import os
import re

_ESCAPE = re.compile(rb"\\(\\|x[0-9a-f]{2})")


def printable(text: str) -> str:
    r"""Write each byte of a control character, and each byte that is not UTF-8, as `\xNN`."""
    return "".join(char if char.isprintable() else _hex(char) for char in text)


def _hex(char: str) -> str:
    errors = "surrogateescape" if "\udc80" <= char <= "\udcff" else "surrogatepass"
    return "".join(f"\\x{byte:02x}" for byte in char.encode(errors=errors))


def escape(path: str) -> str:
    """A path as plans and answers carry it. An ordinary path is unchanged."""
    return printable(path.replace(os.sep, "/").replace("\\", "\\\\"))


def unescape(name: str) -> str:
    """The path that `escape` was given."""
    raw = _ESCAPE.sub(lambda m: b"\\" if m[1] == b"\\" else bytes([int(m[1][1:], 16)]), os.fsencode(name))
    path = os.fsdecode(raw)
    # One spelling per path, or an escaped ".." would slip past a check made on the name.
    if escape(path) != name or "\0" in path:
        raise OSError("not a path as find_sources lists them")
    return path


def why(error: OSError) -> str:
    """An error's cause, without the raw file name that `str(error)` would add."""
    return printable(error.strerror or str(error))
