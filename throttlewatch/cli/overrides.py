"""`throttlewatch overrides`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from typing import TYPE_CHECKING, Any

import click

from throttlewatch.cli.options import with_format, with_settings
from throttlewatch.cli.output import print_json, print_table
from throttlewatch.state.people_records import local_actor
from throttlewatch.text import counted, printable
from throttlewatch.times import iso

if TYPE_CHECKING:
    from throttlewatch.overrides.api import OverrideApi, Preview
    from throttlewatch.server.settings import Settings

_DURATION = click.option("--for", "duration", default="", help="How long it lasts, such as 4h or 3d.")
_REPLACE = click.option("--replace", is_flag=True, help="End a longer one with the same terms, which otherwise stays.")
_ORDER: list[Callable[..., Any]] = [
    click.option("--client", default="", help="A client id, user or API key fingerprint, as the dashboard shows it."),
    click.option("--ip", default="", help="An address or a network."),
    click.option("--target", default="", help="An account or resource that requests are aimed at."),
    click.option("--service", default="", help="Only in this service.  [default: in all]"),
    click.option("--reason", default="", help="Why. Needed, except with --preview."),
    click.option("--alert", default="", help="The id of the incident or alert that it answers."),
    click.option("--preview", is_flag=True, help="Only show who would have been affected in the last 30 days."),
    click.option("--force", is_flag=True, help="Save it in spite of a doubt, such as an unknown service or policy."),
    with_settings,
]


def _with_order(command: Callable[..., None]) -> Callable[..., None]:
    return reduce(lambda decorated, option: option(decorated), reversed(_ORDER), command)


@contextmanager
def _api(settings: "Settings") -> Iterator["OverrideApi"]:
    from throttlewatch.overrides.api import OverrideApi

    def is_alert(alert_id: str) -> object:
        from throttlewatch.alerts.api import AlertApi

        with (alert_api := AlertApi(store, settings)).state:
            return alert_api.find(alert_id)

    with settings.open_existing_state() as state, settings.open_store() as store:
        yield OverrideApi(state, store, settings, time.time, is_alert)


def _create(settings: "Settings", preview: bool, **fields: Any) -> None:
    from throttlewatch.analytics.engine.store import StoreError
    from throttlewatch.overrides.requests import OverrideRequest

    order = OverrideRequest(**fields)
    with _api(settings) as api:
        if preview:
            _show(api.preview([order]))
            return
        [saved] = api.create([order], local_actor())
        [override] = api.describe([saved.override])
        click.echo(override["id"])
        for note in saved.notes():
            click.echo(printable(note), err=True)
        if not override["applied"] and not override["not_yet_applied"]:
            click.echo("Warning: no limiter that it concerns is fetching overrides now.", err=True)
        with suppress(StoreError):  # It is in force, whatever has become of ClickHouse.
            services = {each["service"] for each in api.not_fetching() if override["service"] in ("", each["service"])}
            for service in sorted(services):
                click.echo(f"Warning: a limiter of {printable(service)} runs, but fetches no overrides.", err=True)


def _show(preview: "Preview") -> None:
    from throttlewatch.overrides.requests import OverrideRefused

    for sentence in (*preview.notes, *preview.warnings, *(f"Needs --force: {doubt}" for doubt in preview.doubts)):
        click.echo(printable(sentence))
    if (found := preview.impact) is None:
        raise OverrideRefused("ClickHouse is unavailable, so there is no preview")
    events = [(found.refusals, "refusal"), (found.failed_logins, "failed login"), (found.logins, "successful login")]
    click.echo(f"In the last 30 days: {', '.join(counted(*pair) for pair in events)}.")
    lists = {"clients": found.clients, "signed-in users": found.users, "accounts logged in to": found.accounts}
    rows = (
        [title, f"{values.count:,}", ", ".join(f"{name} ({events:,})" for name, events in values.top)]
        for title, values in (lists | {"addresses": found.addresses}).items()
    )
    print_table(["it would have hit", "count", "commonest"], rows)
    if preview.refused:
        raise OverrideRefused(preview.refused[0])


@click.group()
def overrides() -> None:
    """Block a caller, change its limit, or unlock it."""


@overrides.command()
@_DURATION
@_REPLACE
@_with_order
def block(settings: "Settings", **order: Any) -> None:
    """Refuse every request of a caller with 403."""
    _create(settings, action="block", **order)


@overrides.command()
@click.argument("limit")
@click.option("--policy", required=True)
@_DURATION
@_REPLACE
@_with_order
def limit(settings: "Settings", **order: Any) -> None:
    """Give a caller another LIMIT under one policy, such as 5000/minute."""
    _create(settings, action="limit", **order)


@overrides.command()
@click.option("--policy", default="", help="[default: every policy]")
@_with_order
def reset(settings: "Settings", **order: Any) -> None:
    """Empty a caller's or an account's counters, once."""
    _create(settings, action="reset", **order)


@overrides.command("list")
@click.option("--past", is_flag=True, help="The latest 1,000 that have ended, in place of those in force.")
@with_format
@with_settings
def list_(settings: "Settings", past: bool, form: str) -> None:
    """List the overrides in force, and how many limiters have applied each."""
    from throttlewatch.overrides.api import MOST_IN_FORCE

    with _api(settings) as api:
        found, _ = api.listed(past=past, limit=1000 if past else MOST_IN_FORCE)
        described = api.describe(found)
    if form == "json":
        print_json(described)
        return
    rows = (
        [
            each.id,
            " ".join(filter(None, [each.action, each.policy, each.limit])),
            " ".join(f"{name}={value}" for name, value in each.subject.items()),
            each.service or "all",
            iso(each.expires_at.replace(microsecond=0)),
            f"{more['applied']} of {more['applied'] + more['not_yet_applied']}",
            each.created_by,
            each.reason,
        ]
        for each, more in zip(found, described, strict=True)
    )
    print_table(["id", "action", "subject", "service", "until", "applied", "by", "reason"], rows)


@overrides.command()
@click.argument("override_id", metavar="ID")
@with_settings
def end(settings: "Settings", override_id: str) -> None:
    """End an override before its time."""
    with _api(settings) as api:
        api.end(override_id, local_actor())


@overrides.command("clear-proxies")
@click.argument("service")
@with_settings
def clear_proxies(settings: "Settings", service: str) -> None:
    """Take the proxies that SERVICE has trusted off the allowlist."""
    with _api(settings) as api:
        api.clear_proxies(service, local_actor())
