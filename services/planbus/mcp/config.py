"""The `mcpServers` file, as other clients have it too. No message here quotes a value: any may be secret."""

import difflib
import json
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

from planbus.mcp.choices import Choices, Override
from planbus.mcp.variables import Secrets, expand, read_env_file
from planbus.plans.values import path_text, preview
from planbus.strict import parse_strict
from planbus_schemas.errors import BadInput

Transport = Literal["stdio", "http", "sse"]

_EXAMPLE = '{"mcpServers": {"git": {"command": "uvx", "args": ["mcp-server-git"]}}}'
_TYPES: dict[str, Transport] = {
    **dict.fromkeys(("stdio", "local"), "stdio"),
    **dict.fromkeys(("http", "streamablehttp", "remote"), "http"),
    "sse": "sse",
}
_URLS = ("url", "httpUrl", "serverUrl")
_TYPE_KEYS = ("type", "transport", "transportType")
_KEYS = (
    *("command", "args", "env", "envFile", "cwd", "headers", "disabled", "enabled", "disabledTools", "tools"),
    *(*_URLS, *_TYPE_KEYS, *Choices.model_fields),
)
# Other clients' keys. Their lists of tools that need no approval bind nothing here: that is for the policy.
_FOREIGN = (
    *("alwaysAllow", "autoApprove", "trust", "timeout", "description", "name", "icon", "source", "note"),
    *("dev", "gallery", "version", "watchPaths", "isActive", "comment", "id"),
)


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    name: str
    #: The file and the entry, for messages.
    where: str
    transport: Transport
    choices: Choices
    cwd: str | None = None
    argv: list[str] = field(default_factory=list, repr=False)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    url: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    secrets: Secrets = field(default_factory=Secrets, repr=False)
    warnings: list[str] = field(default_factory=list)


def parse_servers(data: Any, source: str, folder: Path, environ: Mapping[str, str]) -> list[ServerConfig]:
    """The servers that are not disabled. Relative folders and files start from `folder`."""
    key, entries = _entries(data, source)
    servers = []
    for name, entry in entries.items():
        where = f"{source}, {path_text([key, str(name)])}"
        if not isinstance(entry, dict):
            raise BadInput(f'{where}: a server is an object with a "command" or a "url", as in {_EXAMPLE}.')
        reader = _Entry(entry, where, folder, environ)
        if not reader.flag("disabled", False) and reader.flag("enabled", True):
            servers.append(reader.server(re.sub(r"[^A-Za-z0-9_./-]+", "_", str(name)).strip("_./-")))
    if not servers:
        raise BadInput(f"{source} has no server that is enabled. Add one, as in {_EXAMPLE}.")
    return servers


def _entries(data: Any, source: str) -> tuple[str, dict[str, Any]]:
    data = data if isinstance(data, dict) else {}
    if misplaced := sorted(data.keys() & Choices.model_fields.keys()):
        raise BadInput(f'{source}: "{misplaced[0]}" belongs in the entry of a server. Move it there.')
    # VS Code's settings hold the same under "mcp".
    for holder in (data, data.get("mcp")):
        found = [key for key in ("mcpServers", "servers") if isinstance(holder, dict) and key in holder]
        if len(found) > 1:
            raise BadInput(f'{source} has both "mcpServers" and "servers". Keep all servers under one.')
        if found and isinstance(holder, dict) and isinstance(holder[found[0]], dict):
            return found[0], holder[found[0]]
    if data and all(isinstance(each, dict) and each.keys() & {"command", *_URLS} for each in data.values()):
        return "mcpServers", data
    raise BadInput(f'{source} has no "mcpServers" object. It should look like {_EXAMPLE}.')


class _Entry:
    def __init__(self, data: dict[str, Any], where: str, folder: Path, environ: Mapping[str, str]) -> None:
        self._data = {key: value for key, value in data.items() if value is not None}
        self._where = where
        self._folder = folder
        self._environ = environ
        self._secrets = Secrets()

    def _fault(self, key: str, message: str) -> BadInput:
        return BadInput(f"{self._where}.{key}: {message}")

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self._data.get(key, default), bool):
            raise self._fault(key, "should be true or false, with no quotes.")
        return value

    def _text(self, key: str, value: Any) -> str:
        if isinstance(value, bool | int | float):
            return json.dumps(value)
        if not isinstance(value, str | os.PathLike) or "\0" in str(value):
            raise self._fault(key, "should be text.")
        try:
            return expand(str(value), self._environ, self._folder, self._secrets)
        except BadInput as error:
            raise self._fault(key, str(error)) from None

    def _path(self, key: str) -> Path:
        return self._folder / os.path.expanduser(self._text(key, self._data[key]))

    def _texts(self, key: str) -> list[str]:
        if not isinstance(values := self._data.get(key, []), list | tuple):
            raise self._fault(key, 'should be a list of texts, such as ["--flag", "value"].')
        return [self._text(f"{key}[{index}]", value) for index, value in enumerate(values)]

    def _pairs(self, key: str, name_pattern: str, first: Mapping[str, str]) -> dict[str, str]:
        given = self._data.get(key, {})
        if not isinstance(given, dict) or not all(re.fullmatch(name_pattern, str(name)) for name in given):
            raise self._fault(key, 'should be an object of names and values, such as {"NAME": "value"}.')
        own = {name: self._text(f"{key}.{name}", value) for name, value in given.items() if value is not None}
        pairs = {**first, **own}
        for name, value in pairs.items():
            self._secrets.add(name, value.strip())
        return pairs

    def server(self, name: str) -> ServerConfig:
        if not 0 < len(name) <= 64:
            raise BadInput(f"{self._where}: name the server with 1 to 64 ASCII letters, digits, '-' or '_'.")
        warnings = self._strangers()
        transport = self._transport()
        return ServerConfig(
            name=name,
            where=self._where,
            transport=transport,
            choices=self._choices(),
            secrets=self._secrets,
            warnings=warnings,
            **(self._process() if transport == "stdio" else self._endpoint()),
        )

    def _strangers(self) -> list[str]:
        """A key that is nearly ours is a mistake. Any other may be another client's."""
        warnings = []
        ours = {key.lower(): key for key in _KEYS}
        for key, value in self._data.items():
            if key in _KEYS or key in _FOREIGN or not str(key)[:1].isalpha():
                continue
            if key in Override.model_fields or _overrides_something(value):
                form = '"overrides": {"TOOL": {"effect": "read"}}'
                raise BadInput(f"{self._where}: {preview(key)} would change nothing. Write {form}.")
            if near := difflib.get_close_matches(key.lower(), ours, n=1, cutoff=0.8):
                raise BadInput(
                    f'{self._where}: there is no key {preview(key)}. Did you mean "{ours[near[0]]}"?'
                )
            warnings.append(
                f"{self._where}: the key {preview(key)} means nothing to planbus, and is ignored."
            )
        return warnings

    def _transport(self) -> Transport:
        local, remote = bool(self._data.get("command")), any(self._data.get(key) for key in _URLS)
        key = next((key for key in _TYPE_KEYS if key in self._data), None)
        if key is None:
            if local == remote:
                raise BadInput(f'{self._where}: give either a "command" to start or a "url" to reach.')
            return "stdio" if local else "http"
        transport = _TYPES.get(re.sub("[-_]", "", str(self._data[key]).lower()))
        if transport is None:
            raise self._fault(key, 'should be "stdio", "http" or "sse".')
        if not (local if transport == "stdio" else remote):
            raise self._fault(key, f'this type needs a "{"command" if transport == "stdio" else "url"}".')
        return transport

    def _choices(self) -> Choices:
        data = {key: self._data[key] for key in Choices.model_fields if key in self._data}
        if "tools" in self._data:
            if not isinstance(self._data["tools"], list) or "includeTools" in data:
                raise self._fault("tools", 'choose tools with "includeTools", and set them in "overrides".')
            data["includeTools"] = self._texts("tools")
        choices = parse_strict(Choices, data, self._where)
        choices.excludeTools += self._texts("disabledTools")
        return choices

    def _process(self) -> dict[str, Any]:
        if isinstance(self._data["command"], list):
            argv = self._texts("command")
        else:
            argv = [self._text("command", self._data["command"]).strip()]
            # Some clients take a whole command line here.
            if (
                "args" not in self._data
                and " " in argv[0]
                and not os.path.exists(os.path.expanduser(argv[0]))
            ):
                try:
                    argv = shlex.split(argv[0])
                except ValueError:
                    raise self._fault("command", 'has an open quote. Put its arguments in "args".') from None
        argv = [os.path.expanduser(argv[0]), *argv[1:], *self._texts("args")]
        for flag, word in pairwise(argv):
            if flag.startswith("-") or "=" in word or "://" in word:
                self._secrets.note(*(word.split("=", 1) if "=" in word else (flag, word)))
        cwd = self._path("cwd") if self._data.get("cwd") else None
        if cwd and not cwd.is_dir():
            raise self._fault("cwd", f"there is no folder {preview(str(cwd), 300)}. Check the path.")
        filed = {}
        if "envFile" in self._data:
            path = self._path("envFile")
            try:
                filed = read_env_file(path)
            except BadInput as error:
                raise self._fault("envFile", str(error)) from None
        return {"argv": argv, "cwd": cwd and str(cwd), "env": self._pairs("env", r"[^=\s\0]+", filed)}

    def _endpoint(self) -> dict[str, Any]:
        key = next(key for key in _URLS if self._data.get(key))
        url = self._text(key, self._data[key]).strip()
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise self._fault(key, "should be an address such as https://example.com/mcp.")
        for name, value in [("url", url), *parse_qsl(parts.query)]:
            self._secrets.add(name, value)
        headers = {name: value.strip() for name, value in self._pairs("headers", r"(?a)[\w.-]+", {}).items()}
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise self._fault(f"headers.{name}", "should be one line of ASCII text.")
        return {"url": url, "headers": headers}


def _overrides_something(value: Any, room: int = 4) -> bool:
    if not room or not isinstance(value, dict | list):
        return False
    if isinstance(value, dict) and value.keys() & {"effect", "idempotent", "atomic"}:
        return True
    return any(
        _overrides_something(each, room - 1)
        for each in (value.values() if isinstance(value, dict) else value)
    )
