"""Adds up the runs' entries, by the groups of runs that share a budget and by window. No I/O."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

from planbus.common.json_values import digest
from planbus.policy.budgets import Balance, Balances, Cap, Window
from planbus.policy.principals import group_of
from planbus.runs.usage import NO_USE, add_use, least_of, most_of
from planbus_schemas.budgets import RunUsage, Use
from planbus_schemas.names import TENANT

_SECONDS = {"minute": 60, "hour": 3600, "day": 86_400, "week": 7 * 86_400}
# Weeks begin on Monday, and 1970 began on a Thursday.
_FIRST_MONDAY = 4 * 86_400
_RECENT_PRICES = 16
#: A key of the principal and its value, or two empty texts for all runs.
Group = tuple[str, str]


def window_at(window: Window, at: float) -> tuple[float, float]:
    """The start and end of the calendar's window that holds a time, in UTC."""
    if window == "month":
        first = datetime.fromtimestamp(at, UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
        return first.timestamp(), (first + timedelta(days=32)).replace(day=1).timestamp()
    start = at - (at - _FIRST_MONDAY) % _SECONDS[window]
    return round(start), round(start) + _SECONDS[window]


@lru_cache(maxsize=1024)
def _window_of(window: Window, minute: int) -> tuple[float, float]:
    return window_at(window, minute)


@lru_cache(maxsize=64)
def utc_text(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M} UTC"


def group_for(cap: Cap, principal: Mapping[str, Any]) -> Group:
    """Only a tenant is stored by name, so that the ledger holds nothing that an erasure must remove."""
    if cap.per is None:
        return "", ""
    value = group_of(principal, cap.per)
    return cap.per, value if cap.per == TENANT else digest(value)[:24]


def _groups(entry: RunUsage) -> list[Group]:
    return [("", ""), (TENANT, entry.tenant), *entry.groups.items()]


@dataclass(slots=True)
class _Total:
    used: Use = field(default_factory=Use)
    highest: dict[str, Use] = field(default_factory=dict)
    lowest: dict[str, Use] = field(default_factory=dict)

    def learn(self, prices: Mapping[str, Use]) -> None:
        for pool, price in prices.items():
            high, low = self.highest.setdefault(pool, price), self.lowest.setdefault(pool, price)
            if price.usd > high.usd or price.tokens > high.tokens:
                self.highest[pool] = most_of(price, high)
            if price.usd < low.usd or price.tokens < low.tokens:
                self.lowest[pool] = least_of(price, low)


class Ledger:
    def __init__(self, windows: Iterable[Window]) -> None:
        self.windows = frozenset(windows)
        #: By the run's nonce.
        self.entries: dict[str, RunUsage] = {}
        self._totals: dict[tuple[Group, Window, float], _Total] = defaultdict(_Total)
        self._reserved: dict[Group, Use] = {}
        self._probing: dict[Group, set[str]] = {}
        self._prices: dict[str, deque[Use]] = defaultdict(lambda: deque(maxlen=_RECENT_PRICES))
        self._highest: dict[str, Use] = {}
        self._repriced: set[str] = set()

    def put(self, nonce: str, entry: RunUsage) -> None:
        if old := self.entries.get(nonce):
            self._count(nonce, old, -1)
        self.entries[nonce] = entry
        self._count(nonce, entry, 1)
        for pool, price in entry.prices.items():
            if old is None or old.prices.get(pool) != price:
                self._prices[pool].append(price)
                self._repriced.add(pool)

    def _count(self, nonce: str, entry: RunUsage, sign: int) -> None:
        starts = [(each, w, _window_of(w, each.at)[0]) for each in entry.spending for w in self.windows]
        for group in _groups(entry):
            for each, window, start in starts:
                total = self._totals[group, window, start]
                total.used = add_use(total.used, each.used, sign)
                if each is entry.spending[-1]:
                    total.learn(entry.prices)
            if entry.reserved != NO_USE:
                self._reserved[group] = add_use(self._reserved.get(group, Use()), entry.reserved, sign)
            if entry.probes:
                probing = self._probing.setdefault(group, set())
                (probing.add if sign > 0 else probing.discard)(nonce)

    def forget_before(self, at: float) -> None:
        """An entry that is written again later has nothing more to add to the windows that have ended."""
        self.entries = {nonce: each for nonce, each in self.entries.items() if each.at >= at or each.run_id}
        self._totals = defaultdict(_Total, {key: each for key, each in self._totals.items() if key[2] >= at})
        self._reserved = {group: use for group, use in self._reserved.items() if use != Use()}
        self._probing = {group: nonces for group, nonces in self._probing.items() if nonces}

    def balances(self, caps: Sequence[Cap], principal: Mapping[str, Any], nonce: str, now: float) -> Balances:
        """For the run with this nonce, whose own entry is left out."""
        while self._repriced:
            pool = self._repriced.pop()
            self._highest[pool] = most_of(*self._prices[pool])
        each = [self.balance(cap, group_for(cap, principal), now, nonce) for cap in caps]
        return Balances(tuple(each), self._highest)

    def balance(self, cap: Cap, group: Group, now: float, nonce: str = "") -> Balance:
        start, end = _window_of(cap.window, int(now - now % 60))
        total = self._totals.get((group, cap.window, start)) or _Total()
        used, reserved = total.used, self._reserved.get(group, NO_USE)
        if (own := self.entries.get(nonce)) and group in _groups(own):
            if own.reserved != NO_USE:
                reserved = add_use(reserved, own.reserved, -1)
            for each in own.spending:
                used = add_use(used, each.used, -1) if start <= each.at < end else used
        probes: dict[str, float] = {}
        for other in self._probing.get(group, ()):
            for pool, at in self.entries[other].probes.items() if other != nonce else ():
                probes[pool] = max(at, probes.get(pool, at))
                # A probe reserved nothing, but another call may have found its price since.
                reserved = add_use(reserved, total.highest.get(pool, NO_USE))
        unit = cap.unit
        return Balance(
            cap,
            start,
            utc_text(end),
            getattr(used, unit),
            getattr(reserved, unit),
            total.highest,
            total.lowest,
            probes,
        )
