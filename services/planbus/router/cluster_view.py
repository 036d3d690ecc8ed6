"""What a router knows of the rest of the deployment: its pools, who serves them, and its policies."""

import contextlib
import math
from functools import lru_cache

import msgspec

from planbus.policy.policy import Policy
from planbus.policy.rule import RuleInput
from planbus.policy.select import PolicyData, Stored, retention_order, select
from planbus.policy.store import DEFAULT_RETENTION, submission_refusal
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Submit
from planbus_schemas.stored import PolicyVersion

MAX_GRACE = 86_400
_MAX_PARSED = 256


@lru_cache(maxsize=_MAX_PARSED)
def _parse(encoded: bytes) -> Policy:
    return Policy.parse(msgspec.json.decode(encoded))


def _seconds(retention: float | str) -> float:
    return math.inf if isinstance(retention, str) else retention


class ClusterView:
    """Any router may get any run's messages, so none has a policy of its own: all use the stored ones."""

    def __init__(self, bus: Bus, *, expected: Policy | None = None) -> None:
        """`expected` is a policy that runs are known to bring. It only makes retention scan sooner."""
        self._bus = bus
        self._registry = bus.registry
        # An entry whose policy cannot be read would otherwise stall every run.
        bus.registry.validate = lambda entry: entry.policy is None or Policy.parse(entry.policy, "its policy")
        self.pools = bus.registry.pools
        self.roster = bus.roster()
        self.served_at = self.roster.served_at
        self.paused_at = bus.registry.paused_at
        self.only_refused = self.roster.only_refused
        #: The policy about to become the namespace's. Its retention may have to free storage for it first.
        self.pending: PolicyData | None = None
        self._expected = expected
        # Keyed by `id(data)`, so that a turn encodes nothing. Each entry keeps its data alive.
        self._parsed: dict[int, tuple[PolicyData, Policy]] = {}
        self._shortest: tuple[Stored, float] | None = None

    def policy_refusal(self, submission: Submit) -> str | None:
        return submission_refusal(self._bus, submission)

    def policy_for(self, submission: Submit, *, accepted: bool) -> Policy:
        try:
            if accepted or submission.parent or not self.policy_refusal(submission):
                return self._policy(select(self._registry.policies, submission).policy)
        except BadInput:
            if accepted:
                raise
        # The core refuses such a submission, with the reason.
        return self.policy_for(msgspec.structs.replace(submission, policy=None), accepted=True)

    def retention_of(self, submission: Submit) -> float:
        """In seconds. A stored policy cannot shorten the retention that the run's own policy asks for."""
        own = self._retention([submission.policy or {}], submission)
        return max(
            self._retention(retention_order(self._stored(), submission), submission) or DEFAULT_RETENTION, own
        )

    def earlier_retention(self, submission: Submit, started_at: float) -> float:
        """The retention of a run that started before its app's policy changed owner, or else 0."""
        stored = self._registry.policies.get(submission.app)
        owner = stored.owner if stored else None
        return _seconds(owner.earlier_retention) if owner and started_at < owner.since else 0

    def shortest_retention(self) -> float:
        """Over all policies. Retention skips the runs that ended more recently than this."""
        if self._shortest is None or self._shortest[0] != self._stored():
            # Cached: this is called twice a second, and each of a thousand apps may have a policy.
            self._shortest = dict(self._stored()), self._find_shortest()
        return self._shortest[1]

    def _find_shortest(self) -> float:
        policies = [self._policy(each.policy) for each in self._stored().values() if each.policy]
        policies += [self._expected] if self._expected else []
        retentions = (each.retention for policy in policies for each in (policy, *policy.rules))
        return min(map(_seconds, [self._shared_retention(), *filter(None, retentions)]))

    def grace(self) -> float:
        """How long a tombstone is kept after the deletion, and after the run's last call could start."""
        return min(self.shortest_retention(), MAX_GRACE)

    def _shared_retention(self) -> float | str:
        shared = self._stored().get(None)
        return self._policy((shared and shared.policy) or {}).retention or DEFAULT_RETENTION

    def _retention(self, policies: list[PolicyData], submission: Submit) -> float:
        """The retention in the first policy that sets one, or 0."""
        for data in policies:
            with contextlib.suppress(BadInput):
                if retention := self._policy(data).setting("retention", RuleInput(submission.principal))[0]:
                    return _seconds(retention)
        return 0

    def _stored(self) -> Stored:
        if self.pending is None:
            return self._registry.policies
        return self._registry.policies | {None: PolicyVersion(policy=self.pending, lasts=True)}

    def _policy(self, data: PolicyData) -> Policy:
        if not data:
            return _parse(b"{}")
        if id(data) not in self._parsed:
            if len(self._parsed) >= _MAX_PARSED + len(self._registry.policies):
                self._parsed.clear()
            self._parsed[id(data)] = data, _parse(msgspec.json.encode(data))
        return self._parsed[id(data)][1]
