"""Variables in an MCP file, and the secrets that they bring."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from planbus.plans.values import printable
from planbus_schemas.errors import BadInput

_VARIABLE = re.compile(r"\$\$\{|\$\{([^{}]*)\}")
_SECRET_NAME = re.compile(r"token|key|secret|passw|credential|auth|cookie|(?<![a-z])(pat|pass|pwd)\b", re.I)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
# A server that had one of these could act as this process, or approve its own calls.
_LOGINS = ("NATS_CREDS", "NATS_NKEY", "NATS_TOKEN", "NATS_PASSWORD", "NATS_KEY", "PLANBUS_CONSOLE_TOKEN")
# Shorter values, such as "true" or a port, turn up in any text.
_SHORTEST = 6
_MASK = "***"


class Secrets:
    """The values that a server was given. A message shows none; a description, none that looks secret."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._secret: set[str] = set()

    def add(self, name: str, value: str) -> None:
        self._given.add(value)
        self.note(name, value)

    def note(self, name: str, value: str) -> None:
        """Keep only what looks secret in the value."""
        self._secret.update(_PASSWORD_IN_URL.findall(value))
        if _SECRET_NAME.search(name.replace("_", " ")):
            # A server may echo the token without its "Bearer", or one line of a key.
            self._secret.update([value, value.rpartition(" ")[2], *value.splitlines()])

    def hide(self, text: str) -> str:
        return _masked(text, self._given | self._secret)

    def hide_in(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: self.hide_in(value) for key, value in data.items()}
        if isinstance(data, list):
            return [self.hide_in(item) for item in data]
        return _masked(data, self._secret) if isinstance(data, str) else data


def _masked(text: str, values: set[str]) -> str:
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, _MASK) if len(value) >= _SHORTEST else text
    return text


def expand(text: str, environ: Mapping[str, str], folder: Path, secrets: Secrets) -> str:
    """Raises BadInput with a message that goes on from the name of the key."""
    workspace = folder.parent if folder.name in (".vscode", ".cursor") else folder
    places = {
        "workspaceFolder": str(workspace),
        "workspaceFolderBasename": workspace.name,
        "userHome": os.path.expanduser("~"),
        "pathSeparator": os.sep,
        "/": os.sep,
    }

    def value_of(found: re.Match[str]) -> str:
        if found[1] is None:
            return "${"
        name, has_default, default = found[1].removeprefix("env:").partition(":-")
        if name in places:
            return places[name]
        if name.startswith("input:"):
            name = re.sub(r"\W", "_", name.removeprefix("input:")).upper()
        value = environ.get(name)
        if name in _LOGINS or (name == "NATS_URL" and "@" in (value or "")):
            raise BadInput(
                f"names {name}, which holds planbus's own login. "
                "If the server needs a login, put one for it in a variable of another name."
            )
        if has_default and not value:
            return default
        if value is None:
            shown = printable(name, 60)
            raise BadInput(
                f"needs the environment variable {shown}, which is not set. "
                f"Set it, or give a default with ${{{shown}:-value}}. A literal ${{ is written $${{."
            )
        secrets.note(name, value)
        return value

    return _VARIABLE.sub(value_of, text)


def read_env_file(path: Path) -> dict[str, str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = file.read(1 << 20).splitlines()
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or "it is not UTF-8"
        raise BadInput(f"cannot read {printable(str(path), 300)}: {why}. Check the file.") from None
    pattern = r"""\s*(?:export\s+)?(\w+)\s*=\s*(?:"(.*)"|'(.*)'|(.*?))(?:\s+#.*|\s*)"""
    found = (re.fullmatch(pattern, line) for line in lines)
    return {each[1]: each[2] or each[3] or each[4] or "" for each in found if each}
