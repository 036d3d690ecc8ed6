"""`tokens create`, `list` and `revoke`."""

import time

import msgspec

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.render.pages import emit_listing
from planbus.cli.values import pairs, text_of
from planbus.client.names import user_name
from planbus.common.text import listing, preview, suggest
from planbus.insight import display
from planbus.policy.key_acl import checked_world
from planbus_bus.access.identity import CALLER_ROLES, Identity, named_identity
from planbus_bus.bus import Bus
from planbus_bus.stores.tokens import Token, is_token
from planbus_schemas.errors import BadInput

_MAX_DAYS = 3650
# It is read for every request, and its principal and keys go with every call.
_MAX_BYTES = 16 << 10


def identity_of(
    name: str,
    *,
    roles: list[str],
    tenant: str | None,
    apps: list[str] | None,
    goals_only: bool,
    read: list[str] | None,
    write: list[str] | None,
    principal: list[str] | None,
    days: float,
) -> Identity:
    for role in roles:
        if role not in CALLER_ROLES:
            fix = suggest(role, CALLER_ROLES) or f" Use {', '.join(CALLER_ROLES)}."
            raise BadInput(f"A token cannot have the role {preview(role)}.{fix}")
    if "webhook" in roles and not write:
        raise BadInput("The role webhook only writes facts. Name their keys, as in --write 'payments/*'.")
    if write and {"webhook", "client", "admin"}.isdisjoint(roles):
        raise BadInput("--write needs the role webhook, client or admin. To only read keys, use --read.")
    if not 0 < days <= _MAX_DAYS:
        raise BadInput(f"--days is {days:g}. Give a number above 0, and up to {_MAX_DAYS}.")
    keys = checked_world({"read": [*map(text_of, read or ())], "write": [*map(text_of, write or ())]})
    identity = named_identity(
        text_of(name),
        tuple(role for role in CALLER_ROLES if role in roles),
        time.time() + days * 86_400,
        tenant=tenant,
        apps=tuple(apps) if apps else None,
        goals_only=goals_only,
        world=keys if read or write else None,
        entries=pairs("--principal", principal or []),
    )
    if (size := len(msgspec.json.encode(identity))) > _MAX_BYTES:
        raise BadInput(f"That token would have {size:,} bytes, and the most is {_MAX_BYTES:,}. Give it less.")
    return identity


def create(server: ConnectionOptions, identity: Identity, by: str | None, *, json: bool) -> None:
    secret, token = server.execute(lambda bus: bus.tokens.create(identity, user_name(by and text_of(by))))
    reach = _reach(identity)
    output.note(f"Token {token.id} is {identity.name}'s until {_expiry(identity)}, and reaches {reach}.")
    output.emit_result({"token": secret, **msgspec.to_builtins(token)}, secret, json=json)


async def _tokens(bus: Bus, tenant: str | None) -> dict[str, Token]:
    tokens = await bus.tokens.all()
    return {hashed: token for hashed, token in tokens.items() if tenant in (None, token.identity.tenant)}


def show(server: ConnectionOptions, tenant: str | None, *, json: bool) -> None:
    tokens = list(server.execute(lambda bus: _tokens(bus, tenant)).values())
    rows = (
        [token.id, it.name or "", ",".join(it.roles), _expiry(it), _reach(it)]
        for token in tokens
        if (it := token.identity)
    )
    empty = "There are no tokens. Make one with `planbus tokens create NAME --role ROLE`."
    emit_listing(tokens, ["ID", "NAME", "ROLES", "EXPIRES", "REACHES"], rows, empty, json=json)


def revoke(server: ConnectionOptions, which: str, tenant: str | None, *, json: bool) -> None:
    async def main(bus: Bus) -> list[Token]:
        await bus.tokens.require_rights()
        tokens, wanted = await _tokens(bus, tenant), text_of(which)
        # Whoever finds a leaked token has only the token itself.
        if is_token(wanted):
            wanted = leaked.id if (leaked := await bus.tokens.find(wanted)) else "that"
        found = {hashed: it for hashed, it in tokens.items() if wanted in (it.id, it.identity.name)}
        if not found:
            raise BadInput(f"No token has {preview(wanted)} as its name or id. See `planbus tokens list`.")
        if len(tenants := {it.identity.tenant or "no tenant" for it in found.values()}) > 1:
            raise BadInput(
                f"{preview(wanted)} has tokens of {listing(sorted(tenants))}. Add --tenant, or give an id. "
                "Nothing was revoked."
            )
        for hashed in found:
            await bus.tokens.revoke(hashed)
        return list(found.values())

    revoked = server.execute(main)
    text = f"Revoked {display.counted(len(revoked), 'token')} of {revoked[0].identity.name}."
    output.emit_result(revoked, text, json=json)


def _expiry(identity: Identity) -> str:
    at = identity.expires_at or 0
    return output.local_time(at) + " (expired)" * (at <= time.time())


def _reach(identity: Identity) -> str:
    world = identity.world
    parts = [
        "every tenant" if identity.tenant is None else f"tenant {identity.tenant}",
        "every app" if identity.apps is None else f"only {' '.join(identity.apps)}",
        "goals only" * identity.goals_only,
        "every key" if world is None else "" if world.read or world.write else "no shared key",
        f"reads {' '.join(world.read)}" if world and world.read else "",
        f"writes {' '.join(world.write)}" if world and world.write else "",
    ]
    return ", ".join(filter(None, parts))
