"""Expands the variables in an MCP file, and collects the secrets among their values."""

import base64
import contextlib
import io
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from planbus.common.files import read_text
from planbus.common.redact import Redactor
from planbus.common.text import printable
from planbus_schemas.errors import BadInput

_BRACED = re.compile(r"\$\$?\{")
# Without braces, only a separate word in capitals is a variable: a password or a hash may contain `$`.
_ANY_VARIABLE = re.compile(r"\$\$?\{|(?<![\w$])\$\$?[A-Z_][A-Z0-9_]++(?![\w$])")
_BRACE = re.compile("[{}]")
_MAX_DEPTH = 8
_MAX_BYTES = 1 << 20
_SECRET_NAME = re.compile(r"token|key|secret|passw|credential|auth|cookie|(?<![a-z])(pat|pass|pwd)\b", re.I)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
# A parameter of a query or a connection string, or a header passed as an argument to a proxy like mcp-remote.
_PARAMETER = re.compile(r"(?<![\w-])([\w-]++)(?:=|:\s++(?:Bearer |Token )?)([^\s&;]++)")
_BASIC = re.compile(r"\bBasic ([A-Za-z0-9+/=]+)")
# A server that had one of these could act as this process, or approve its own calls.
_LOGINS = ("NATS_CREDS", "NATS_NKEY", "NATS_TOKEN", "NATS_PASSWORD", "NATS_KEY", "PLANBUS_CONSOLE_TOKEN")
# Shorter values, such as "true" or a port, turn up in any text.
_SHORTEST = 6


class Secrets:
    """The values that a server was given, in two redactors of different strictness."""

    def __init__(self) -> None:
        #: For errors, logs and progress: every value.
        self.given = Redactor()
        #: For descriptions and questions: the values that look secret.
        self.sensitive = Redactor()

    def add(self, name: str, value: str) -> None:
        if len(value) >= _SHORTEST:
            self.given.include(value)
        self.add_sensitive(name, value)

    def add_sensitive(self, name: str, value: str) -> None:
        """Registers only the parts of the value that look secret."""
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


class Variables:
    def __init__(self, environ: Mapping[str, str], folder: Path, inputs: Any, secrets: Secrets) -> None:
        """`inputs` is VS Code's list of the values that it would ask its user for."""
        self._environ = environ
        self._secrets = secrets
        self._budget = 2 * _MAX_BYTES
        self._inputs = {
            each["id"]: each
            for each in (inputs if isinstance(inputs, list) else ())
            if isinstance(each, dict) and isinstance(each.get("id"), str)
        }
        workspace = folder.parent if folder.name in (".vscode", ".cursor") else folder
        self._built_in = {
            "workspaceFolder": str(workspace),
            "workspaceFolderBasename": workspace.name,
            "userHome": os.path.expanduser("~"),
            "pathSeparator": os.sep,
            "/": os.sep,
        }

    def expand(
        self, text: str, *, bare: bool, overrides: Mapping[str, str] | None = None, depth: int = 0
    ) -> str:
        """With `bare`, expands `$NAME` too. Raises BadInput with a message meant to follow the key's name."""
        if depth > _MAX_DEPTH:
            raise BadInput(
                f"has defaults over {_MAX_DEPTH} deep, or one that refers to itself. Simplify them."
            )
        parts, start = [], 0
        while found := (_ANY_VARIABLE if bare else _BRACED).search(text, start):
            parts.append(text[start : found.start()])
            start, inside = found.end(), found[0][1:]
            if inside.startswith("$"):
                parts.append(inside)
                continue
            if inside == "{":
                start = _end_of_braces(text, start)
                inside = text[found.end() : start - 1]
            name, has_default, default = inside.removeprefix("env:").partition(":-")
            declared = self._inputs.get(name[6:], {}) if name.startswith("input:") else {}
            if not has_default and isinstance(declared.get("default"), str | int | float):
                given = declared["default"]
                has_default, default = "yes", given if isinstance(given, str) else json.dumps(given)
            name, value = self._look_up(name, overrides or {})
            if has_default and not value:
                value = self.expand(default, bare=bare, overrides=overrides, depth=depth + 1)
            if value is None:
                shown = printable(name, 60)
                literal = "${ is written $${" if found[0] == "${" else "$ before capitals is written $$"
                raise BadInput(
                    f"needs the environment variable {shown}, which is not set. "
                    f"Set it, or give a default with ${{{shown}:-value}}. A literal {literal}."
                )
            self._secrets.add_sensitive("password" if declared.get("password") else name, value)
            # Variables that refer to each other can double at each step.
            self._budget -= len(value) + 100
            if self._budget < 0:
                raise BadInput("has too many variables, or too long ones. Shorten them.")
            parts.append(value)
        return "".join(parts) + text[start:]

    def _look_up(self, name: str, overrides: Mapping[str, str]) -> tuple[str, str | None]:
        if name in self._built_in or name in overrides:
            return name, self._built_in[name] if name in self._built_in else overrides[name]
        if name.startswith("input:"):
            name = re.sub(r"\W", "_", name.removeprefix("input:")).upper()
        value = self._environ.get(name)
        if name in _LOGINS or (name == "NATS_URL" and "@" in (value or "")):
            raise BadInput(
                f"names {name}, which holds planbus's own login. "
                "If the server needs a login, put one for it in a variable of another name."
            )
        return name, value

    def read_file(self, path: Path) -> dict[str, str]:
        """Reads an `envFile`. `dotenv_values` would skip a bad line, and read an unset name as empty."""
        from dotenv.parser import parse_stream

        shown, text = printable(str(path), 300), read_text(path, "file", max_bytes=_MAX_BYTES)
        values: dict[str, str] = {}
        for name, value, (source, line), broken in parse_stream(io.StringIO(text)):
            line += source[: len(source) - len(source.lstrip())].count("\n")
            if broken or (name and not re.fullmatch(r"[\w.-]+", name, re.ASCII)):
                raise BadInput(f"{shown}, line {line}: write NAME=value, and close each quote.")
            if name and value is not None:
                literal = source.partition("=")[2].lstrip().startswith("'")
                try:
                    values[name] = value if literal else self.expand(value, bare=False, overrides=values)
                except BadInput as error:
                    raise BadInput(f"{shown}, line {line}: {error}") from None
        return values


def _end_of_braces(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return brace.end()
    raise BadInput("has a ${ with no }. Close it. A literal ${ is written $${.")
