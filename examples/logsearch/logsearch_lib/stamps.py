"""The time of a log line."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo

from typing_extensions import TypedDict

_MONTHS = b"Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
_MONTH_NUMBERS = {name: number for number, name in enumerate(_MONTHS.split(b"|"), 1)}
_PARTS = {
    b"MONTHS": _MONTHS,
    b"YYYY": rb"(?P<year>(?:19|20)\d\d)",
    b"yy": rb"(?P<year>\d\d)",
    b"MM": rb"(?P<month>\d\d)",
    b"dd": rb"(?P<day>\d\d)",
    b"HH": rb"(?P<hour>\d\d)",
    b"mm": rb"(?P<minute>\d\d)",
    b"ss": rb"(?P<second>[0-6]\d(?:[.,]\d{1,9})?)",
    b"LEVEL": rb"(?:TRACE|DEBUG|INFO|WARN|ERROR|FATAL)",
}


def _compiled(*patterns: bytes) -> list[re.Pattern[bytes]]:
    return [re.compile(re.sub(b"|".join(_PARTS), lambda part: _PARTS[part[0]], each)) for each in patterns]


# These dates are unambiguous, so they may stand anywhere near the start of a line.
_DATES = _compiled(
    rb"YYYY[-/.]?MM[-/.]?dd(?:[T-]| {1,2})",  # ISO, nginx, NATS
    rb"(?P<day>\d\d?)[-/ ](?P<month>MONTHS)[-/ ]YYYY[: ]",  # Apache access, Redis, Tomcat
    rb"(?P<month>MONTHS) {1,2}(?P<day>\d\d?),? YYYY ",  # java.util.logging, Cisco ASA
    rb"(?:YYYY )?(?P<month>MONTHS) {1,2}(?P<day>\d\d?) ",  # syslog, Apache error, Cisco Nexus
)
_STAMP = re.compile(
    rb"(?P<weekday>(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) )?"
    rb"(?<!\d)(?P<minute>(?:%b)\d\d?:\d\d):(?P<second>[0-6]\d(?:[.,]\d{1,9})?)(?: (?P<half>[AP]M)\b)?"
    rb"(?: ?(?P<zone>[+-](?:0\d|1[0-4])(?::?(?:00|30|45))?|Z|UTC|GMT)\b)?"
    # date(1) writes a zone's abbreviation before the year.
    rb"(?:(?(weekday)(?: [A-Z]{2,5})?) (?P<year>(?:19|20)\d\d)(?=[:,]?(?:[\]\s]|$)))?"
    % b"|".join(re.sub(rb"\?P<\w+>", b"?:", date.pattern) for date in _DATES)
)
# The order of these numbers is known only from the layout of the whole line.
_LAYOUTS = _compiled(
    rb"yy/MM/dd HH:mm:ss LEVEL \S+: ",  # Spark, Hadoop's commands
    rb"yyMMdd HHmmss \d+ LEVEL ",  # HDFS
    rb"MM-dd HH:mm:ss +(?:\d+ +\d+ [VDIWEFA] |[VDIWEFA]/)",  # Android
    rb"[IWEF]MMdd HH:mm:ss +\d+ ",  # Kubernetes, glog
)
_TIME_OF_DAY = re.compile(rb":\d\d:\d\d")
_JSON_KEY = re.compile(
    rb'"(?:@?timestamp|_?time|ts|@?t|\$?date|datetime|asctime|time_?stamp|time_local|time_iso8601'
    rb'|timeMillis|__REALTIME_TIMESTAMP)"\s*:\s*"?',
    re.IGNORECASE,
)
_EPOCH = re.compile(rb"\d{1,19}(?:\.\d+)?(?:[eE]\+?\d\d?)?")
# What may stand before a Unix time: a bracket, auditd's header, or a label if the date comes next.
_BEFORE_EPOCH = re.compile(
    rb"\[?(?=\d{10,19}(?:\.\d+)?(?:[\s\],;|]|: |$))"
    rb"|type=\w+ msg=audit\("
    rb"|\S+ (?=\d{10} \d{4}\.\d\d\.\d\d )"
)
# A date further into a line is part of the message.
_WITHIN = 160
_LONGEST_DATE = len("Tue Mar 11, 2025 09")


class Clock(TypedDict):
    """What fills the gaps in a file's timestamps."""

    zone: str
    """The zone of times that name none."""
    latest: float
    """A date with no year gets the last year that puts it before this time."""


class _Minute(NamedTuple):
    year: int | None
    month: int
    day: int
    hour: int
    minute: int
    zone: bytes = b""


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
        if time := self._from_json(line) if line.startswith(b"{") else self._from_start(line):
            return time
        # Finding the colons first is far quicker than trying each format at each position.
        if colons := _TIME_OF_DAY.search(line, 0, _WITHIN):
            stamp = _STAMP.search(line, max(0, colons.start() - _LONGEST_DATE), _WITHIN + 32)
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

    def _from_start(self, line: bytes) -> float | None:
        for layout in _LAYOUTS:
            if stamp := layout.match(line):
                year = stamp.groupdict().get("year")
                month, day, hour, minute = map(int, stamp.group("month", "day", "hour", "minute"))
                start = self._start_of(_Minute(2000 + int(year) if year else None, month, day, hour, minute))
                return None if start is None else start + _seconds(stamp["second"])
        if (before := _BEFORE_EPOCH.match(line)) and (time := _from_epoch(line, before.end())):
            # A number that a timestamp follows at once, or that lies in the future, is an id.
            rest = line[before.end() : _WITHIN].lstrip(b"0123456789.").lstrip(b" \t[],;|:")
            return None if _STAMP.match(rest) or time > self._latest else time
        return None

    def _parse(self, stamp: re.Match[bytes]) -> float | None:
        _, text, second, half, zone, year = stamp.groups(b"")
        key = (text, half, zone, year)
        if key not in self._minutes:
            if len(self._minutes) > 1000:
                self._minutes.clear()
            self._minutes[key] = self._start_of(_minute_of(*key))
        start = self._minutes[key]
        return None if start is None else start + _seconds(second)

    def _start_of(self, at: _Minute) -> float | None:
        # The last 29 February may be eight years back.
        last = at.year or datetime.fromtimestamp(self._latest, UTC).year + 1
        for year in range(last, last - (1 if at.year else 10), -1):
            try:
                start = datetime(year, at.month, at.day, at.hour, at.minute, tzinfo=self._offset(at.zone))
            except ValueError:
                continue
            if at.year or start.timestamp() <= self._latest:
                self.assumed.update(name for name in ("zone", "year") if not getattr(at, name))
                return start.timestamp()
        return None

    def _offset(self, zone: bytes) -> tzinfo:
        if not zone:
            return self._zone
        if zone.isalpha():
            return UTC
        offset = timedelta(hours=int(zone[1:3]), minutes=int(zone[3:].lstrip(b":") or 0))
        return timezone(-offset if zone.startswith(b"-") else offset)


def _minute_of(text: bytes, half: bytes, zone: bytes, year: bytes) -> _Minute:
    date = next(found for pattern in _DATES if (found := pattern.match(text)))
    month = _MONTH_NUMBERS.get(date["month"]) or int(date["month"])
    hour, minute = map(int, text[date.end() :].split(b":"))
    if half and 1 <= hour <= 12:
        hour = hour % 12 + (12 if half == b"PM" else 0)
    year = date["year"] or year
    return _Minute(int(year) if year else None, month, int(date["day"]), hour, minute, zone)


def _seconds(text: bytes) -> float:
    return float(text.replace(b",", b"."))


def _from_epoch(line: bytes, at: int) -> float | None:
    """Seconds down to nanoseconds, told apart by size. Outside 2001 to 2096 it is some other number."""
    number = _EPOCH.match(line, at)
    if number:
        for unit in (1, 1e3, 1e6, 1e9):
            if 1e9 <= (time := float(number[0]) / unit) < 4e9:
                return time
    return None
