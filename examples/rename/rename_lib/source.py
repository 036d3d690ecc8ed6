"""One Python file, and the places where its code mentions a name."""

import ast
import io
import os
import re
import shutil
import tempfile
import tokenize
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
UNREADABLE = (OSError, SyntaxError, ValueError, RecursionError)


@dataclass
class Mention:
    node: ast.AST
    name: str
    line: int
    #: In bytes of UTF-8, as `ast` counts.
    column: int


def python_files(root: Path) -> Iterator[Path]:
    """Links, hidden folders and virtual environments are left out."""
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(
            name for name in folders if name[0] != "." and not Path(folder, name, "pyvenv.cfg").exists()
        )
        paths = (Path(folder, name) for name in sorted(names) if name.endswith(".py"))
        yield from (path for path in paths if path.is_file() and not path.is_symlink())


def exports(tree: ast.Module) -> list[ast.Constant]:
    """The strings that a module's top level puts in `__all__`."""
    return [
        node
        for statement in tree.body
        if isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr)
        and ast.unparse(statement).startswith("__all__")
        for node in ast.walk(statement)
        if isinstance(node, ast.Constant)
    ]


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        data = path.read_bytes()
        self._encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        text = data.decode(self._encoding)
        self.tree = ast.parse(text, str(path))
        self.lines = text.encode().splitlines(keepends=True)

    def has_identifier(self, name: str) -> bool:
        nodes = (node for node in ast.walk(self.tree) if not isinstance(node, ast.Constant))
        return any(value == name for node in nodes for _, value in ast.iter_fields(node))

    def mentions(self, *names: str) -> list[Mention]:
        """In the order of the text, so a mention keeps its number whichever of `names` it is spelled as."""
        found = [Mention(node, *place) for node in ast.walk(self.tree) for place in self._places(node)]
        found += [Mention(s, str(s.value), s.lineno, s.col_offset + 1) for s in exports(self.tree)]
        # Before Python 3.12, `ast` misplaces what is inside some f-strings. Those are left alone.
        sound = [
            m
            for m in found
            if m.name in names and self.lines[m.line - 1].startswith(m.name.encode(), m.column)
        ]
        return sorted(sound, key=lambda m: (m.line, m.column))

    def _places(self, node: ast.AST) -> Iterator[tuple[str, int, int]]:
        match node:
            case ast.Name(id=name):
                yield name, node.lineno, node.col_offset
            case ast.Attribute(attr=name):
                yield _ending(node, name)
            case ast.alias(name=name, asname=asname):
                yield name, node.lineno, node.col_offset
                if asname:
                    yield _ending(node, asname)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                yield from self._within(node, name)
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                for name in names:
                    yield from self._within(node, name)

    def _within(self, node: ast.stmt, name: str) -> Iterator[tuple[str, int, int]]:
        word = re.compile(rb"(?<=[\s,])%b(?![\w\x80-\xff])" % name.encode())
        if found := word.search(self.lines[node.lineno - 1], node.col_offset):
            yield name, node.lineno, found.start()

    def respell(self, old: str, new: str, chosen: Collection[int]) -> None:
        """Spell the chosen mentions `new` and the others `old`, and keep every other byte of the file."""
        lines = list(self.lines)
        for number, m in reversed(list(enumerate(self.mentions(old, new)))):
            line, name = lines[m.line - 1], new if number in chosen else old
            lines[m.line - 1] = line[: m.column] + name.encode() + line[m.column + len(m.name.encode()) :]
        if lines != self.lines:
            data = b"".join(lines).decode().encode(self._encoding)
            # By way of another file, so that a crash cannot leave half of this one.
            with tempfile.NamedTemporaryFile(dir=self.path.parent, delete=False) as draft:
                draft.write(data)
            shutil.copymode(self.path, draft.name)
            os.replace(draft.name, self.path)


def _ending(node: ast.expr | ast.alias, name: str) -> tuple[str, int, int]:
    assert node.end_lineno and node.end_col_offset
    return name, node.end_lineno, node.end_col_offset - len(name.encode())
