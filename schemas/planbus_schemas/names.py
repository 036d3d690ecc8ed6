"""What may be a name. Names end up in subjects, file names and terminals."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from planbus_schemas.errors import BadInput

#: The keys of a principal that planbus itself gives a meaning: whose run it is, and who asked for it.
TENANT, USER = "tenant", "user"

_RULES = {
    "namespace": (r"[a-z0-9][a-z0-9_-]{0,47}", "1 to 48 lower-case letters, digits, '-' or '_'"),
    "app name": (r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", "1 to 64 letters, digits, '.', '-' or '_'"),
    "tool name": (r"[A-Za-z0-9_][A-Za-z0-9_./-]{0,127}", "1 to 128 letters, digits, '.', '/', '-' or '_'"),
    "trigger name": (r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,39}", "1 to 40 letters, digits, '.', '-' or '_'"),
    "run id": (r"\S{1,128}", "1 to 128 printable characters, with no spaces"),
    "thread id": (r"\S{1,96}", "1 to 96 printable characters, with no spaces"),
    "message id": (r"\S{1,128}", "1 to 128 printable characters, with no spaces"),
}
_OF_THREAD = re.compile(r"(.+)~[0-9a-f]{16}")
_CHILD = re.compile(r"\+[0-9a-f]{16}-[0-9]+$")


def family(run_id: str) -> str:
    """The same for a run, its child runs and theirs."""
    return _CHILD.sub("", run_id)[:96]


def child_id(parent: str, call: str) -> str:
    return f"{family(parent)}+{call}"


def thread_run_id(thread: str, message_id: str, envelope_id: str) -> str:
    """The id of the run that a message starts."""
    return f"{thread}~{hashlib.sha256(f'{message_id} {envelope_id}'.encode()).hexdigest()[:16]}"


def thread_of(run_id: str) -> str | None:
    """The thread that a run with this id would be of."""
    return found[1] if (found := _OF_THREAD.fullmatch(run_id)) else None


def principal_value(principal: Mapping[str, Any], key: str) -> str:
    """An entry of a principal as text, so that 42 and "42" are one tenant. Empty if there is none."""
    if (value := principal.get(key)) is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def checked(what: str, name: object) -> str:
    """Return `name`, or say what a `what` may be made of."""
    pattern, rule = _RULES[what]
    if isinstance(name, str) and re.fullmatch(pattern, name) and name.isprintable():
        return name
    raise BadInput(f"{name!r:.200} cannot be a {what}: use {rule}.".replace(" a app ", " an app "))
