"""What a router knows of the rest of the deployment, and which policy it applies to a run."""

import contextlib
import logging
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec

from planbus.router.core.policy import Case, Policy
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Submit
from planbus_schemas.tools import ToolSpec

log = logging.getLogger("planbus.router")

_DAY = 86_400
DEFAULT_RETENTION = 7 * _DAY


@lru_cache(maxsize=64)
def _parse(encoded: bytes) -> Policy:
    return Policy.parse(msgspec.json.decode(encoded))


def _seconds(retention: float | str) -> float:
    return math.inf if isinstance(retention, str) else retention


class Deployment:
    """A *standing* router is a service. A *guest* is hosted by a command or a program that found none.

    Any router may get any run's messages, so they must agree. A namespace has one policy: that of the last
    standing router to start with one. Without it, or among guests, a run may bring its own.
    """

    def __init__(self, bus: Bus, policy: Policy | None, *, guest: bool) -> None:
        self._registry = bus.registry
        # An entry whose policy cannot be read would otherwise stall every run.
        bus.registry.vet = lambda entry: entry.policy is None or Policy.parse(entry.policy, "its policy")
        self.roster = bus.roster()
        self.policy = policy
        self.takes_policies = guest
        self.served_at = self.roster.served_at
        self.only_refused = self.roster.only_refused
        #: Whether this router has had a policy, or has met a router with one.
        self.governed = policy is not None and not guest
        #: Whether its own policy is yet to become the namespace's.
        self.unpublished = self.governed
        self._default = Policy()
        self._stored: tuple[dict[str, Any], Policy] | None = None

    @property
    def pools(self) -> Mapping[str, ToolSpec]:
        return self._registry.pools

    def policy_for(self, submission: Submit, *, accepted: bool) -> Policy:
        guest, shared = self.takes_policies, self._shared_policy()
        # A child run's policy was accepted with its parent.
        pinned = accepted or submission.parent is not None
        if submission.policy is not None and (guest or (pinned and shared is None)):
            try:
                return _parse(msgspec.json.encode(submission.policy))
            except BadInput:
                # The core refuses such a submission, with the reason.
                if accepted:
                    raise
        return (self.policy if guest else None) or shared or self.policy or self._default

    def retention_of(self, submission: Submit) -> float:
        policies = [self._keeper()]
        if submission.policy is not None:
            with contextlib.suppress(BadInput):
                policies.insert(0, _parse(msgspec.json.encode(submission.policy)))
        given = (policy.setting("retention", Case(submission.principal))[0] for policy in policies)
        return _seconds(next(filter(None, given), DEFAULT_RETENTION))

    def shortest_retention(self) -> float:
        """No run that has ended since then is looked at."""
        keeper, own = self._keeper(), self.policy or self._default
        given = (each.retention for each in (*keeper.rules, own, *own.rules))
        return min(map(_seconds, [keeper.retention or DEFAULT_RETENTION, *filter(None, given)]))

    def grace(self) -> float:
        """How long a tombstone outlasts its run, and the last time at which one of its calls may start."""
        return min(self.shortest_retention(), _DAY)

    def _keeper(self) -> Policy:
        """A deletion is for good, so the last stored policy counts even where it binds nothing else.

        A guest's is for its own runs only. A standing router's counts before it is stored, which takes room.
        """
        if self.unpublished and self.policy:
            return self.policy
        data = self._registry.policy
        return self._default if data is None else _parse(msgspec.json.encode(data))

    def _shared_policy(self) -> Policy | None:
        data = self._registry.policy
        if data is None or not (self.governed or (self.takes_policies and self._registry.policy_lasts)):
            return None
        if self._stored is None or self._stored[0] is not data:
            if not self.takes_policies and data != (self.policy.as_data() if self.policy else {}):
                log.warning(
                    "Applying the policy of another router: the last to start with one sets it for all."
                )
            self._stored = data, Policy.parse(data, "the namespace's policy")
        return self._stored[1]
