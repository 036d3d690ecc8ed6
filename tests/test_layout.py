"""What the import-linter contracts in pyproject.toml cannot say."""

import tomllib
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]


def test_the_contract_gives_every_package_a_place_and_has_no_waiver():
    graph = grimp.build_graph("planbus", "planbus_bus", cache_dir=None)
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    [layers] = [contract["layers"] for contract in contracts if contract["type"] == "layers"]
    placed = {name for layer in layers for name in layer.split(" | ")}
    assert placed == {*graph.find_children("planbus"), *graph.find_children("planbus_bus"), "planbus_schemas"}
    assert not any("ignore_imports" in contract for contract in contracts)


def test_no_module_lies_loose_in_planbus():
    assert {path.stem for path in (ROOT / "services/planbus").glob("*.py")} == {"__init__", "__main__"}
