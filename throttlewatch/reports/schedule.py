"""When a report is due. Expressions, and daylight-saving changes, mean what they do to Debian's cron."""

from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo

from cronsim import CronSim, CronSimError

from throttlewatch.times import to_milliseconds, to_time

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_FORM = 'write minute, hour, day of month, month and day of week, as in "0 9 * * mon"'


def cron_expression(text: str) -> str:
    """In its normal form. Raises `ValueError`."""
    fields = _SHORTHANDS.get(text.strip().lower(), text.lower()).split()
    if len(fields) != 5:
        raise ValueError(f"expected five fields: {_FORM}")
    fields[4] = fields[4].replace("-sun", "-7") if "sun-sun" not in fields[4] else fields[4]  # As in `mon-sun`.
    try:
        next(CronSim(expression := " ".join(fields), to_time(0)))
    except CronSimError as error:
        raise ValueError(f"{str(error).lower()}: {_FORM}") from None
    except StopIteration:
        raise ValueError("no date fits this schedule") from None
    return expression


@dataclass(frozen=True)
class CronSchedule:
    """Times are epoch milliseconds, since Python compares two times of one zone by the wall clock."""

    expression: str
    zone: tzinfo

    def latest(self, at_ms: int) -> int:
        """The last run at or before this time."""
        # In a repeated hour, a run at a fixed time belongs to the first pass, which may read later on the clock.
        local = self._local(at_ms + 1)
        repeated = timedelta(seconds=local.timestamp() - local.replace(fold=0).timestamp())
        runs = CronSim(self.expression, self._local(at_ms + 1 + repeated // timedelta(milliseconds=1)), reverse=True)
        return next(run for run in map(to_milliseconds, runs) if run <= at_ms)

    def following(self, at_ms: int) -> int:
        return next(run for run in map(to_milliseconds, CronSim(self.expression, self._local(at_ms))) if run > at_ms)

    def _local(self, at_ms: int) -> datetime:
        return to_time(at_ms).astimezone(self.zone)
