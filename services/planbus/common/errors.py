"""Users' exceptions as text that is safe to store."""

import os
import sysconfig
import traceback

_LIBRARIES = (
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)


class Escaped(Exception):
    """Replaces an exception, such as SystemExit, that must not be raised again outside its function."""


def crash_text(error: BaseException) -> str:
    """An exception's type, message and place, for a reader who does not have the traceback."""
    if isinstance(error, Escaped):
        return str(error)
    error = leaf_errors(error)[0]
    frames = traceback.extract_tb(error.__traceback__)
    # A line of the user's own says more than one deep inside a library.
    frames[:] = [frame for frame in frames if not is_library(frame.filename)] or frames
    place = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    return clip(f"{type(error).__name__}: {error_text(error)}".removesuffix(": ")) + clip(place)


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def leaf_errors(error: BaseException) -> list[BaseException]:
    """The exceptions within a group, such as a TaskGroup raises, or else the exception itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in leaf_errors(each)]
    return [error]


def error_text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be printed)"


def clip(text: str, limit: int = 2000) -> str:
    """Text that is safe to encode and to store."""
    text = text if len(text) <= limit else text[:limit] + "…"
    return text.encode(errors="backslashreplace").decode()
