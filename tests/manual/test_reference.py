"""The reference lists all that the code has, and the diagrams are the router's tables."""

import ast

import pytest

from manual import diagrams
from manual.pages import ROOT, names, rows
from planbus.policy import grant
from planbus_schemas.codes import LAYERS, Reason, RunStatus, StepStatus
from planbus_schemas.outcomes import Question
from planbus_schemas.plans import Plan, Step


def listed(page, heading):
    return [name for row in rows(f"docs/{page}", f"## {heading}") for name in names(row[0])]


def test_every_code_is_listed_with_its_layer():
    assert {code.strip("`"): layer for code, layer, _ in rows("docs/codes.md", "## Error codes")} == LAYERS


@pytest.mark.parametrize(
    ("heading", "enum"), [("Run statuses", RunStatus), ("Step statuses", StepStatus), ("Reasons", Reason)]
)
def test_every_status_and_reason_is_listed(heading, enum):
    assert listed("codes.md", heading) == list(enum)


@pytest.mark.parametrize(
    ("page", "heading", "struct"),
    [
        ("plans.md", "Fields of a plan", Plan),
        ("plans.md", "Fields of a step", Step),
        ("approvals.md", "Approve as a program", Question),
    ],
)
def test_every_field_is_listed(page, heading, struct):
    assert sorted(listed(page, heading)) == sorted(struct.__struct_fields__)


def test_every_key_of_a_grant_is_listed():
    keys = {f"`tools.NAME.{key}`" for key in grant._Entry.model_fields}
    keys |= {f"`world.{key}`" for key in grant._World.model_fields}
    assert grant.GrantFile.model_fields.keys() == {"tools", "world"}
    assert keys <= {row[0] for row in rows("docs/policy.md", "## Grants")}


def test_every_kind_of_problem_is_listed():
    """A kind is the first argument of `Problem` or `report.add`, or leads a pair in `arguments.py`."""
    kinds = set()
    for path in (ROOT / "services").rglob("*.py"):
        if "Problem(" not in (text := path.read_text()) and path.parent.name != "plans":
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("Problem", "report.add")):
                first = node.args[:1]
            elif isinstance(node, ast.Tuple) and path.name == "arguments.py" and len(node.elts) == 2:
                first = node.elts[:1]
            else:
                continue
            constants = [part for each in first for part in ast.walk(each) if isinstance(part, ast.Constant)]
            kinds |= {part.value for part in constants if isinstance(part.value, str)}
    assert set(listed("codes.md", "Problems of a plan")) == kinds


def test_the_state_diagrams_are_not_stale():
    page = diagrams.PAGE.read_text()
    assert page == diagrams.redrawn(page), "run `make diagrams`"
