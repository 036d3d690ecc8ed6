"""A grant: the tools that one executor serves, and the arguments, paths and keys that they may use."""

import os
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any

import msgspec
from pydantic import BeforeValidator, Field

from planbus.common.config import ArgsSchema, StrictModel, parse_strict
from planbus.common.jsonschema.keywords import places
from planbus.common.jsonschema.normal_form import forms_of
from planbus.common.jsonschema.tighten import tightened, with_numbers
from planbus.common.jsonschema.validate import violations, with_defaults
from planbus.common.text import preview, suggest
from planbus.policy.invisible import refuse_invisible
from planbus.policy.key_acl import KeyAcl
from planbus.policy.typos import matches_tool, nearly_matches_tool, tool_typo_message
from planbus.policy.unchecked import unchecked_reason
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Call
from planbus_schemas.tools import ToolSpec

_ANY_FIELD = "*"
_MAX_SEEN = 250
_Folder = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda folder: os.fspath(folder) if isinstance(folder, os.PathLike) else folder),
]


class _Entry(StrictModel):
    args: ArgsSchema | None = None
    paths: dict[str, Annotated[list[_Folder], Field(min_length=1)]] = Field(default_factory=dict)

    @cached_property
    def tight(self) -> Any:
        return tightened(self.args)


class _World(StrictModel):
    read: list[str] = Field(default_factory=list)
    write: list[str] = Field(default_factory=list)


class GrantFile(StrictModel):
    tools: dict[str, _Entry]
    world: _World | None = None


class Grant:
    """Every entry that matches a tool applies to it. Relative folders start from `base`."""

    def __init__(
        self, data: Any, source: str = "grant", base: Path | None = None, *, stored: bool = False
    ) -> None:
        if isinstance(data, dict) and isinstance(data.get("tools"), dict):
            data = {**data, "tools": {name: {} if e is None else e for name, e in data["tools"].items()}}
        self._file = file = parse_strict(GrantFile, data, source, stored=stored)
        if not stored:
            refuse_invisible(data, source)
        self._entries = file.tools
        self.keys = KeyAcl(tuple(file.world.read), tuple(file.world.write)) if file.world else KeyAcl()
        self._source = source
        start = (base or Path.cwd()).absolute()
        # Resolved once, so that a tool cannot move a boundary by replacing a folder with a link.
        self._roots = {
            folder: (os.path.abspath(full := start / os.path.expanduser(folder)), os.path.realpath(full))
            for entry in self._entries.values()
            for folders in entry.paths.values()
            for folder in folders
        }

    def as_data(self) -> dict[str, Any]:
        """The same grant for a process with another working directory."""
        data = self._file.model_dump(exclude_unset=True)
        for entry in data["tools"].values():
            for name, folders in entry.get("paths", {}).items():
                entry["paths"][name] = [self._roots[folder][0] for folder in folders]
        return data

    def _matching(self, spec: ToolSpec) -> list[_Entry]:
        return [entry for pattern, entry in self._entries.items() if matches_tool(pattern, spec)]

    def covers(self, spec: ToolSpec) -> bool:
        return bool(self._matching(spec))

    def bounds(self, spec: ToolSpec) -> bool:
        """Whether the grant restricts the tool's arguments."""
        return any(entry.args or entry.paths for entry in self._matching(spec))

    def inspect(self, specs: list[ToolSpec], about: ToolSpec | None = None) -> list[str]:
        """Raises if a bound could never apply. Returns warnings about entries that match no tool."""
        warnings = []
        for pattern, entry in self._entries.items():
            if about and not matches_tool(pattern, about):
                continue
            matched = [spec for spec in specs if matches_tool(pattern, spec)]
            if not matched:
                # Under a wider entry, the tool that was meant would be served without these bounds.
                for spec in specs if entry.args or entry.paths else ():
                    if nearly_matches_tool(pattern, spec) and self.covers(spec):
                        raise BadInput(f"{self._source}: {tool_typo_message(pattern, spec)}.")
                hint = suggest(pattern, [spec.name for spec in specs])
                warnings.append(f'{self._source}: "{pattern}" matches no tool of this app.{hint}')
                continue
            bounded = [*_bounded(entry.args), *(path.split(".") for path in entry.paths)]
            for *within, name in (path[: end + 1] for path in bounded for end in range(len(path))):
                found = [_fields(spec.args, within, spec.args, set()) for spec in matched]
                known = {field for fields in found for field in fields}
                if name not in known and _ANY_FIELD not in known:
                    hint = suggest(name, known) or f" Name one of: {', '.join(sorted(known)) or '(none)'}."
                    raise BadInput(
                        f"{self._source}, tools.{pattern}: no such tool has an argument "
                        f'"{".".join([*within, name])}", so that bound would never apply.{hint}'
                    )
        return warnings

    def objection(self, spec: ToolSpec, args: dict[str, Any]) -> str | None:
        entries = self._matching(spec)
        if not entries:
            return f'"{spec.name}" is not in this executor\'s grant'
        # With the defaults filled in, or leaving an argument out would slip under a bound on it.
        args = with_defaults(spec.args, args)
        for entry in entries:
            broken = entry.args and violations(entry.tight, with_numbers(entry.args, args), formats=True)
            if broken:
                return f"the arguments are outside this executor's grant: {'; '.join(broken)}"
            if entry.args and (why := unchecked_reason(entry.args, spec.args, args)):
                return f"this executor's grant cannot be evaluated: {why}"
            if why := self._path_objection(spec, entry, args):
                return why
        return None

    def anchored(self, spec: ToolSpec, args: dict[str, Any], folder: str) -> dict[str, Any]:
        """`args` with each confined relative path, defaults included, made absolute from `folder`."""
        filled, args = with_defaults(spec.args, args), dict(args)
        for name in (name for entry in self._matching(spec) for name in entry.paths):
            first, *rest = name.split(".")
            if filled.get(first) is not None:
                args[first] = filled[first] = _anchored(filled[first], rest, os.path.abspath(folder))
        return args

    def _path_objection(self, spec: ToolSpec, entry: _Entry, args: dict[str, Any]) -> str | None:
        if not entry.paths:
            return None
        # An MCP tool may declare its arguments through a $ref, or take ones that it does not declare.
        declared = {name for form in forms_of(spec.args) for name in form.fields} or args.keys()
        present = {*declared, *args}
        confined = {name: each for name, each in entry.paths.items() if name.split(".")[0] in present}
        if declared and not any(name.split(".")[0] in declared for name in confined):
            return (
                f'the grant confines {", ".join(entry.paths)}, and "{spec.name}" has no such argument. '
                "Add its path arguments to that entry, or narrow the entry's pattern"
            )
        for name, folders in confined.items():
            for value in _values(args, name.split(".")):
                if not any(_inside(value, *self._roots[folder]) for folder in folders):
                    return f"{name} is {preview(value)}, and the grant confines it to {', '.join(folders)}"
        return None


@lru_cache(maxsize=64)
def _parsed(encoded: bytes) -> Grant:
    return Grant(msgspec.json.decode(encoded), "the run's grant", stored=True)


def grants_on(call: Call, own: Grant | None) -> list[Grant]:
    """An executor's own grant, and the one that the call's run was submitted with. Raises BadInput."""
    brought = None if call.grant is None else _parsed(msgspec.json.encode(call.grant))
    return [grant for grant in (own, brought) if grant]


def _bounded(schema: Any) -> Iterator[list[str]]:
    """The path of each field that a schema names, through lists."""
    return ([key for key in place if key is not None] for place, _ in places(schema))


def _fields(schema: Any, path: list[str], root: dict[str, Any], seen: set[tuple[int, int]]) -> set[str]:
    """The fields that a tool's schema has at a path, with `_ANY_FIELD` if it takes others too."""
    if not isinstance(schema, dict) or len(seen) > _MAX_SEEN:
        return set() if schema is False else {_ANY_FIELD}
    if (id(schema), len(path)) in seen:
        return set()
    seen.add((id(schema), len(path)))
    if "$ref" in schema:
        parts = [root.get("$defs", {}).get(schema["$ref"].removeprefix("#/$defs/"))]
    elif schema.get("type") == "array":
        parts = [schema.get("items")]
    else:
        parts = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    if parts:
        return {field for part in parts for field in _fields(part, path, root, seen)}
    if "properties" not in schema or schema.get("additionalProperties"):
        return {_ANY_FIELD} if schema.get("type", "object") == "object" else set()
    if path:
        return _fields(schema["properties"].get(path[0], False), path[1:], root, seen)
    return set(schema["properties"])


def _values(value: Any, path: list[str]) -> Iterator[Any]:
    """Every value at a dotted path, through lists. One that is absent is None, which no folder holds."""
    if isinstance(value, list):
        for each in value:
            yield from _values(each, path)
    elif path:
        yield from _values(value.get(path[0]) if isinstance(value, dict) else None, path[1:])
    else:
        yield value


def _anchored(value: Any, path: list[str], folder: str) -> Any:
    if isinstance(value, list):
        return [_anchored(each, path, folder) for each in value]
    if path and isinstance(value, dict) and path[0] in value:
        return value | {path[0]: _anchored(value[path[0]], path[1:], folder)}
    return os.path.join(folder, value) if not path and _is_plain(value) else value


def _is_plain(path: Any) -> bool:
    """A tool may expand `~` or `$HOME`, or open a URL, and so reach another place than the one checked."""
    if not isinstance(path, str) or not path or "\0" in path or path.startswith(("~", "file:")):
        return False
    return "://" not in path and os.path.expandvars(path) == path


def _inside(path: Any, named_root: str, root: str) -> bool:
    if not _is_plain(path):
        return False
    # Where the path leads, where it leads if the tool tidies `..` away first, and where its last part lies:
    # removing or renaming a link acts on the link, not on its target.
    folder, last = os.path.split(path.rstrip(os.sep))
    try:
        places = [_real(path), _real(os.path.abspath(path))]
        if last not in ("", ".", "..") and os.path.abspath(path) != named_root:
            places.append(os.path.join(_real(folder or "."), last))
    except (OSError, ValueError):
        return False
    return all(Path(place).is_relative_to(root) for place in places)


def _real(path: str) -> str:
    """A path need not exist yet. One that cannot be followed to its end, as in a loop of links, raises."""
    try:
        return os.path.realpath(path, strict=True)
    except (FileNotFoundError, NotADirectoryError):
        return os.path.realpath(path)
