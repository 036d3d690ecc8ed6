"""The names that a client gives: of topics, agents, groups, subscriptions and its user."""

import contextlib
import getpass

from planbus_schemas.errors import BadInput

# In bytes, so that a subject with several of them, encoded, stays far below the server's limit.
MAX_NAME_BYTES = 200


def checked_name(what: str, name: object) -> str:
    with contextlib.suppress(UnicodeError):
        if isinstance(name, str) and 0 < len(name.encode()) <= MAX_NAME_BYTES:
            return name
    raise BadInput(f"{name!r:.100} cannot be {what}: use text of 1 to {MAX_NAME_BYTES} bytes.")


def user_name(by: str | None) -> str:
    try:
        return str(by or getpass.getuser())
    except (KeyError, OSError):
        return "unknown"
