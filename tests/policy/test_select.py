"""Which policy governs a run, for every mix of stored policies and kinds of run."""

from itertools import product

import pytest

from manual.pages import rows
from planbus.policy.select import TABLE, app_refusal, refusal, retention_order, select
from planbus_schemas.messages import Parent, Submit
from planbus_schemas.stored import PolicyVersion
from planbus_schemas.tools import PrivateApp, ToolSpec

NAMES = [row.name for row in TABLE]
WITH_TOOLS = PrivateApp(app="shop", specs=[ToolSpec(app="shop", name="pay")])
ONLY_A_MODEL = PrivateApp(app="shop", specs=[ToolSpec(app="shop", name="@planner")])


def policy(name):
    return {"allowed_tools": [name]}


def stored(name, **fields):
    return PolicyVersion(policy=policy(name), **{"version": 1} | fields)


def case(present):
    """A child run of "shop" under a run of "desk", with a policy in each of these rows."""
    policies = {"shop": stored("app")} if "app" in present else {}
    policies |= {"desk": stored("inherited")} if "inherited" in present else {}
    policies |= {None: stored("unowned", version=0)} if "unowned" in present else {}
    policies |= {None: stored("namespace")} if "namespace" in present else {}
    parent = Parent(run_id="r", step="s", depth=1, home="desk")
    return policies, Submit(app="shop", parent=parent, policy=policy("run") if "run" in present else None)


def test_the_first_row_with_a_policy_governs_and_only_binding_rows_refuse():
    assert NAMES == ["namespace", "app", "run", "inherited", "unowned"]
    for chosen in product([True, False], repeat=len(NAMES)):
        present = [name for name, there in zip(NAMES, chosen, strict=True) if there]
        wanted = (present[0], policy(present[0])) if present else ("default", {})
        assert select(*case(present)) == wanted
        assert bool(refusal(*case(present))) == ("run" in present and present[0] != "run"), present


def test_the_manual_shows_the_table():
    shown = [[row.name, row.description, "yes" if row.binding else "no"] for row in TABLE]
    assert [list(row) for row in rows("docs/policy.md", "## Which policy governs a run")] == shown


@pytest.mark.parametrize("owner", [None, "shop"])
def test_the_same_policy_is_not_refused(owner):
    assert refusal({owner: stored("a")}, Submit(app="shop", policy=policy("a"))) is None


def test_an_app_is_refused_by_the_namespaces_policy_and_never_by_its_own():
    assert app_refusal({"shop": stored("old", lasts=True)}, "shop", policy("new")) is None
    assert "policy apply" in app_refusal({None: stored("old")}, "shop", policy("new"))
    # What a router service of the first release stored was meant for the namespace.
    assert app_refusal({None: stored("old", version=0, lasts=True)}, "shop", policy("new"))


@pytest.mark.parametrize(
    ("private", "lasts", "own", "row"),
    [
        (WITH_TOOLS, False, None, "default"),
        (WITH_TOOLS, True, None, "inherited"),
        (WITH_TOOLS, True, policy("own"), "run"),
        (ONLY_A_MODEL, False, policy("own"), "app"),
    ],
)
def test_an_apps_policy_binds_a_command_only_while_it_uses_the_apps_tools(private, lasts, own, row):
    run = Submit(app="shop", private=private, policy=own)
    assert select({"shop": stored("app", lasts=lasts)}, run).row == row


def test_cleared_lapsed_and_other_apps_policies_govern_nothing():
    policies = {
        None: PolicyVersion(policy=None, version=2),
        "shop": stored("a", lapsed=True),
        "b": stored("b"),
    }
    assert select(policies, Submit(app="shop")).row == "default"
    assert refusal(policies, Submit(app="shop", policy=policy("own"))) is None
    assert retention_order(policies, Submit(app="shop")) == [policy("a")]
