"""The operator's description of an issuer of JWTs, and the identity that a JWT's claims give."""

import ipaddress
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from planbus.common.config import StrictModel, parse_strict
from planbus.common.documents import read_document
from planbus.common.text import preview
from planbus_bus.access.identity import CALLER_ROLES, CallerRole, Identity, named_identity
from planbus_schemas.errors import BadInput, NotGranted
from planbus_schemas.messages import WorldKeys

_Text = Annotated[str, Field(min_length=1)]


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def secure_url(url: str) -> str:
    """Whoever can change the keys on their way can sign in as anyone."""
    parts = urlsplit(url)
    if not (parts.hostname and (parts.scheme == "https" or (parts.scheme == "http" and is_loopback(url)))):
        raise ValueError(f"{preview(url)} should be an https URL. Only loopback may be plain http")
    return url


def _not_the_own(entries: dict[str, str]) -> dict[str, str]:
    if entries.keys() & {"tenant", "user"}:
        raise ValueError("`tenant` and `user` come from claims.tenant and claims.name. Leave them out")
    return entries


class Claims(StrictModel):
    """The names of claims. One that the JWT lacks is tried as a path, as in `realm_access.roles`."""

    name: _Text = "sub"
    roles: _Text = "roles"
    tenant: _Text = "tenant"
    apps: _Text | None = None
    principal: Annotated[dict[str, _Text], AfterValidator(_not_the_own)] = Field(default_factory=dict)


class TenantKeys(StrictModel):
    read: list[_Text] = Field(default_factory=list)
    write: list[_Text] = Field(default_factory=list)


class Issuer(StrictModel):
    issuer: Annotated[str, AfterValidator(secure_url)]
    audience: _Text
    claims: Claims = Field(default_factory=Claims)
    #: By the issuer's names for them. Without it, those are planbus's.
    roles: dict[str, list[CallerRole]] | None = None
    #: The issuer's roles whose holders reach every tenant, if their JWT names none.
    all_tenants: list[_Text] = Field(default_factory=list)
    apps: list[_Text] | None = None
    goals_only: bool = False
    world: TenantKeys = Field(default_factory=TenantKeys)

    def identity_of(self, claims: Mapping[str, Any]) -> Identity:
        """The claims have been verified. Raises NotGranted if they allow nothing."""
        held = _words(_claim(claims, self.claims.roles))
        known = {role: [role] for role in CALLER_ROLES} if self.roles is None else self.roles
        if not (roles := tuple(role for name, given in known.items() if name in held for role in given)):
            raise NotGranted(f"The JWT has no role of planbus in its claim {preview(self.claims.roles)}.")
        # Only a claim that is absent can mean every tenant: an empty one is a mistake.
        is_staff = _claim(claims, self.claims.tenant) is None and not held.isdisjoint(self.all_tenants)
        tenant = None if is_staff else _text(claims, self.claims.tenant)
        entries = {key: _claim(claims, name) for key, name in self.claims.principal.items()}
        try:
            return named_identity(
                _text(claims, self.claims.name),
                roles,
                float(claims["exp"]),
                tenant=tenant,
                apps=self._apps(claims),
                goals_only=self.goals_only,
                world=None if tenant is None else self._keys(tenant),
                entries={key: value for key, value in entries.items() if value is not None},
            )
        except BadInput as error:
            raise NotGranted(f"The JWT's claims cannot be used. {error}") from None

    def _apps(self, claims: Mapping[str, Any]) -> tuple[str, ...] | None:
        if self.claims.apps is None:
            return None if self.apps is None else tuple(self.apps)
        named = _words(_claim(claims, self.claims.apps))
        return tuple(sorted(named if self.apps is None else named.intersection(self.apps)))

    def _keys(self, tenant: str) -> WorldKeys:
        patterns = self.world.read, self.world.write
        return WorldKeys(*(tuple(it.replace("{tenant}", tenant) for it in each) for each in patterns))


def load_issuer(file: str) -> Issuer:
    return parse_strict(Issuer, read_document(Path(file), "issuer"), file)


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    if name in claims:
        return claims[name]
    value: Any = claims
    for part in name.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def _text(claims: Mapping[str, Any], name: str) -> str:
    if type(value := _claim(claims, name)) not in (str, int):
        raise NotGranted(f"The JWT needs the claim {preview(name)}, as text or a whole number.")
    return str(value)


def _words(value: Any) -> set[str]:
    """A list, or text with spaces between, as `scope` is."""
    items = value.split() if isinstance(value, str) else value if isinstance(value, list) else []
    return {each for each in items if isinstance(each, str)}
