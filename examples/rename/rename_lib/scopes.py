"""Python's scoping rules: which statements may have given a name its value at some place in a module."""

import ast
from collections import defaultdict
from dataclasses import dataclass, field

from rename_lib.source import DEFINITIONS

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass
class Scope:
    parent: "Scope | None" = None
    is_class: bool = False
    bindings: dict[str, list[ast.AST]] = field(default_factory=lambda: defaultdict(list))
    declared: dict[str, ast.Global | ast.Nonlocal] = field(default_factory=dict)


class Scopes:
    """`spelling` maps names to the ones that they are to be read as."""

    def __init__(self, tree: ast.Module, spelling: dict[str, str]) -> None:
        self.top = Scope()
        self.import_of: dict[ast.AST, ast.Import | ast.ImportFrom] = {}
        self._spelling = spelling
        self._scope_of: dict[ast.AST, Scope] = {}
        pending: list[tuple[ast.AST, Scope]] = [(tree, self.top)]
        while pending:
            pending += reversed(self._visit(*pending.pop()))

    def owner(self, name: str, place: ast.AST) -> Scope:
        scope = start = self._scope_of[place]
        while scope.parent and not isinstance(scope.declared.get(name), ast.Global):
            if name in scope.bindings and (
                not scope.is_class or (scope is start and _is_set(name, place, scope))
            ):
                return scope
            scope = scope.parent
        return self.top

    def _bind(self, name: str, node: ast.AST, scope: Scope) -> None:
        name = self._spelling.get(name, name)
        (self.owner(name, node) if name in scope.declared else scope).bindings[name].append(node)

    def _visit(self, node: ast.AST, scope: Scope) -> list[tuple[ast.AST, Scope]]:
        """Record what a node binds, and return its children, each with the scope that it is evaluated in."""
        self._scope_of[node] = scope
        children = list(ast.iter_child_nodes(node))
        match node:
            case ast.Global() | ast.Nonlocal():
                scope.declared |= {self._spelling.get(name, name): node for name in node.names}
            case ast.Import() | ast.ImportFrom():
                self.import_of |= dict.fromkeys(node.names, node)
            case ast.alias():
                self._bind(node.asname or node.name.partition(".")[0], node, scope)
            case ast.Name(ctx=ast.Store()):
                self._bind(node.id, node, scope)
            case (
                ast.ExceptHandler(name=str(name))
                | ast.MatchAs(name=str(name))
                | ast.MatchStar(name=str(name))
            ):
                self._bind(name, node, scope)
        if isinstance(node, DEFINITIONS):
            self._bind(node.name, node, scope)
        if isinstance(node, (*DEFINITIONS, ast.Lambda)):
            inner = Scope(scope, is_class=isinstance(node, ast.ClassDef))
            if not isinstance(node, ast.ClassDef):
                for parameter in ast.iter_child_nodes(node.args):
                    if isinstance(parameter, ast.arg):
                        self._bind(parameter.arg, parameter, inner)
            body = set(node.body) if isinstance(node.body, list) else {node.body}
            return [(child, inner if child in body else scope) for child in children]
        if isinstance(node, _COMPREHENSIONS):
            inner, first = Scope(scope), node.generators[0]
            rest = [first.target, *first.ifs, *(child for child in children if child is not first)]
            return [(first.iter, scope), *((child, inner) for child in rest)]
        return [(child, scope) for child in children]


def _is_set(name: str, place: ast.AST, scope: Scope) -> bool:
    """Until a class body binds a name, it reads the one outside, as in `total = staticmethod(total)`."""
    if not (isinstance(place, ast.Name) and isinstance(place.ctx, ast.Load)):
        return True
    return any(getattr(node, "lineno", 0) < place.lineno for node in scope.bindings[name])
