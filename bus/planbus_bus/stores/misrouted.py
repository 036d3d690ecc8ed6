from contextlib import AbstractAsyncContextManager  # SHIM (the whole file)
from typing import Any


def catching_strays(bus: Any) -> AbstractAsyncContextManager[None]:
    return bus.dead_letters.catching_misrouted()  # type: ignore[no-any-return]
