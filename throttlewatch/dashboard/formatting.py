"""Numbers, times and callers' text as pages show them. Counts are never rounded."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from jinja2 import pass_context
from jinja2.runtime import Context

from throttlewatch.advice.quotas import period_in_words
from throttlewatch.config.durations import MONTH_SECONDS
from throttlewatch.text import counted, printable


def number(value: float | None) -> str:
    return "unknown" if value is None else f"{value:,}"


def percent(share: float | None) -> str:
    if share is None:
        return "unknown"
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def used(share: float) -> str:
    """Rounded down, so that 100% means that nothing is left."""
    return f"{int(share * 100 + 1e-9):,}%"


def period(seconds: float) -> str:
    return "this month" if seconds == MONTH_SECONDS else f"in the last {period_in_words(seconds)}"


def duration(seconds: float) -> str:
    """Its two largest units, such as `2 h 5 min`."""
    if seconds < 59.95:
        return f"{seconds:.2g} s" if seconds < 1 else f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    parts = [(minutes // 1440, "d"), (minutes // 60 % 24, "h"), (minutes % 60, "min"), (rest, "s")]
    first = next(index for index, (amount, _) in enumerate(parts) if amount)
    return " ".join(f"{amount} {unit}" for amount, unit in parts[first : first + 2] if amount)


def size(count: int) -> str:
    power = min(max(len(str(count)) - 1, 0) // 3, 4)
    return f"{count / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def visible(text: object) -> str:
    """With controls and direction marks escaped, or one client id could pass for another."""
    return printable(str(text))


@pass_context
def day(context: Context, time: datetime | float) -> str:
    """In the page's time zone, with the year unless it is this one."""
    view = context["view"]
    local = view.local(time)
    return f"{local.day} {local:%b}" + ("" if local.year == view.local(view.now).year else f" {local.year}")


@pass_context
def when(context: Context, time: datetime | float, clock: str = "%H:%M:%S") -> str:
    """The `day` and the time, with the zone's name in an hour that comes twice. `%f` is milliseconds."""
    local = context["view"].local(time)
    zone = "" if local.replace(fold=0).utcoffset() == local.replace(fold=1).utcoffset() else f" {local.tzname()}"
    return f"{day(context, time)}, {local.strftime(clock.replace('%f', f'{local.microsecond // 1000:03}'))}{zone}"


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (number, counted, percent, used, period, duration, size, visible, day, when)
}
