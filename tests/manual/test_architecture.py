"""docs/architecture.md names the modules that exist, in the order that the import contract enforces."""

import re
import tomllib

from manual.pages import ROOT, rows, text_of

PAGE = "docs/architecture.md"


def test_every_module_path_exists():
    paths = set(re.findall(r"`(\w+/[\w/*]+\.py)`", text_of(PAGE)))
    assert "router/core/decide.py" in paths

    def exists(path):
        folder = "bus" if path.startswith("planbus_bus/") else "services/planbus"
        return any((ROOT / folder).glob(path))

    assert [path for path in paths if not exists(path)] == []


def test_the_table_of_packages_is_the_import_contract():
    def packages(cell):
        first, *siblings = re.findall(r"`([\w.]+)`", cell)
        return " | ".join([first, *(f"{first.rpartition('.')[0]}.{name}" for name in siblings)])

    contracts = tomllib.loads(text_of("pyproject.toml"))["tool"]["importlinter"]["contracts"]
    (layers,) = (contract["layers"] for contract in contracts if contract["type"] == "layers")
    listed = [packages(cell) for cell, _ in rows(PAGE, "## Packages")]
    assert [*listed, "planbus.__main__"] == layers[::-1]
