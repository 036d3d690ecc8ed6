"""planbus: planners, a router and executor pools over NATS JetStream."""

import ast
from importlib import import_module
from pkgutil import get_data
from typing import Any

# The names in the stub load on first use, so that `planbus --help` does not pay for pydantic and NATS.
_MODULES = {
    name.name: node.module
    for node in ast.parse(get_data(__name__, "__init__.pyi") or b"").body
    if isinstance(node, ast.ImportFrom) and node.module
    for name in node.names
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'planbus' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
