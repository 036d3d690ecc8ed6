"""Which policy governs a run. Pure, and the same for every router. docs/policy.md shows `TABLE`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from planbus.common.json_values import same
from planbus.runs.private import has_tools
from planbus_schemas.messages import Submit
from planbus_schemas.stored import PolicyVersion

PolicyData = dict[str, Any]
#: By app. The namespace's is under None.
Stored = Mapping[str | None, PolicyVersion]


class Row(NamedTuple):
    name: str
    description: str
    #: Whether a policy from a later row is refused if it differs from this one.
    binding: bool
    find: Callable[[Stored, Submit], PolicyVersion | None]


class Choice(NamedTuple):
    row: str
    policy: PolicyData


_DEFAULT = Choice("default", {})


def _namespace(stored: Stored, run: Submit) -> PolicyVersion | None:
    found = stored.get(None)
    return found if found and (found.version or found.lasts) else None


def _app(stored: Stored, run: Submit) -> PolicyVersion | None:
    return None if _runs_own_code(run, run.app) else stored.get(run.app)


def _own(stored: Stored, run: Submit) -> PolicyVersion | None:
    return None if run.policy is None else PolicyVersion(policy=run.policy)


def _inherited(stored: Stored, run: Submit) -> PolicyVersion | None:
    home = run.parent.home if run.parent else run.app
    for app in run.app, home:
        found = stored.get(app)
        # Many programs keep the app name "default", so a program's policy does not bind a command's file.
        applies = found and (found.lasts if _runs_own_code(run, app) else app != run.app)
        if found and applies and found.policy is not None:
            return found
    return None


def _unowned(stored: Stored, run: Submit) -> PolicyVersion | None:
    return None if _namespace(stored, run) else stored.get(None)


def _runs_own_code(run: Submit, app: str) -> bool:
    private = run.private
    return private is not None and private.app == app and has_tools(private) and not private.adopted


#: The first row that has a policy governs the run, alone. With none, every setting has its default.
TABLE = (
    Row("namespace", "Set by `planbus router --policy` or `planbus policy apply`.", True, _namespace),
    Row(
        "app",
        "Set by `up --app --policy` or `app.serve(policy=…)`. Skipped for a run that `run --app` started.",
        True,
        _app,
    ),
    Row("run", "Given to `run`, `wait` or `fork` with `--policy`. Child runs inherit it.", False, _own),
    Row(
        "inherited",
        "For a child run, the policy of the top run's app. For `run --app`, the one that `up` set.",
        False,
        _inherited,
    ),
    Row(
        "unowned",
        "Stored by an older release, which recorded no owner. It stays until it is replaced or cleared.",
        False,
        _unowned,
    ),
)


def _candidates(stored: Stored, run: Submit, *, lapsed: bool = False) -> Iterator[tuple[Row, PolicyData]]:
    for row in TABLE:
        if (found := row.find(stored, run)) and found.policy is not None and (lapsed or not found.lapsed):
            yield row, found.policy


def select(stored: Stored, run: Submit) -> Choice:
    if not stored and run.policy is None:
        return _DEFAULT
    for row, policy in _candidates(stored, run):
        return Choice(row.name, policy)
    return _DEFAULT


def retention_order(stored: Stored, run: Submit) -> list[PolicyData]:
    """Deletion is final, so if the governing policy sets no retention, the next candidate's applies."""
    return [policy for _, policy in _candidates(stored, run, lapsed=True)]


def refusal(stored: Stored, run: Submit) -> str | None:
    """Why the policy that a run brings cannot govern it."""
    for row, policy in _candidates(stored, run) if run.policy is not None else ():
        if not row.binding or same(policy, run.policy):
            return None
        if row.find is _namespace:
            return (
                "The namespace has a policy, and this one differs. Leave yours out, make it the namespace's "
                "with `planbus policy apply FILE`, or use another --namespace. `planbus policy show` prints "
                "the one in force, and `planbus policy clear` removes it."
            )
        return (
            f'App "{run.app}" has a policy, and this one differs. Leave yours out, or restart the app with '
            f"it. `planbus policy show --to {run.app}` prints the one in force."
        )
    return None


def app_refusal(stored: Stored, app: str, policy: PolicyData) -> str | None:
    """Why an app cannot be served with a policy. Its own earlier one is no obstacle."""
    return refusal({None: stored[None]} if None in stored else {}, Submit(app=app, policy=policy))
