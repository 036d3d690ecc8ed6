"""The time of a log line."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

from typing_extensions import TypedDict

_MONTHS = b"Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
_MONTH_NUMBERS = {name: number for number, name in enumerate(_MONTHS.split(b"|"), 1)}
_DATES = [
    re.compile(pattern.replace(b"MONTHS", _MONTHS))
    for pattern in (
        rb"(?P<year>(?:19|20)\d\d)[-/](?P<month>\d\d)[-/](?P<day>\d\d)(?:T| {1,2})",  # ISO, nginx, NATS
        rb"(?P<day>\d\d?)[-/ ](?P<month>MONTHS)[-/ ](?P<year>(?:19|20)\d\d)[: ]",  # Apache access
        rb"(?P<month>MONTHS) {1,2}(?P<day>\d\d?) ",  # syslog, Apache error
    )
]
_STAMP = re.compile(
    rb"(?<!\d)(?P<minute>(?:%b)\d\d?:\d\d):(?P<second>[0-6]\d(?:[.,]\d{1,9})?)"
    rb"(?: ?(?P<zone>[+-](?:0\d|1[0-4])(?::?(?:00|30|45))?|Z|UTC|GMT)\b)?"
    rb"(?: (?P<year>(?:19|20)\d\d)(?![^\]\s]))?"
    % b"|".join(re.sub(rb"\?P<\w+>", b"?:", date.pattern) for date in _DATES)
)
_TIME_OF_DAY = re.compile(rb":\d\d:\d\d")
_JSON_KEY = re.compile(
    rb'"(?:@?timestamp|_?time|ts|@?t|\$?date|datetime|asctime|time_?stamp|time_local|time_iso8601'
    rb'|timeMillis|__REALTIME_TIMESTAMP)"\s*:\s*"?',
    re.IGNORECASE,
)
_EPOCH = re.compile(rb"\d{1,19}(?:\.\d+)?(?:[eE]\+?\d\d?)?")
# A date further into a line is part of the message.
_WITHIN = 160


class Clock(TypedDict):
    """What fills the gaps in a file's timestamps."""

    zone: str
    """The zone of times that name none."""
    latest: float
    """A date with no year gets the last year that puts it before this time."""


def zone_named(name: str) -> tzinfo:
    try:
        # UTC must work on a machine with no zone database.
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise OSError(f"there is no time zone {name!r}. Use a name such as UTC or Europe/Berlin") from None


class Stamps:
    """Reads one file's timestamps as seconds since 1970. `assumed` says what they lacked: zone, year."""

    def __init__(self, clock: Clock) -> None:
        self.assumed: set[str] = set()
        self._zone = zone_named(clock["zone"])
        self._latest = clock["latest"]
        self._minutes: dict[tuple[bytes, ...], float | None] = {}

    def time_of(self, line: bytes) -> float | None:
        if stamp := _STAMP.match(line):
            return self._parse(stamp)
        if line.startswith(b"{") and (time := self._from_json(line)) is not None:
            return time
        # Finding the colons first is far quicker than trying each format at each position.
        if colons := _TIME_OF_DAY.search(line, 0, _WITHIN):
            stamp = _STAMP.search(line, max(0, colons.start() - 16), _WITHIN + 32)
        return self._parse(stamp) if stamp else None

    def _from_json(self, line: bytes) -> float | None:
        nested = None
        for key in _JSON_KEY.finditer(line):
            at = key.end()
            stamp = _STAMP.match(line, at)
            time = self._parse(stamp) if stamp else _from_epoch(line, at)
            if time is not None and line.count(b"{", 0, at) - line.count(b"}", 0, at) == 1:
                return time
            nested = nested or time
        return nested

    def _parse(self, stamp: re.Match[bytes]) -> float | None:
        minute, second, zone, year = stamp.groups(b"")
        key = (minute, zone, year)
        if key not in self._minutes:
            if len(self._minutes) > 1000:
                self._minutes.clear()
            self._minutes[key] = self._start_of(minute, zone, year)
        start = self._minutes[key]
        return None if start is None else start + float(second.replace(b",", b"."))

    def _start_of(self, text: bytes, zone: bytes, year: bytes) -> float | None:
        date = next(found for pattern in _DATES if (found := pattern.match(text)))
        month = _MONTH_NUMBERS.get(date["month"]) or int(date["month"])
        hour, minute = map(int, text[date.end() :].split(b":"))
        year = date.groupdict().get("year", year)
        # The last 29 February may be eight years back.
        last = int(year) if year else datetime.fromtimestamp(self._latest, UTC).year + 1
        for candidate in range(last, last - (1 if year else 10), -1):
            try:
                start = datetime(candidate, month, int(date["day"]), hour, minute, tzinfo=self._offset(zone))
            except ValueError:
                continue
            if year or start.timestamp() <= self._latest:
                self.assumed.update(name for name, given in (("zone", zone), ("year", year)) if not given)
                return start.timestamp()
        return None

    def _offset(self, zone: bytes) -> tzinfo:
        if not zone:
            return self._zone
        if zone.isalpha():
            return UTC
        offset = timedelta(hours=int(zone[1:3]), minutes=int(zone[3:].lstrip(b":") or 0))
        return timezone(-offset if zone.startswith(b"-") else offset)


def _from_epoch(line: bytes, at: int) -> float | None:
    """Seconds down to nanoseconds, told apart by size. Outside 2001 to 2096 it is some other number."""
    number = _EPOCH.match(line, at)
    if number:
        for unit in (1, 1e3, 1e6, 1e9):
            if 1e9 <= (time := float(number[0]) / unit) < 4e9:
                return time
    return None
