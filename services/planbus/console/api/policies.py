"""The stored policies and their history, as the page shows them."""

import asyncio
import difflib
from itertools import islice

from msgspec import Struct

from planbus.common.documents import yaml_text
from planbus.console.access import DEPLOYMENT_READER
from planbus.console.backend import Backend
from planbus.console.routing import PAGE, NotFound, Position, Routes
from planbus_schemas.names import checked
from planbus_schemas.stored import PolicyVersion

routes = Routes()

_PAGE_SIZE = 20


class PolicyChange(Struct, kw_only=True):
    """A version without its text."""

    version: int
    at: float | None
    by: str
    source: str
    cleared: bool
    lapsed: bool


class ShownPolicy(Struct):
    """`text` is YAML. `changes` are the lines of a unified diff, or null if no earlier version is stored."""

    version: PolicyChange
    text: str
    changes: list[str] | None


class PolicyHistory(Struct, kw_only=True):
    """`apps` have or had a policy of their own. `next` is the `before` of the following page."""

    apps: list[str]
    latest: int | None
    versions: list[PolicyChange]
    next: int | None
    chosen: ShownPolicy | None


def _change_of(it: PolicyVersion) -> PolicyChange:
    return PolicyChange(
        version=it.version, at=it.at, by=it.by, source=it.source, cleared=it.policy is None, lapsed=it.lapsed
    )


def _text_of(version: PolicyVersion) -> str:
    return "" if version.policy is None else yaml_text(version.policy)


def _shown(version: PolicyVersion, earlier: PolicyVersion | None) -> ShownPolicy:
    text, changes = _text_of(version), None
    if earlier:
        lines = difflib.unified_diff(_text_of(earlier).splitlines(), text.splitlines(), lineterm="")
        # The first three lines only name the files and the first hunk.
        changes = list(islice(lines, 3, None))
    return ShownPolicy(_change_of(version), text, changes)


@routes.get(f"{PAGE}/policies", DEPLOYMENT_READER)
async def get_policies(
    backend: Backend, app: str | None = None, version: Position | None = None, before: Position | None = None
) -> PolicyHistory:
    """Get the versions of an app's policy or the namespace's, newest first, and one of them in full."""
    store = backend.bus.policies
    latest = await store.get(None if app is None else checked("app name", app))
    apps = sorted(name for name in backend.bus.registry.policies if name)
    if latest is None:
        return PolicyHistory(apps=apps, latest=None, versions=[], next=None, chosen=None)
    if (chosen := latest if version is None else await store.get(app, version)) is None:
        raise NotFound(f"This policy has no version {version}. Its latest is {latest.version}.")
    newest = latest.version if before is None else min(before - 1, latest.version)
    numbers = range(newest, -1, -1)[: _PAGE_SIZE + 1]
    found = [it for it in await asyncio.gather(*(store.get(app, each) for each in numbers)) if it]
    earlier = await store.get(app, chosen.version - 1)
    return PolicyHistory(
        apps=apps,
        latest=latest.version,
        versions=[_change_of(each) for each in found[:_PAGE_SIZE]],
        next=found[_PAGE_SIZE - 1].version if len(found) > _PAGE_SIZE else None,
        # Writing and comparing a long policy would hold up the other requests.
        chosen=await asyncio.to_thread(_shown, chosen, earlier),
    )
