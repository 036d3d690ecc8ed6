"""A run whose app a command hosts: which pools it sees, and which queue each request goes to."""

from collections.abc import Mapping

import msgspec

from planbus.common.json_values import digest
from planbus_schemas.messages import Host, Submit
from planbus_schemas.tools import FILL, PLANNER, PrivateApp, ToolSpec, private_queue


def host_id(run_id: str) -> str:
    """Derived from the run's id, so that a command which joins the run pulls from the same queues."""
    return digest(run_id)[:16]


def thread_host_id(thread: str) -> str:
    """All of a thread's runs use the same queues. No run's id has a space."""
    return host_id(f"thread {thread}")


def has_tools(private: PrivateApp) -> bool:
    return any(not spec.name.startswith("@") for spec in private.specs)


def _has_model(private: PrivateApp) -> bool:
    return any(spec.name == FILL for spec in private.specs)


def is_private(private: PrivateApp | None, pool: str) -> bool:
    """A command with tools stands for the whole app. One with none uses the services' tools and checks."""
    app, _, name = pool.partition(":")
    if private is None or app != private.app:
        return False
    if name == FILL and _has_model(private):
        return True
    if name in (PLANNER, FILL) and private.shares_planner:
        return False
    # The process that plans also fills arguments.
    wanted = PLANNER if name == FILL else name
    return has_tools(private) or any(spec.name == wanted for spec in private.specs)


def queue_of(private: PrivateApp | None, pool: str) -> str:
    return private_queue(pool, private.id) if private and is_private(private, pool) else pool


def visible_pools(private: PrivateApp | None, registered: Mapping[str, ToolSpec]) -> Mapping[str, ToolSpec]:
    if private is None:
        return registered
    shared = {pool: spec for pool, spec in registered.items() if not is_private(private, pool)}
    return shared | {spec.pool: spec for spec in private.specs if is_private(private, spec.pool)}


def queue_layout(private: PrivateApp) -> object:
    """All that decides which queue a request goes to."""
    pools = has_tools(private) or {spec.name for spec in private.specs}
    return private.id, private.shares_planner, private.shares_planner and _has_model(private), pools


def is_adopted(submission: Submit) -> bool:
    """Whether a command that hosts this run, or a fork of it, took it over from the services."""
    return submission.private is None or submission.private.adopted


def hosted(submission: Submit, run_id: str, host: Host, *, inherited: bool) -> Submit:
    """The submission once a command hosts the run. A run keeps the policy and queues that it already has.

    With `inherited`, it is a child run and takes its parent's queues.
    """
    before, private = submission.private, host.private
    if before and before.app != private.app:
        return submission
    if not inherited:
        queues = (before and before.id) or host_id(run_id)
        private = msgspec.structs.replace(private, id=queues, adopted=is_adopted(submission))
    policy = host.policy if submission.policy is None else submission.policy
    return msgspec.structs.replace(submission, private=private, policy=policy)
