"""`throttlewatch reports`"""

import time
import uuid
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from throttlewatch.cli.options import TIME, record_command, with_settings
from throttlewatch.text import printable
from throttlewatch.times import to_milliseconds

if TYPE_CHECKING:
    from throttlewatch.notify.document import Document
    from throttlewatch.server.settings import Settings

_at = click.option("--at", type=TIME, help="Make it as of this time.  [default: now]")


@click.group()
def reports() -> None:
    """Preview a scheduled report, or send it now."""


@reports.command()
@click.argument("name")
@_at
@click.option(
    "--format", "form", type=click.Choice(["table", "html", "csv", "json"], case_sensitive=False), default="table"
)
@with_settings
def preview(settings: "Settings", name: str, at: datetime | None, form: str) -> None:
    """Print the report NAME, and when it is next due. Nothing is sent."""
    from throttlewatch.cli.output import print_json
    from throttlewatch.notify.notification import Medium
    from throttlewatch.notify.report import ReportNotification

    document = _make(settings, name, at)
    notification = ReportNotification("", "", document)
    if form == "json":
        print_json(notification.webhook(settings.public_url))
    elif form == "html":
        click.echo(notification.message_for(settings.public_url, Medium(is_mail=True, is_html=True)).text.encode())
    elif form == "csv":
        click.echo(b"\r\n".join(document.files().values()), nl=False)
    else:
        _print(document)
    for warning in document.warnings:
        click.echo(printable(f"Warning: {warning}"), err=True)
    click.echo(printable(f"It {settings.reports[name].next_run(time.time())}."), err=True)


@reports.command()
@click.argument("name")
@_at
@with_settings
def send(settings: "Settings", name: str, at: datetime | None) -> None:
    """Send the report NAME to its receivers now, besides its schedule."""
    from throttlewatch.notify import receivers
    from throttlewatch.notify.report import ReportNotification

    document, failures = _make(settings, name, at), []
    for to in settings.reports[name].to:
        notification = ReportNotification.of(str(uuid.uuid4()), to, settings.receivers[to], document)
        try:
            receivers.send(settings.receivers[to], notification, settings.public_url, round(time.time() * 1000))
        except receivers.DeliveryError as error:
            failures.append(f"{to} did not take the report: {error}")
        else:
            click.echo(printable(f"Sent {name} to {to}."))
    if failures:
        raise click.ClickException("\n".join(failures))


def _make(settings: "Settings", name: str, at: datetime | None) -> "Document":
    from throttlewatch.alerts.reading import AlertReader
    from throttlewatch.reports import content

    if not (report := settings.reports.get(name)):
        known = ", ".join(settings.reports) or "none"
        raise click.ClickException(f"no report is named {printable(name)}; the settings have: {known}")
    content.check_receivers(settings)
    document = content.outline(name, report, *content.span_until(report, to_milliseconds(at or datetime.now(UTC))))
    with settings.read_store() as store:
        alerts = AlertReader(store, settings)
        with alerts.state:
            if report.sql:
                record_command(alerts.state, "query", "ran a query", report.sql)
            content.fill(document, report, store, alerts)
    return document


def _print(document: "Document") -> None:
    from throttlewatch.cli.output import print_table

    click.echo(f"{document.title}\n{document.period}")
    for table in document.tables:
        click.echo(f"\n{table.title}".rstrip(" "), nl=bool(table.title))
        if rows := table.rows[: document.rows_shown]:
            print_table(table.columns, rows, null="" if table.title else "NULL")
        if omissions := table.omissions(document.rows_shown, has_csv=True):
            click.echo(omissions)
