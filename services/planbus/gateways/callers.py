"""What a caller's identity makes of what it asks for: its name, its principal, its ids and its plans."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from planbus.client.filters import RunFilter
from planbus.common.json_values import compact
from planbus.common.text import listing, preview
from planbus.policy.key_acl import checked_world
from planbus.runs.world_keys import covers, may_use
from planbus_bus.access.identity import Identity
from planbus_schemas.errors import NotGranted, Overloaded, PlanbusError, Unreachable
from planbus_schemas.messages import WorldKeys
from planbus_schemas.names import principal_value
from planbus_schemas.plans import Plan
from planbus_schemas.tools import pool_of, tool_of

#: The key of a request's `Caller` in its ASGI scope.
CALLER = "planbus.caller"


@dataclass
class Caller:
    """The sender of one request."""

    identity: Identity
    #: Set if its token expires or is revoked before the request ends.
    lapsed: bool = False

    @classmethod
    def unnamed(cls, principal: Mapping[str, Any] | None = None) -> "Caller":
        """One that may do everything, in any name: the operator, with their token or without."""
        return cls(Identity(name=None, roles=("admin",), principal=dict(principal or {})))

    def signer(self, stated: str | None, default: str = "console") -> str:
        """The name that is recorded with what it does."""
        if (name := self.identity.name) is None:
            return stated or default
        if stated not in (None, name):
            raise NotGranted(
                f"This token is {preview(name)}'s, so `by` cannot be {preview(stated)}. Leave it out."
            )
        return name

    def principal(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        own = self.identity.principal
        if self.identity.name is None:
            return dict(stated or own)
        if any(key not in own or principal_value(stated, key) != principal_value(own, key) for key in stated):
            raise NotGranted(
                f"This token's principal is {compact(own)}, and no other. Leave `principal` out."
            )
        return dict(own)

    def keys(self, stated: dict[str, list[str]] | None) -> WorldKeys | None:
        """The shared keys of a run that it starts."""
        if (world := checked_world(stated)) and not covers(self.identity.world, world):
            raise NotGranted("`world` has keys that this token may not use. Narrow it, or leave it out.")
        return world or self.identity.world

    @property
    def id_prefix(self) -> str:
        """Before each id that a tenant chooses, so that it can neither take nor find out another's.

        No tenant has a colon, and the ids that planbus makes have no two in a row.
        """
        return "" if self.identity.tenant is None else f"{self.identity.tenant}::"

    def own_id(self, given: str) -> str:
        return self.id_prefix + given.removeprefix(self.id_prefix)

    def narrowed(self, where: RunFilter) -> RunFilter:
        """To its tenant. The runs that match may still be of apps that it does not reach."""
        if where.app is not None:
            self.require_app(where.app)
        if (tenant := self.identity.tenant) is None:
            return where
        if where.principal.get("tenant", tenant) != tenant:
            raise NotGranted(f"This token reaches only the tenant {preview(tenant)}. Leave `tenant` out.")
        return replace(where, principal={**where.principal, "tenant": tenant})

    def require_app(self, app: str, tools: Iterable[str] | None = None) -> None:
        """`tools` are names or patterns in that app, and may name other apps."""
        for each in app, *(pool_of(app, tool).partition(":")[0] for tool in tools or ()):
            if not self.identity.reaches_app(each):
                own = listing(self.identity.apps or ()) or "none"
                raise NotGranted(f"This token does not reach the app {preview(each)}. Its apps: {own}.")

    def require_plans(self) -> None:
        if self.identity.goals_only:
            raise NotGranted("This token may give goals and messages, but may not write or change a plan.")

    def require_plan(self, app: str, plan: Plan) -> None:
        actions = (each for step in plan.steps for each in (step, step.undo, *step.fallbacks) if each)
        self.require_app(app, map(tool_of, actions))

    def may_use(self, key: str, scope: str | None, *, writing: bool = False) -> bool:
        """A run's own keys go with the run, which the caller must reach.

        They hide the shared ones from its plan, so a token that may not write a plan writes just those it
        is given.
        """
        may_plan = not self.identity.goals_only and not {"client", "admin"}.isdisjoint(self.identity.roles)
        is_open = scope is not None and (may_plan or not writing)
        return is_open or may_use(self.identity.world, key, writing=writing)

    def require_key(self, key: str, scope: str | None, *, writing: bool = False) -> None:
        if not self.may_use(key, scope, writing=writing):
            verb = "write" if writing else "read"
            world = self.identity.world or WorldKeys()
            own = listing(world.write if writing else world.read + world.write) or "none"
            raise NotGranted(
                f"This token may not {verb} the key {preview(key)}. Keys that it may {verb}: {own}."
            )

    def told(self, error: Exception) -> str:
        """The message of an error. One about the deployment counts other tenants' work, and names servers."""
        if self.identity.confined and isinstance(error, Overloaded):
            return "The deployment takes no more for now. Nothing was stored. Try again later."
        if self.identity.confined and isinstance(error, Unreachable) and not isinstance(error, NotTaken):
            return "The deployment has not answered in time. A write may still take effect, so repeat it."
        return str(error)


class Unauthorized(PlanbusError):
    """A request has no token that is valid."""


class NotTaken(Unreachable):
    """No run has taken the caller's message yet. The error is only about that message."""
