"""Variables in an MCP file, and the secrets that they bring."""

import base64
import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from planbus.common.redact import Redactor
from planbus.plans.values import printable
from planbus_schemas.errors import BadInput

_VARIABLE = re.compile(r"\$\$\{|\$\{([^{}]*)\}")
_SECRET_NAME = re.compile(r"token|key|secret|passw|credential|auth|cookie|(?<![a-z])(pat|pass|pwd)\b", re.I)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
# In a query or a connection string, and a header as a proxy such as mcp-remote takes it among its arguments.
_PARAMETER = re.compile(r"(?<![\w-])([\w-]++)(?:=|:\s++(?:Bearer |Token )?)([^\s&;]++)")
_BASIC = re.compile(r"\bBasic ([A-Za-z0-9+/=]+)")
# A server that had one of these could act as this process, or approve its own calls.
_LOGINS = ("NATS_CREDS", "NATS_NKEY", "NATS_TOKEN", "NATS_PASSWORD", "NATS_KEY", "PLANBUS_CONSOLE_TOKEN")
# Shorter values, such as "true" or a port, turn up in any text.
_SHORTEST = 6


class Secrets:
    """Sorts the values that a server was given by how well they have to be hidden."""

    def __init__(self) -> None:
        #: For errors, logs and progress: every value.
        self.given = Redactor()
        #: For descriptions and questions: the values that look secret.
        self.sensitive = Redactor()

    def add(self, name: str, value: str) -> None:
        if len(value) >= _SHORTEST:
            self.given.include(value)
        self.note(name, value)

    def note(self, name: str, value: str) -> None:
        """Keep only what looks secret in the value."""
        found = _PASSWORD_IN_URL.findall(value)
        found += [each for key, each in _PARAMETER.findall(value) if _looks_secret(key)]
        if _looks_secret(name):
            # A server may echo the token without its "Bearer", or one line of a key.
            found += [value, value.rpartition(" ")[2], *value.splitlines()]
        for login in _BASIC.findall(value):
            with contextlib.suppress(ValueError):
                found += [login, base64.b64decode(login).decode().partition(":")[2]]
        for secret in found:
            if len(secret) >= _SHORTEST:
                self.given.include(secret)
                self.sensitive.include(secret)


def _looks_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.replace("_", " ")))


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
