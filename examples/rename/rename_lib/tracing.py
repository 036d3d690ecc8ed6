"""Follows scopes and imports, to tell the mentions of one function from those of its namesakes."""

import ast
from pathlib import Path

from rename_lib.scopes import Scope, Scopes
from rename_lib.source import DEFINITIONS, UNREADABLE, Mention, Source, exports

#: What a name may stand for: the function, or a module, as its path without `.py` or `/__init__.py`.
Meanings = set[Path | str]
FUNCTION = "the function"


class Tracer:
    """It reads `new` as `old`, so it works on a tree that is partly renamed."""

    def __init__(self, root: Path, home: Path, old: str, new: str) -> None:
        self._root, self._home, self._old, self._new = root, home, old, new
        self._parsed: dict[Path, tuple[Source, Scopes]] = {}
        self._following: set[tuple[Path, int, str]] = set()

    def mentions(self, file: Path) -> list[tuple[Mention, bool]]:
        """Each mention in a file, and whether it means the function."""
        found = self._parse(file)[0].mentions(self._old, self._new)
        return [(mention, FUNCTION in self._meanings(file, mention.node)) for mention in found]

    def _parse(self, file: Path) -> tuple[Source, Scopes]:
        if file not in self._parsed:
            source = Source(file)
            self._parsed[file] = source, Scopes(source.tree, {self._new: self._old})
        return self._parsed[file]

    def _spelled(self, name: str) -> str:
        return self._old if name == self._new else name

    def _meanings(self, file: Path, node: ast.AST) -> Meanings:
        scopes = self._parse(file)[1]
        if isinstance(node, ast.alias):
            return self._imported(file, scopes.import_of[node], node)
        if isinstance(node, ast.Attribute):
            return self._members(self._meanings(file, node.value), self._spelled(node.attr))
        if isinstance(node, ast.Name):
            name = self._spelled(node.id)
        elif isinstance(node, (*DEFINITIONS, ast.Global, ast.Nonlocal)) or (
            isinstance(node, ast.Constant) and node.value in (self._old, self._new)
        ):
            name = self._old
        else:
            return set()
        return self._bound(file, scopes.owner(name, node), name)

    def _bound(self, file: Path, scope: Scope, name: str) -> Meanings:
        scopes = self._parse(file)[1]
        if file == self._home and scope is scopes.top and name == self._old:
            return {FUNCTION}
        # Modules may import each other.
        if (key := (file, id(scope), name)) in self._following:
            return set()
        self._following.add(key)
        found: Meanings = set()
        for node in scope.bindings.get(name) or scope.bindings.get("*", []):
            if isinstance(node, ast.alias):
                found |= self._imported(file, scopes.import_of[node], node, name)
        self._following.remove(key)
        return found

    def _imported(
        self, file: Path, statement: ast.Import | ast.ImportFrom, alias: ast.alias, wanted: str = ""
    ) -> Meanings:
        if isinstance(statement, ast.Import):
            # `import a.b` binds `a`. A module's own name in the statement is never the function's.
            return self._modules(file, alias.name if alias.asname else alias.name.partition(".")[0], 0)
        modules = self._modules(file, statement.module or "", statement.level)
        if alias.name == "*":
            return self._members({m for m in modules if self._offers(Path(m), wanted)}, wanted)
        return self._members(modules, self._spelled(alias.name))

    def _modules(self, file: Path, dotted: str, level: int) -> Meanings:
        if level:
            starts = list(file.parents)[level - 1 : level]
        else:
            above_package = next(p for p in file.parents if not (p / "__init__.py").is_file())
            starts = [above_package, self._root, self._root / "src"]
        places = [start.joinpath(*dotted.split(".")) for start in starts]
        return {*([p for p in places if _file_of(p)] or [p for p in places if p.is_dir()])[:1]}

    def _members(self, modules: Meanings, name: str) -> Meanings:
        found: Meanings = set()
        for module in modules:
            if isinstance(module, Path):
                if file := self._readable(module):
                    found |= self._bound(file, self._parse(file)[1].top, name)
                if _file_of(module / name) or (module / name).is_dir():
                    found.add(module / name)
        return found

    def _offers(self, module: Path, name: str) -> bool:
        """Whether `from module import *` would bring the name."""
        if file := self._readable(module):
            listed = [self._spelled(str(node.value)) for node in exports(self._parse(file)[0].tree)]
            return name in listed if listed else not name.startswith("_")
        return False

    def _readable(self, module: Path) -> Path | None:
        file = _file_of(module)
        try:
            return file if file and file.is_relative_to(self._root) and self._parse(file) else None
        except UNREADABLE:
            return None


def _file_of(module: Path) -> Path | None:
    return next((file for file in (module / "__init__.py", Path(f"{module}.py")) if file.is_file()), None)
