"""`throttlewatch alerts`."""

import getpass
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import click

from throttlewatch.alerts.records import Alert, iso
from throttlewatch.cli.options import TIME, with_settings
from throttlewatch.cli.output import print_json, print_table, printable

if TYPE_CHECKING:
    from throttlewatch.alerts.desk import AlertDesk
    from throttlewatch.cli.settings import Settings

_FILE = click.Path(dir_okay=False, path_type=Path)
_format = click.option(
    "--format", "form", type=click.Choice(["table", "json"], case_sensitive=False), default="table", show_default=True
)
_by = click.option("--by", default=getpass.getuser, help="The name to put on record.  [default: your user name]")


@click.group()
def alerts() -> None:
    """Backtest, test, silence and acknowledge alerts."""


@contextmanager
def _desk(settings: "Settings") -> Iterator["AlertDesk"]:
    from throttlewatch.alerts.desk import AlertDesk

    with settings.open_store() as store:
        yield AlertDesk(store, settings)


@alerts.command()
@click.option("--from", "start", type=TIME, help="[default: the first stored event]")
@click.option("--to", "end", type=TIME, help="[default: the last stored event]")
@click.option("--rules", type=_FILE, help="A candidate rules file, in place of the one in the settings.")
@_format
@with_settings
def backtest(settings: "Settings", start: datetime | None, end: datetime | None, rules: Path | None, form: str) -> None:
    """Show what the rules would have raised. Sends nothing."""
    from throttlewatch.alerts.rules import load_rules

    candidates = load_rules(rules or settings.rules)
    with _desk(settings) as desk:
        found = desk.backtest(start, end, candidates)
    if form == "json":
        print_json(
            [{name: getattr(one, name) for name in ("rule", "labels", "fired_at", "resolved_at")} for one in found]
        )
    elif found:
        print_table(["rule", "labels", "fired_at", "resolved_at", "summary"], map(_row, found))
    click.echo(f"The rules would have raised {len(found):,} alert{'' if len(found) == 1 else 's'}.", err=True)


@alerts.command("list")
@click.option("--from", "start", type=TIME, help="Also list the alerts that have resolved since this time.")
@_format
@with_settings
def list_(settings: "Settings", start: datetime | None, form: str) -> None:
    """List the alerts that are firing."""
    with _desk(settings) as desk:
        found = desk.alerts(start, datetime.now(UTC) + timedelta(days=1)) if start else desk.firing()
    if form == "json":
        print_json(found)
    else:
        rows = ([alert.id, *_row(alert), _notes(alert)] for alert in found)
        print_table(["id", "rule", "labels", "fired_at", "resolved_at", "summary", "notes"], rows)


@alerts.command()
@_format
@with_settings
def rules(settings: "Settings", form: str) -> None:
    """List the rules in force."""
    from throttlewatch.alerts.rules import load_rules

    columns = ["name", "kind", "severity", "condition"]
    _print(columns, load_rules(settings.rules), form)


@alerts.command()
@click.argument("file", type=_FILE)
@with_settings
def test(settings: "Settings", file: Path) -> None:
    """Run the timelines in FILE, and compare their alerts with those expected."""
    from throttlewatch.alerts.timelines import run_timelines

    failed = 0
    for name, differences in run_timelines(file, settings.rules):
        click.echo(f"{'FAIL' if differences else 'ok  '}  {printable(name)}")
        for difference in differences:
            click.echo(f"        {printable(difference)}")
        failed += bool(differences)
    if failed:
        raise click.ClickException(f"{failed} of the timelines failed")


@alerts.command("send-test")
@click.argument("receiver")
@with_settings
def send_test(settings: "Settings", receiver: str) -> None:
    """Send a made-up alert to RECEIVER."""
    from throttlewatch.alerts import receivers
    from throttlewatch.alerts.messages import Notice

    if receiver not in settings.receivers:
        known = ", ".join(settings.receivers) or "none"
        raise click.ClickException(f"no receiver is named {printable(receiver)}; the settings have: {known}")
    key, now = uuid.uuid4(), datetime.now(UTC).replace(microsecond=0)
    alert = Alert(key.hex[:16], "throttlewatch-test", {}, "info", "firing", now, None, "This is a test", 1, 0)
    notice = Notice(str(key), receiver, alert.rule, "Nothing is wrong.", "firing", [alert], 1, 1)
    try:
        receivers.send(settings.receivers[receiver], notice, settings.public_url, round(time.time() * 1000))
    except receivers.DeliveryError as error:
        raise click.ClickException(f"{receiver} did not take the test: {error}") from None
    click.echo(f"Sent a test alert to {receiver}.")


@alerts.command()
@click.argument("alert_id", metavar="ID")
@_by
@with_settings
def acknowledge(settings: "Settings", alert_id: str, by: str) -> None:
    """Say that an alert is being dealt with, which stops its reminders."""
    with _desk(settings) as desk:
        alert = desk.acknowledge(alert_id, by)
    click.echo(printable(f"{alert.rule} {_pairs(alert.labels)} is acknowledged by {alert.acknowledged_by}."))


@alerts.command()
@click.argument("matchers", metavar="LABEL=VALUE...", nargs=-1, required=True)
@click.option("--for", "duration", required=True, help="How long, such as 2h or 7d.")
@click.option("--reason", required=True)
@_by
@with_settings
def silence(settings: "Settings", matchers: tuple[str, ...], duration: str, reason: str, by: str) -> None:
    """Send nothing about the alerts that have all of these labels. Prints the silence's id."""
    labels = {name: value for name, equals, value in (matcher.partition("=") for matcher in matchers) if equals}
    if len(labels) != len(matchers):
        raise click.UsageError("write each matcher as LABEL=VALUE, such as client=acme, and each label once")
    with _desk(settings) as desk:
        made = desk.silence(labels, duration, reason, by)
        covered = sum(made.covers(alert.all_labels) for alert in desk.firing())
    click.echo(made.id)
    click.echo(f"Silenced until {iso(made.expires_at)}. Firing alerts that it matches: {covered:,}.", err=True)


@alerts.command()
@click.option("--expired", is_flag=True, help="Include past silences.")
@_format
@with_settings
def silences(settings: "Settings", expired: bool, form: str) -> None:
    """List the silences in force."""
    with _desk(settings) as desk:
        _print(["id", "matchers", "expires_at", "created_by", "reason"], desk.silences(expired), form)


@alerts.command()
@click.argument("silence_id", metavar="ID")
@_by
@with_settings
def expire(settings: "Settings", silence_id: str, by: str) -> None:
    """End a silence now."""
    with _desk(settings) as desk:
        desk.expire_silence(silence_id, by)
    click.echo(f"The silence {silence_id} has ended.")


@alerts.command()
@_format
@with_settings
def actions(settings: "Settings", form: str) -> None:
    """Show who acknowledged and silenced what."""
    with _desk(settings) as desk:
        _print(["at", "by", "action", "subject", "detail"], desk.actions(), form)


def _print(columns: list[str], items: Sequence[object], form: str) -> None:
    records = [{name: getattr(item, name) for name in columns} for item in items]
    if form == "json":
        print_json(records)
    else:
        rows = ([iso(cell) if isinstance(cell, datetime) else cell for cell in one.values()] for one in records)
        print_table(columns, rows)


def _pairs(labels: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in labels.items())


def _row(alert: Alert) -> list[str]:
    resolved_at = iso(alert.resolved_at) if alert.resolved_at else ""
    return [alert.rule, _pairs(alert.labels), iso(alert.fired_at), resolved_at, alert.summary]


def _notes(alert: Alert) -> str:
    marks = [name for name in ("history", "late", "acknowledged", "silenced") if getattr(alert, name)]
    return ", ".join(marks + [f"{delivery.receiver}: {delivery.status}" for delivery in alert.deliveries])
