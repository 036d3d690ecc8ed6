"""The times of a cron expression in a time zone, as whole seconds since 1970."""

import re
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from planbus.common.text import preview, suggest
from planbus_schemas.errors import BadInput
from planbus_schemas.triggers import Source

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_FORM = 'Write minute, hour, day of month, month and day of week, as in "0 8 * * 1-5"'
_MAX_LENGTH = 500
# How many values each field has.
_SPANS = (60, 24, 31, 12, 7)
_FIRST_LOOK_BACK = 3600


class Schedule:
    """The expression is about the clock on the wall. A time that a clock change skips counts as the first
    moment after the change, and one that comes twice counts the first time.
    """

    def __init__(self, cron: str, zone: str) -> None:
        """Raises BadInput, with a clause as its text."""
        self._expression = _ALIASES.get(cron.strip().lower(), cron)
        self._zone = _zone_named(zone)
        # Programs that take a sixth field disagree on whether it is the second or the year.
        if len(cron) > _MAX_LENGTH or len(self._expression.split()) != 5:
            raise BadInput(f"the cron {preview(cron)} does not have five fields. {_FORM}, or use @daily.")
        for field, span in zip(self._expression.split(), _SPANS, strict=True):
            if any(int(step) > span for step in re.findall("/([0-9]+)", field)):
                raise BadInput(
                    f"in the cron {preview(cron)}, a step starts anew after {span}. Use a smaller one."
                )
        try:
            first = next(CronSim(self._expression, datetime(2000, 1, 1)), None)
        except CronSimError as error:
            raise BadInput(f"the cron {preview(cron)} has a {str(error).lower()}. {_FORM}.") from None
        if first is None:
            raise BadInput(f"the cron {preview(cron)} matches no date. Check its days and months.")

    def times_after(self, after: int) -> Iterator[int]:
        # With a zone, cronsim would fire "*/30 2 * * *" twice in a repeated hour and never in a skipped one.
        for wall in CronSim(self._expression, self._wall(after)):
            while self._wall(at := int(wall.replace(tzinfo=self._zone, fold=0).timestamp())) != wall:
                wall += timedelta(minutes=1)
            if at > after:
                yield (after := at)

    def latest(self, after: int, up_to: int, count: int) -> list[int]:
        """The last `count` times in that span, oldest first. A long span costs no more than a short one."""
        look_back = _FIRST_LOOK_BACK
        while True:
            start = max(after, up_to - look_back)
            found = deque(takewhile(lambda at: at <= up_to, self.times_after(start)), count)
            if len(found) == count or start == after:
                return list(found)
            look_back *= 4

    def local(self, at: float) -> str:
        """As ISO 8601, with the zone's offset."""
        return datetime.fromtimestamp(int(at), self._zone).isoformat()

    def _wall(self, at: int) -> datetime:
        return datetime.fromtimestamp(at, UTC).astimezone(self._zone).replace(tzinfo=None, fold=0)


def _zone_named(name: str) -> ZoneInfo:
    try:
        # "localtime" differs between hosts, and routers must agree.
        if name != "localtime":
            return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        pass
    zones = sorted(available_timezones() - {"localtime"})
    city = next((each for each in zones if each.lower().endswith(f"/{name.lower()}")), None)
    near = f' Did you mean "{city}"?' if city else suggest(name, zones)
    fix = near or ' Use a name of the tz database, such as "Europe/Berlin".'
    raise BadInput(f"there is no time zone {preview(name)}.{fix}")


@lru_cache(maxsize=1024)
def schedule_of(source: Source) -> Schedule:
    return Schedule(source.cron or "", source.zone)


@lru_cache(maxsize=4096)
def next_time(source: Source, after: int) -> int | None:
    return next(schedule_of(source).times_after(after), None)
