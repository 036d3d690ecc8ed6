"""Stored policies. The current version of each is in the registry, and earlier ones are among the claims."""

import contextlib
import time
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from planbus_bus.stores.claims import Claims
from planbus_bus.stores.registry import Registry, policy_key
from planbus_schemas.errors import PlanbusError
from planbus_schemas.stored import Owner, PolicyVersion

_MAX_TRIES = 100


class Policies:
    """`app` is None for the namespace's policy."""

    def __init__(self, registry: Registry, claims: Claims) -> None:
        self._registry = registry
        self._claims = claims

    async def set(
        self,
        app: str | None,
        policy: dict[str, Any] | None,
        *,
        by: str,
        source: str,
        lasts: bool = True,
        lapsed: bool = False,
        owner: Owner | None = None,
        anew: bool = False,
    ) -> PolicyVersion:
        """Returns the version that has this policy. An unchanged policy adds no version, unless `anew`."""
        registry = self._registry
        wanted = PolicyVersion(policy=policy, by=by, source=source, lasts=lasts, lapsed=lapsed, owner=owner)
        for _ in range(_MAX_TRIES):
            await registry.refresh()
            current, position = registry.policies.get(app), registry.policy_position(app)
            if current and current.version and _content(current) == _content(wanted) and not anew:
                registry.remember_policy(app)
                return current
            await registry.require_policy_rights(app)
            if current:
                # Before it is replaced, so that a crash leaves no gap in the history.
                key = "policy", policy_key(app), str(current.version)
                await self._claims.swap(*key, value=current, version=0)
            number = current.version + 1 if current else 1
            new = msgspec.structs.replace(wanted, version=number, at=time.time())
            await registry.swap_policy(app, new, position)
            # By number, since another writer may have replaced it already, and must not be overwritten.
            if (stored := await self.get(app, number)) and stored.at == new.at:
                registry.remember_policy(app)
                return stored
        raise PlanbusError(f"The policy was changed by others {_MAX_TRIES} times in a row. Try again.")

    async def get(self, app: str | None, number: int | None = None) -> PolicyVersion | None:
        """The current version, or the one with that number."""
        await self._registry.refresh()
        current = self._registry.policies.get(app)
        if current is None or number is None or number == current.version:
            return current
        return await self._earlier(app, number)

    async def history(self, app: str | None) -> AsyncGenerator[PolicyVersion, None]:
        """Newest first."""
        version = await self.get(app)
        while version:
            yield version
            version = await self._earlier(app, version.version - 1)

    async def _earlier(self, app: str | None, number: int) -> PolicyVersion | None:
        _, value = await self._claims.get("policy", policy_key(app), str(number))
        with contextlib.suppress(msgspec.ValidationError):
            if (version := msgspec.convert(value, PolicyVersion)).version == number:
                return version
        return None


def _content(version: PolicyVersion) -> bytes:
    # As JSON, where `true` is not 1.
    return msgspec.json.encode([version.policy, version.lasts, version.lapsed, version.owner], order="sorted")
