"""The problems that currently keep this process from working, for the log and for /readyz."""

import logging
import math
import time
from collections.abc import Hashable

log = logging.getLogger("planbus.bus")

_REPEAT_SECONDS = 60.0


class Problems:
    """Every retry loop reports its cause here, so that no retrying is silent."""

    def __init__(self) -> None:
        #: By key, the text and when it expires. It is replaced on each change, since another thread reads it.
        self._open: dict[Hashable, tuple[str, float]] = {}
        self._logged: dict[str, float] = {}

    def report(self, key: Hashable, text: str, *, seconds: float = math.inf) -> None:
        """The problem lasts until `clear`, or for `seconds`. The same text is logged once a minute."""
        now = time.monotonic()
        self._open = {k: v for k, v in self._open.items() if v[1] > now} | {key: (text, now + seconds)}
        self._logged = {each: at for each, at in self._logged.items() if at > now - _REPEAT_SECONDS}
        if text not in self._logged:
            self._logged[text] = now
            log.warning("%s", text)

    def clear(self, key: Hashable) -> None:
        if key in self._open:
            self._open = {k: v for k, v in self._open.items() if k != key}

    def current(self) -> list[str]:
        """Each text once, oldest first."""
        now = time.monotonic()
        return list(dict.fromkeys(text for text, until in self._open.values() if until > now))
