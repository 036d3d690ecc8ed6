"""Who a caller of the HTTP API, the console, MCP or A2A is, and what it may reach. Pure."""

import re
from collections.abc import Mapping
from typing import Any, Literal, get_args

from msgspec import Struct

from planbus_schemas.errors import BadInput
from planbus_schemas.messages import WorldKeys
from planbus_schemas.names import TENANT, USER, checked, principal_value

CallerRole = Literal["observer", "client", "approver", "admin", "webhook"]
CALLER_ROLES: tuple[CallerRole, ...] = get_args(CallerRole)

_MAX_NAME_LENGTH = 200
# A tenant goes into ids and into patterns of keys, where ":", "/" or "*" would reach into another's.
_VALID_TENANT = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}")


class Identity(Struct, frozen=True, kw_only=True):
    """Where `tenant`, `apps` or `world` is null, it is not confined in that way."""

    #: Null for the operator's token, whose holder says who is acting.
    name: str | None
    roles: tuple[CallerRole, ...]
    tenant: str | None = None
    apps: tuple[str, ...] | None = None
    goals_only: bool = False
    world: WorldKeys | None = None
    #: The principal of every run that it starts.
    principal: dict[str, Any] = {}
    expires_at: float | None = None

    @property
    def confined(self) -> bool:
        """Whether some runs are out of its reach."""
        return self.tenant is not None or self.apps is not None

    def reaches_app(self, app: str) -> bool:
        return self.apps is None or app in self.apps

    def reaches(self, app: str, principal: Mapping[str, Any]) -> bool:
        return self.reaches_app(app) and self.tenant in (None, principal_value(principal, TENANT))


def named_identity(
    name: str,
    roles: tuple[CallerRole, ...],
    expires_at: float,
    *,
    tenant: str | None = None,
    apps: tuple[str, ...] | None = None,
    goals_only: bool = False,
    world: WorldKeys | None = None,
    entries: Mapping[str, Any] | None = None,
) -> Identity:
    """`entries` join the tenant and the name in its principal. A tenant has no keys but those of `world`."""
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise BadInput(
            f"{name!r:.100} cannot be a name: use 1 to {_MAX_NAME_LENGTH} printable characters, "
            "with no space at either end."
        )
    if tenant is not None and not _VALID_TENANT.fullmatch(tenant):
        raise BadInput(
            f"{tenant!r:.100} cannot be a tenant: use 1 to 64 letters, digits, '.', '@', '-' or '_'."
        )
    if (entries := dict(entries or {})).keys() & {TENANT, USER}:
        raise BadInput("The principal's `tenant` and `user` are the tenant and the name. Leave them out.")
    return Identity(
        name=name,
        roles=tuple(role for role in CALLER_ROLES if role in roles),
        tenant=tenant,
        apps=None if apps is None else tuple(checked("app name", app) for app in apps),
        goals_only=goals_only,
        world=WorldKeys() if world is None and tenant is not None else world,
        principal=({} if tenant is None else {TENANT: tenant}) | {USER: name} | entries,
        expires_at=expires_at,
    )
