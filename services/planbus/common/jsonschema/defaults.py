"""The arguments that a tool will get: those of a call, and its schema's defaults for the rest."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

from planbus.common.json_values import digest, same
from planbus.common.jsonschema.aliases import aliases_in
from planbus.common.jsonschema.keywords import listed, named
from planbus.common.jsonschema.marks import is_marked, members_of, with_alternatives
from planbus.common.text import MASK

# Each item of a long list can take defaults, which would make a question far larger than its call.
_MAX_ADDED_BYTES = 1 << 20
# The most objects and lists to visit, since a router's other runs wait for this walk.
_MAX_VISITED = 10_000

_Schema = dict[str, Any]


class EffectiveArgs(NamedTuple):
    #: For display only, never for the tool: a secret default is masked.
    args: dict[str, Any]
    #: Where the tool will supply a value that `args` lacks, as in `lines[].tags`.
    unstated: tuple[str, ...]
    #: A hash of the defaults that this call relies on.
    digest: str


def effective_args(schema: _Schema, args: dict[str, Any], later: Collection[str] = ()) -> EffectiveArgs:
    """Defaults are added at every depth. `later` names the arguments that the call has yet to be given."""
    walk = _Walk(schema)
    filled = walk.fill([schema], {**args, **dict.fromkeys(later)}, "")
    shown = {name: value for name, value in filled.items() if name in args or name not in later}
    return EffectiveArgs(shown, tuple(walk.unstated), digest(walk.used))


class _Walk:
    def __init__(self, root: _Schema) -> None:
        self._root = root
        self._bytes_left, self._visited = _MAX_ADDED_BYTES, 0
        self._expansions: dict[tuple[int, ...], list[_Schema]] = {}
        #: By path, the digests of the defaults that were relied on.
        self.used: dict[str, dict[str, None]] = {}
        self.unstated: dict[str, None] = {}
        self._defaults: dict[tuple[object, ...], tuple[Any, int | None]] = {}

    def _alternatives(self, schemas: list[Any]) -> list[_Schema]:
        if (key := tuple(map(id, schemas))) not in self._expansions:
            self._expansions[key] = with_alternatives(list(schemas), self._root)
        return self._expansions[key]

    def fill(self, schemas: list[Any], value: Any, path: str) -> Any:
        # A secret is masked by the parts that were given, so whatever was added to it would show.
        applying = self._alternatives(schemas) if isinstance(value, dict | list) else None
        if not applying or is_marked(applying):
            return value
        self._visited += 1
        if self._visited > _MAX_VISITED:
            self._mark_unvisited(re.split(r"[.\[]", path, maxsplit=1)[0])
            return value
        if isinstance(value, list):
            return self._items(applying, value, f"{path}[]")
        alternatives = [schema for schema in applying if _may_describe(schema, value)]
        prefix = path and f"{path}."
        filled = {
            name: self.fill(members_of(alternatives, name), member, prefix + name)
            for name, member in value.items()
        }
        for name, members in _omitted_fields(alternatives, value).items():
            default, size = self._default(members, prefix + name)
            if size is None or size > self._bytes_left:
                self.unstated[prefix + name] = None
            else:
                filled[name], self._bytes_left = default, self._bytes_left - size
        return filled

    def _mark_unvisited(self, argument: str) -> None:
        """The rest of the argument may rely on any default of the schema."""
        if (rest := f"{argument}…") not in self.unstated:
            self.unstated[rest], self.used[rest] = None, {digest(self._root): None}

    def _items(self, alternatives: list[_Schema], items: list[Any], path: str) -> list[Any]:
        filled = list(items)
        for index, item in enumerate(items):
            if isinstance(item, dict | list):
                filled[index] = self.fill(members_of(alternatives, index), item, path)
                if self._visited > _MAX_VISITED:
                    break
        return filled

    def _default(self, members: list[Any], path: str) -> tuple[Any, int | None]:
        """A field's default and its size. The size is None unless all alternatives state that default."""
        if (key := (path, *map(id, members))) not in self._defaults:
            stated = [_nearest_default(self._alternatives([member])) for member in members]
            self.used.setdefault(path, {})[digest(stated)] = None
            self._defaults[key] = None, None
            if stated[0] and all(same(each, stated[0]) for each in stated):
                default = self._masked(members, stated[0][0])
                self._defaults[key] = default, len(msgspec.json.encode({path: default}))
        return self._defaults[key]

    def _masked(self, schemas: list[Any], value: Any) -> Any:
        if is_marked(alternatives := self._alternatives(schemas)) and value is not None:
            return MASK
        if isinstance(value, dict):
            return {name: self._masked(members_of(alternatives, name), each) for name, each in value.items()}
        if isinstance(value, list):
            return [self._masked(members_of(alternatives, index), each) for index, each in enumerate(value)]
        return value


def _may_describe(schema: _Schema, value: dict[str, Any]) -> bool:
    """Tells the alternatives of a union apart, by their required members and their constant ones."""
    return all(name in value for name in listed(schema, "required")) and all(
        same(value[name], member["const"])
        for name, member in named(schema, "properties").items()
        if name in value and isinstance(member, dict) and "const" in member
    )


def _omitted_fields(alternatives: list[_Schema], value: dict[str, Any]) -> dict[str, list[Any]]:
    """A field that has two names is given under either, and left out under its listed one."""
    names = dict(aliases_in(alternatives))
    given = {names.get(name, name) for name in value}
    found: dict[str, list[Any]] = {}
    for schema in alternatives:
        for name, member in named(schema, "properties").items():
            if (own := names.get(name, name)) not in given:
                found.setdefault(own, []).append(member)
    return found


def _nearest_default(alternatives: list[_Schema]) -> list[Any]:
    """The nearest default, in a list that is empty where there is none."""
    return [schema["default"] for schema in alternatives if "default" in schema][:1]
