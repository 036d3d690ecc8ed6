"""Parses the `mcpServers` file that MCP clients share. No error quotes a value, since any may be secret."""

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

from planbus.common.config import parse_strict
from planbus.common.json_values import members_in
from planbus.common.text import path_text, preview
from planbus.mcp.tool_settings import Override, ToolSettings
from planbus.mcp.variables import Secrets, Variables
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
    "enabledTools",
    *(*_URLS, *_TYPE_KEYS, *ToolSettings.model_fields),
)
# Ignored. That includes lists of tools that need no approval: here, only the policy decides approvals.
_OTHER_CLIENTS_KEYS = (
    *("alwaysAllow", "autoApprove", "trust", "timeout", "description", "name", "icon", "source", "note"),
    *("dev", "gallery", "version", "watchPaths", "isActive", "comment", "id"),
)
# Matches `sh -c` and the like. The next argument is a script, whose `$NAME` the shell must expand.
_SHELL = re.compile(r"(?:^|[\s/])(?:a|ba|da|k|z)?sh\s+(?:-\S+\s+){0,4}-[a-z]*c\s")


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    name: str
    #: The file and the entry, for messages.
    where: str
    transport: Transport
    settings: ToolSettings
    cwd: str | None = None
    argv: list[str] = field(default_factory=list, repr=False)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    url: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    secrets: Secrets = field(default_factory=Secrets, repr=False)
    warnings: list[str] = field(default_factory=list)


def parse_servers(data: Any, source: str, folder: Path, environ: Mapping[str, str]) -> list[ServerConfig]:
    """The servers that are not disabled. Relative folders and files start from `folder`."""
    key, parent = _find_servers(data, source)
    entries = parent[key]
    if isinstance(entries, list):
        entries = _by_name(entries, f"{source}, {key}")
    servers = []
    for name, entry in entries.items():
        where = f"{source}, {path_text([key, str(name)])}"
        if isinstance(entry, str | list) and not str(name)[:1].isalnum():
            # JSON has no comments, so people write "//" or "_comment".
            continue
        if not isinstance(entry, dict):
            raise BadInput(f'{where}: a server is an object with a "command" or a "url", as in {_EXAMPLE}.')
        parser = _EntryParser(entry, where, folder, environ, parent)
        if not parser.flag("disabled", False) and parser.flag("enabled", True):
            servers.append(parser.server(re.sub(r"[^A-Za-z0-9_./-]+", "_", str(name)).strip("_./-")))
    if not servers:
        raise BadInput(f"{source} has no server that is enabled. Add one, as in {_EXAMPLE}.")
    return servers


def _by_name(entries: list[Any], where: str) -> dict[str, Any]:
    named = {str(each["name"]): each for each in entries if isinstance(each, dict) and "name" in each}
    if len(named) < len(entries):
        raise BadInput(f'{where}: in a list, each server needs a "name" of its own.')
    return named


def _find_servers(data: Any, source: str) -> tuple[str, dict[str, Any]]:
    """The key that holds the servers, and the object that has this key."""
    data = data if isinstance(data, dict) else {}
    # Gemini CLI has `excludeTools` at the top too, for all servers.
    if misplaced := sorted(data.keys() & ToolSettings.model_fields.keys() - {"excludeTools"}):
        raise BadInput(f'{source}: "{misplaced[0]}" belongs in the entry of a server. Move it there.')
    # VS Code's settings hold the same under "mcp".
    for parent in (data, data.get("mcp")):
        parent = parent if isinstance(parent, dict) else {}
        found = [key for key in ("mcpServers", "servers") if isinstance(parent.get(key), dict | list)]
        if len(found) > 1:
            found = [key for key in found if parent[key] and isinstance(parent[key], dict)] or found[:1]
        if len(found) > 1:
            raise BadInput(f'{source} has both "mcpServers" and "servers". Keep all servers under one.')
        if found:
            return found[0], data | parent
    if data and all(isinstance(each, dict) and each.keys() & {"command", *_URLS} for each in data.values()):
        return "mcpServers", {"mcpServers": data}
    raise BadInput(f'{source} has no "mcpServers" object. It should look like {_EXAMPLE}.')


class _EntryParser:
    def __init__(
        self, data: dict[str, Any], where: str, folder: Path, environ: Mapping[str, str], file: dict[str, Any]
    ) -> None:
        # Some clients nest the connection details in an object.
        for key in ("transport", "command"):
            if isinstance(inner := data.get(key), dict):
                inner = {"command" if name == "path" else name: value for name, value in inner.items()}
                data = data | {key: None} | inner
        self._data = {key: value for key, value in data.items() if value is not None}
        self._excluded = file.get("excludeTools") or []
        self._where = where
        self._folder = folder
        self._secrets = Secrets()
        self._variables = Variables(environ, folder, file.get("inputs"), self._secrets)

    def _error(self, key: str, message: str) -> BadInput:
        return BadInput(f"{self._where}.{key}: {message}")

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self._data.get(key, default), bool):
            raise self._error(key, "should be true or false, with no quotes.")
        return value

    def _text(self, key: str, value: Any, *, bare: bool = True) -> str:
        if isinstance(value, bool | int | float):
            return json.dumps(value)
        if not isinstance(value, str | os.PathLike) or "\0" in str(value):
            raise self._error(key, "should be text.")
        try:
            return self._variables.expand(str(value), bare=bare)
        except BadInput as error:
            raise self._error(key, str(error)) from None

    def _path(self, key: str, value: Any) -> Path:
        return self._folder / os.path.expanduser(self._text(key, value))

    def _texts(self, key: str) -> list[str]:
        if not isinstance(values := self._data.get(key, []), list | tuple):
            raise self._error(key, 'should be a list of texts, such as ["--flag", "value"].')
        texts, line = [], f"{self._data.get('command')} " if key == "args" else ""
        for index, value in enumerate(values):
            texts.append(self._text(f"{key}[{index}]", value, bare=not _SHELL.search(line)))
            line = f"{line[-200:]}{value} "
        return texts

    def _pairs(self, key: str, name_pattern: str, defaults: Mapping[str, str]) -> dict[str, str]:
        given = self._data.get(key, {})
        if not isinstance(given, dict) or not all(re.fullmatch(name_pattern, str(name)) for name in given):
            raise self._error(key, 'should be an object of names and values, such as {"NAME": "value"}.')
        own = {name: self._text(f"{key}.{name}", value) for name, value in given.items() if value is not None}
        pairs = {**defaults, **own}
        for name, value in pairs.items():
            self._secrets.add(name, value.strip())
        return pairs

    def server(self, name: str) -> ServerConfig:
        if not 0 < len(name) <= 64:
            raise BadInput(f"{self._where}: name the server with 1 to 64 ASCII letters, digits, '-' or '_'.")
        warnings = self._check_unknown_keys()
        transport = self._transport()
        return ServerConfig(
            name=name,
            where=self._where,
            transport=transport,
            settings=self._settings(warnings),
            secrets=self._secrets,
            warnings=warnings,
            **(self._process() if transport == "stdio" else self._endpoint()),
        )

    def _check_unknown_keys(self) -> list[str]:
        """Raises for a likely misspelling of our keys. Any other may be another client's, so only warn."""
        warnings = []
        ours = {key.lower(): key for key in _KEYS}
        for key, value in self._data.items():
            if key in _KEYS or key in _OTHER_CLIENTS_KEYS or not str(key)[:1].isalpha():
                continue
            if key in (*Override.model_fields, "list") or _overrides_something(value):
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
            raise self._error(key, 'should be "stdio", "http" or "sse".')
        if not (local if transport == "stdio" else remote):
            raise self._error(key, f'this type needs a "{"command" if transport == "stdio" else "url"}".')
        return transport

    def _settings(self, warnings: list[str]) -> ToolSettings:
        data = {key: self._data[key] for key in ToolSettings.model_fields if key in self._data}
        excluded = self._texts("disabledTools")
        for key in (key for key in ("tools", "enabledTools") if key in self._data):
            tools = self._data[key]
            if isinstance(tools, dict) and not _overrides_something(tools):
                # Another client's per-tool settings.
                excluded += [str(name) for name, each in tools.items() if _is_off(each)]
                warnings.append(
                    f"{self._where}.{key}: planbus reads only which of these tools are turned off."
                )
            elif isinstance(tools, list | str) and "includeTools" not in data:
                data["includeTools"] = [tools] if isinstance(tools, str) else self._texts(key)
            else:
                raise self._error(key, 'choose tools with "includeTools", and set them in "overrides".')
        settings = parse_strict(ToolSettings, data, self._where)
        shared = parse_strict(ToolSettings, {"excludeTools": self._excluded}, self._where.rpartition(", ")[0])
        settings.excludeTools += excluded + shared.excludeTools
        return settings

    def _process(self) -> dict[str, Any]:
        if isinstance(self._data["command"], list):
            argv = self._texts("command")
        else:
            line = self._data["command"]
            argv = [self._text("command", line, bare=not _SHELL.search(str(line))).strip()]
            # Some clients take a whole command line here.
            if (
                "args" not in self._data
                and " " in argv[0]
                and not os.path.exists(os.path.expanduser(argv[0]))
            ):
                try:
                    argv = shlex.split(argv[0])
                except ValueError:
                    raise self._error("command", 'has an open quote. Put its arguments in "args".') from None
        argv = [os.path.expanduser(argv[0]), *argv[1:], *self._texts("args")]
        for flag, word in pairwise(argv):
            if flag.startswith("-") or "=" in word or "://" in word:
                self._secrets.add_sensitive(*(word.split("=", 1) if "=" in word else (flag, word)))
        cwd = self._path("cwd", self._data["cwd"]) if self._data.get("cwd") else None
        if cwd and not cwd.is_dir():
            raise self._error("cwd", f"there is no folder {preview(str(cwd), 300)}. Check the path.")
        from_files: dict[str, str] = {}
        files = self._data.get("envFile") or []
        for path in [self._path("envFile", each) for each in (files if isinstance(files, list) else [files])]:
            try:
                from_files |= self._variables.read_file(path)
            except BadInput as error:
                raise self._error("envFile", str(error)) from None
        return {"argv": argv, "cwd": cwd and str(cwd), "env": self._pairs("env", r"[^=\s\0]+", from_files)}

    def _endpoint(self) -> dict[str, Any]:
        key = next(key for key in _URLS if self._data.get(key))
        url = self._text(key, self._data[key]).strip()
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise self._error(key, "should be an address such as https://example.com/mcp.")
        for name, value in [("url", url), *parse_qsl(parts.query)]:
            self._secrets.add(name, value)
        headers = {name: value.strip() for name, value in self._pairs("headers", r"(?a)[\w.-]+", {}).items()}
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise self._error(f"headers.{name}", "should be one line of ASCII text.")
        return {"url": url, "headers": headers}


def _is_off(setting: Any) -> bool:
    if isinstance(setting, dict):
        return setting.get("enabled") is False or setting.get("disabled") is True
    return setting is False


def _overrides_something(value: Any, depth: int = 4) -> bool:
    if not depth:
        return False
    if isinstance(value, dict) and value.keys() & {"effect", "idempotent", "atomic"}:
        return True
    return any(_overrides_something(each, depth - 1) for _, each in members_in(value))
