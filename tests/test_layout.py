"""What the import-linter contracts in pyproject.toml cannot say."""

import graphlib
import tomllib
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("planbus", "planbus_bus", "planbus_schemas")


@pytest.fixture(scope="module")
def graph():
    """It has the imports inside functions and under TYPE_CHECKING too."""
    return grimp.build_graph(*PACKAGES, cache_dir=None)


def test_no_modules_import_each_other_in_a_cycle(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > len(PACKAGES)


def test_the_contract_gives_every_package_a_place_and_has_no_waiver(graph):
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    [layers] = [contract["layers"] for contract in contracts if contract["type"] == "layers"]
    placed = {name for layer in layers for name in layer.split(" | ")}
    assert placed == {*graph.find_children("planbus"), *graph.find_children("planbus_bus"), "planbus_schemas"}
    assert not any("ignore_imports" in contract for contract in contracts)


def test_no_module_lies_loose_in_planbus():
    assert {path.stem for path in (ROOT / "services/planbus").glob("*.py")} == {"__init__", "__main__"}
