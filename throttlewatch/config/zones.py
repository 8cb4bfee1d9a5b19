"""Time zones, by the names that people type."""

import functools
from datetime import UTC, tzinfo
from zoneinfo import ZoneInfo, available_timezones


def named_zone(text: str) -> tzinfo:
    """The zone with this name or this city, in any letter case. Raises `ValueError`."""
    typed = "_".join(text.lower().split())
    if typed == "utc":
        return UTC
    if typed in (names := _zone_names()):
        return ZoneInfo(names[typed])
    of_city = sorted(name for key, name in names.items() if key.endswith(f"/{typed}"))
    if len(of_city) == 1:
        return ZoneInfo(of_city[0])
    examples = " or ".join(of_city or ["UTC", "Europe/Paris"])
    raise ValueError(f"{text!r} is not a time zone's whole name, such as {examples}")


@functools.cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}
