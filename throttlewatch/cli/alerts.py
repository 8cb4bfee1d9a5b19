"""`throttlewatch alerts`."""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from throttlewatch.alerts.records import Alert, Delivery, troubled_first
from throttlewatch.cli.options import TIME, record_command, with_format, with_settings
from throttlewatch.cli.output import print_json, print_table
from throttlewatch.state.people_records import local_actor
from throttlewatch.text import counted, printable
from throttlewatch.times import iso

if TYPE_CHECKING:
    from throttlewatch.alerts.api import AlertApi
    from throttlewatch.alerts.incidents.incident import Incident
    from throttlewatch.server.settings import Settings

_ALERT_COLUMNS = ["rule", "labels", "fired_at", "resolved_at", "summary"]
_INCIDENT_COLUMNS = ["cause", "severity", "started_at", "resolved_at", "alerts", "summary"]
_FILE = click.Path(dir_okay=False, path_type=Path)
_by = click.option("--by", default="", help="A name to sign with. The audit keeps your user name beside it.")
_note = click.option("--note", default="", help="What others should know.")
_incidents = click.option("--incidents", is_flag=True, help="Group the alerts into incidents, each with its cause.")
_offline = click.option(
    "--offline", is_flag=True, help="Store it although no scheduler is running, for one that will start here."
)


@click.group()
def alerts() -> None:
    """List, acknowledge and silence incidents and alerts; backtest and test rules."""


@contextmanager
def _alert_api(settings: "Settings", offline: bool = False) -> Iterator["AlertApi"]:
    from throttlewatch.alerts.api import AlertApi

    # State left in a mistyped directory would make it pass for the right one, and take blocks and tokens.
    with settings.open_store() if offline or settings.has_state else settings.read_store() as store:
        yield AlertApi(store, settings, offline=offline)


@alerts.command()
@click.option("--from", "start", type=TIME, help="[default: the first stored event]")
@click.option("--to", "end", type=TIME, help="[default: the last stored event]")
@click.option("--rules", type=_FILE, help="A candidate rules file, in place of the one in the settings.")
@_incidents
@with_format
@with_settings
def backtest(
    settings: "Settings", start: datetime | None, end: datetime | None, rules: Path | None, incidents: bool, form: str
) -> None:
    """Show what the rules would have raised. Sends nothing."""
    from throttlewatch.alerts.api import AlertApi
    from throttlewatch.alerts.incidents.incident import incidents_of
    from throttlewatch.alerts.rules.loading import load_rules

    candidates = load_rules(rules or settings.rules)
    with settings.read_store() as store:
        found = AlertApi(store, settings).backtest(start, end, candidates, explained=incidents)
    grouped = incidents_of(found) if incidents else []
    if incidents and form == "json":
        names = ("id", "cause", "summary", "started_at", "resolved_at")
        print_json([_fields(one, names) | {"alerts": [*map(_tested, one.alerts)]} for one in grouped])
    elif form == "json":
        print_json([*map(_tested, found)])
    elif grouped:
        print_table(_INCIDENT_COLUMNS, map(_incident_row, grouped))
    elif found:
        print_table(_ALERT_COLUMNS, map(_row, found))
    made = sum(bool(block.until_ms) for alert in found for block in alert.blocks)
    blocks = f" and made {counted(made, 'block')}" if any(alert.blocks for alert in found) else ""
    within = f" in {counted(len(grouped), 'incident')}" * incidents
    click.echo(f"The rules would have raised {counted(len(found), 'alert')}{within}{blocks}.", err=True)


@alerts.command("list")
@click.option("--from", "start", type=TIME, help="Also list the alerts that have resolved since this time.")
@_incidents
@with_format
@with_settings
def list_(settings: "Settings", start: datetime | None, incidents: bool, form: str) -> None:
    """List the alerts, or the incidents, that are firing."""
    with _alert_api(settings) as alert_api:
        found = alert_api.alerts(start, datetime.now(UTC) + timedelta(days=1)) if start else alert_api.firing()
        evaluated_at = alert_api.evaluated_at()
        grouped = alert_api.incidents(found) if incidents else []
    if form == "json":
        print_json(grouped if incidents else found)
    elif grouped:
        print_table(
            ["id", *_INCIDENT_COLUMNS, "notes"], ([one.id, *_incident_row(one), _notes(one)] for one in grouped)
        )
    elif found:
        rows = ([alert.id, *_row(alert), _notes(alert)] for alert in found)
        print_table(["id", *_ALERT_COLUMNS, "notes"], rows)
    if evaluated_at:
        source = f"The rules were last evaluated at {iso(evaluated_at.replace(microsecond=0))}."
    else:
        source = f"No scheduler has evaluated rules in {printable(str(settings.data))}; --data names another directory."
    within = f" in {counted(len(grouped), 'incident')}" * incidents
    click.echo(f"{counted(len(found), 'alert')}{within}. {source}", err=True)


@alerts.command()
@click.argument("alert_id", metavar="ID")
@with_format
@with_settings
def show(settings: "Settings", alert_id: str, form: str) -> None:
    """Show an incident and what to do about it, or an alert and who was refused most, with each notification."""
    with _alert_api(settings) as alert_api:
        found = _found(alert_api, alert_id)
    if form == "json":
        print_json(found)
        return
    if isinstance(found, Alert):
        _show_alert(found)
    else:
        _show_incident(found, settings)
    if found.deliveries:
        click.echo()
        rows = (row for delivery in troubled_first(found.deliveries) for row in _ledger_rows(delivery))
        print_table(["receiver", "notification", "status", "at", "detail"], rows)


def _show_incident(incident: "Incident", settings: "Settings") -> None:
    from throttlewatch.server.invitation import dashboard_url

    facts = [*zip(_INCIDENT_COLUMNS, _incident_row(incident), strict=True), ("affected", incident.affected)]
    print_table(["incident", incident.id], (fact for fact in [*facts, ("notes", _notes(incident))] if fact[1]))
    for offer in incident.offers:
        link = f": {dashboard_url(settings).rstrip('/')}{offer.link}" if offer.link else ""
        click.echo("\n    ".join(map(printable, [f"- {offer.title}{link}", *offer.text.splitlines()])))
    click.echo()
    print_table(["id", *_ALERT_COLUMNS], ([one.id, *_row(one)] for one in incident.alerts))


def _show_alert(alert: Alert) -> None:
    facts = dict(zip(_ALERT_COLUMNS, _row(alert), strict=True))
    facts |= {"severity": alert.severity, "runbook": alert.runbook, "acknowledged_by": alert.acknowledged_by}
    facts |= {"acknowledged_note": alert.acknowledged_note, "incident": f"{alert.incident} ({alert.cause})"}
    facts |= {f"top {field}": ", ".join(f"{name} ({n:,})" for name, n in top) for field, top in alert.top.items()}
    facts |= {"notes": _notes(alert), "delivery": alert.why_not_sent}
    print_table(["id", alert.id], (fact for fact in facts.items() if fact[1]))


@alerts.command()
@with_format
@with_settings
def rules(settings: "Settings", form: str) -> None:
    """List the rules in force."""
    from throttlewatch.alerts.rules.loading import load_rules

    columns = ["name", "kind", "severity", "condition"]
    _print(columns, load_rules(settings.rules), form)


@alerts.command()
@click.argument("file", type=_FILE)
@with_settings
def test(settings: "Settings", file: Path) -> None:
    """Run the timelines in FILE, and compare their alerts with those expected."""
    from throttlewatch.alerts.testing.timelines import run_timelines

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
    from throttlewatch.alerts.paging.messages import AlertNotification
    from throttlewatch.notify import receivers

    if receiver not in settings.receivers:
        known = ", ".join(settings.receivers) or "none"
        raise click.ClickException(f"no receiver is named {printable(receiver)}; the settings have: {known}")
    key, now = uuid.uuid4(), datetime.now(UTC).replace(microsecond=0)
    alert = Alert(key.hex[:16], "throttlewatch-test", {}, "info", "firing", now, None, "This is a test", 1, 0)
    notification = AlertNotification(
        str(key), receiver, alert.rule, "Nothing is wrong.", "firing", [alert], 1, key.hex[:12]
    )
    over = msgspec.structs.replace(
        notification, kind="resolved", alerts=[replace(alert, state="resolved", resolved_at=now)]
    )
    opens_an_incident = settings.receivers[receiver].is_pagerduty
    try:
        for one in [notification, over] if opens_an_incident else [notification]:
            receivers.send(settings.receivers[receiver], one, settings.public_url, round(time.time() * 1000))
    except receivers.DeliveryError as error:
        raise click.ClickException(f"{receiver} did not take the test: {error}") from None
    click.echo(f"Sent a test alert to {receiver}{', and resolved it' if opens_an_incident else ''}.")


@alerts.command()
@click.argument("alert_id", metavar="ID")
@_note
@_by
@_offline
@with_settings
def acknowledge(settings: "Settings", alert_id: str, note: str, by: str, offline: bool) -> None:
    """Say that an incident or an alert is being dealt with, which stops its reminders."""
    with _alert_api(settings, offline) as alert_api:
        alert = alert_api.acknowledge(alert_id, local_actor(by), note)
    click.echo(printable(f"{_name(alert, alert_id)} is acknowledged by {alert.acknowledged_by}."))


@alerts.command()
@click.argument("alert_id", metavar="ID")
@_note
@_by
@_offline
@with_settings
def unacknowledge(settings: "Settings", alert_id: str, note: str, by: str, offline: bool) -> None:
    """Undo an acknowledgement, so that reminders go out again."""
    with _alert_api(settings, offline) as alert_api:
        alert = alert_api.unacknowledge(alert_id, local_actor(by), note)
    click.echo(printable(f"{_name(alert, alert_id)} is no longer acknowledged."))


@alerts.command("send-again")
@click.argument("alert_id", metavar="ID")
@click.option("--receiver", default="", help="Only to this receiver.")
@_by
@_offline
@with_settings
def send_again(settings: "Settings", alert_id: str, receiver: str, by: str, offline: bool) -> None:
    """Queue an incident's or an alert's failed notifications again."""
    with _alert_api(settings, offline) as alert_api:
        for name, count in alert_api.send_again(alert_id, local_actor(by), receiver).items():
            click.echo(printable(f"Queued {counted(count, 'notification')} for {name}."))


@alerts.command()
@click.argument("alert_id", metavar="ID")
@with_settings
def report(settings: "Settings", alert_id: str) -> None:
    """Print the report of an incident, or of the one that an alert is in, as Markdown."""
    from throttlewatch.alerts.api import AlertApi
    from throttlewatch.alerts.report import incident_report
    from throttlewatch.server.invitation import dashboard_url

    with settings.open_store() as store:
        found = _found(alert_api := AlertApi(store, settings), alert_id)
        if not (incident := alert_api.incident(found.incident) if isinstance(found, Alert) else found):
            raise click.ClickException("its incident has just been erased")
        text = incident_report(alert_api, store, incident, dashboard_url(settings), datetime.now(UTC))
        record_command(alert_api.state, "export", "exported the incident report", alert=incident.alerts[0].id)
    click.echo(text.encode(), nl=False)


@alerts.command()
@click.argument("matchers", metavar="ID | LABEL=VALUE...", nargs=-1, required=True)
@click.option("--for", "duration", required=True, help="How long, such as 2h or 7d.")
@click.option("--reason", required=True)
@_by
@_offline
@with_settings
def silence(
    settings: "Settings", matchers: tuple[str, ...], duration: str, reason: str, by: str, offline: bool
) -> None:
    """Page nobody for incident ID, for the rule and labels of alert ID, or for alerts with all of these labels.

    Prints the silence's id.
    """
    labels = {name: value for name, equals, value in (matcher.partition("=") for matcher in matchers) if equals}
    is_id = len(matchers) == 1 and not labels and len(matchers[0]) == 16
    if len(labels) != len(matchers) and not is_id:
        raise click.UsageError("give an id, or matchers as LABEL=VALUE, such as client=acme, each label once")
    with _alert_api(settings, offline) as alert_api:
        if is_id:
            found = _found(alert_api, matchers[0])
            labels = {"rule": found.rule} | found.labels if isinstance(found, Alert) else found.matchers
        made = alert_api.silence(labels, duration, reason, local_actor(by))
        covered = sum(made.covers(alert) for alert in alert_api.firing())
    click.echo(made.id)
    click.echo(f"Silenced until {iso(made.expires_at)}. Firing alerts that it matches: {covered:,}.", err=True)


@alerts.command()
@click.option("--expired", is_flag=True, help="Include past silences.")
@with_format
@with_settings
def silences(settings: "Settings", expired: bool, form: str) -> None:
    """List the silences in force."""
    with _alert_api(settings) as alert_api:
        _print(["id", "matchers", "expires_at", "created_by", "reason"], alert_api.silences(expired), form)


@alerts.command()
@click.argument("silence_id", metavar="ID")
@_by
@_offline
@with_settings
def expire(settings: "Settings", silence_id: str, by: str, offline: bool) -> None:
    """End a silence now."""
    with _alert_api(settings, offline) as alert_api:
        alert_api.expire_silence(silence_id, local_actor(by))
    click.echo(f"The silence {silence_id} has ended.")


@alerts.command()
@with_format
@with_settings
def actions(settings: "Settings", form: str) -> None:
    """Show who acknowledged and silenced what."""
    with _alert_api(settings) as alert_api:
        _print(["at", "by", "action", "subject", "detail"], alert_api.actions(), form)


def _found(alert_api: "AlertApi", id: str) -> "Alert | Incident":
    if found := alert_api.find(id):
        return found
    raise click.ClickException(f"no alert has the id {id!r}, and no incident; `throttlewatch alerts list` shows them")


def _name(first: Alert, id: str) -> str:
    return f"{first.rule} {_pairs(first.labels)}" if id == first.id else f"The incident {first.incident}"


def _fields(item: object, names: Sequence[str]) -> dict[str, object]:
    return {name: getattr(item, name) for name in names}


def _tested(alert: Alert) -> dict[str, object]:
    return _fields(alert, [*_ALERT_COLUMNS[:4], *["blocks"] * bool(alert.blocks)])


def _incident_row(incident: "Incident") -> list[object]:
    resolved_at = iso(incident.resolved_at) if incident.resolved_at else ""
    return [
        incident.cause,
        incident.severity,
        iso(incident.started_at),
        resolved_at,
        len(incident.alerts),
        incident.summary,
    ]


def _print(columns: list[str], items: Sequence[object], form: str) -> None:
    records = [_fields(item, columns) for item in items]
    if form == "json":
        print_json(records)
    else:
        rows = ([iso(cell) if isinstance(cell, datetime) else cell for cell in one.values()] for one in records)
        print_table(columns, rows)


def _pairs(labels: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in labels.items())


def _row(alert: Alert) -> list[str]:
    resolved_at = iso(alert.resolved_at) if alert.resolved_at else ""
    summary = " ".join([f"{alert.summary}.", *alert.blocks_in_words()]) if alert.blocks else alert.summary
    return [alert.rule, _pairs(alert.labels), iso(alert.fired_at), resolved_at, summary]


def _notes(one: "Alert | Incident") -> str:
    marks = [name for name in ("history", "late", "acknowledged", "silenced") if getattr(one, name, False)]
    statuses = [f"{receiver}: {status}" for receiver, status in one.delivery_statuses.items()]
    not_sent = one.not_sent if isinstance(one, Alert) else ""
    return ", ".join(marks + statuses + ([not_sent.replace("_", " ")] if not_sent not in ("", *marks) else []))


def _ledger_rows(delivery: Delivery) -> Iterator[list[str]]:
    """The notification, and below it each attempt."""
    detail = [delivery.explanation, delivery.error if delivery.status != "failed" or not delivery.attempt_log else ""]
    detail += [f"(next attempt at {iso(delivery.next_attempt_at)})" if delivery.next_attempt_at else ""]
    yield [delivery.receiver, delivery.notice, delivery.status, iso(delivery.queued_at), " ".join(filter(None, detail))]
    for number, attempt in enumerate(delivery.attempt_log, delivery.attempts - len(delivery.attempt_log) + 1):
        yield ["", "", f"  attempt {number}", iso(attempt.at), attempt.error or "taken"]
