"""Who may use a route. Each route has one of these rules, which is checked before its request is read."""

from typing import NamedTuple

from planbus_bus.access.identity import CallerRole, Identity
from planbus_schemas.errors import NotGranted


class Access(NamedTuple):
    """Any one of the roles is enough. With `shared`, the route is about what all tenants and apps share."""

    roles: tuple[CallerRole, ...]
    shared: bool = False

    def require(self, identity: Identity) -> None:
        if set(self.roles).isdisjoint(identity.roles):
            raise NotGranted(
                f"This needs the role {' or '.join(self.roles)}. The token has {', '.join(identity.roles)}."
            )
        if self.shared and identity.confined:
            raise NotGranted(
                "This is about the whole deployment, and the token is confined to a tenant or to some apps."
            )


READER = Access(("observer", "client", "approver", "admin"))
FACT_WRITER = Access(("webhook", "client", "admin"))
CLIENT = Access(("client", "admin"))
APPROVER = Access(("approver", "admin"))
ANSWERER = Access(("client", "approver", "admin"))
ADMIN = Access(("admin",))
DEPLOYMENT_READER = Access(READER.roles, shared=True)
DEPLOYMENT_ADMIN = Access(("admin",), shared=True)
