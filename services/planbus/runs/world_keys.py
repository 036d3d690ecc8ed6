"""A submission's `world`: the shared keys that its run may use. With None it may use them all."""

from collections.abc import Sequence

from planbus.common.key_patterns import matches
from planbus.common.text import preview
from planbus_schemas.messages import WorldKeys

#: Every refusal has these words, by which `explain` tells it from a grant's.
REFUSED = "the run's `world` does not let it"


def may_use(world: WorldKeys | None, key: str, *, writing: bool = False) -> bool:
    """`key` may be a pattern. Only a `*` matches its `*`, so then this holds for all of its keys."""
    if world is None:
        return True
    return any(matches(pattern, key) for pattern in (world.write if writing else world.read + world.write))


def refusal_of(key: str, *, writing: bool = False) -> str:
    """It is the same whether or not the key exists."""
    verb = "write" if writing else "read"
    return f"{REFUSED} {verb} the shared key {preview(key)}"


def covers(wider: WorldKeys | None, narrower: WorldKeys | None) -> bool:
    """Whether `wider` allows all that `narrower` does."""
    narrower = narrower or WorldKeys(write=("*",))
    return all(may_use(wider, each) for each in narrower.read) and all(
        may_use(wider, each, writing=True) for each in narrower.write
    )


def common_keys(worlds: Sequence[WorldKeys]) -> WorldKeys:
    """Those of their patterns that all of them allow. Patterns that only overlap are left out."""
    patterns = sorted({each for world in worlds for each in world.read + world.write})
    write = [each for each in patterns if all(may_use(world, each, writing=True) for world in worlds)]
    read = [each for each in patterns if each not in write and all(may_use(world, each) for world in worlds)]
    return WorldKeys(tuple(read), tuple(write))
