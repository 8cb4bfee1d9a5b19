"""`throttlewatch advise`"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING

import click

from throttlewatch.cli.log_reports import progress_bar
from throttlewatch.cli.logs import log_options, with_requests
from throttlewatch.cli.options import TIME, service_name, with_settings
from throttlewatch.ingest.logs.files import display_name, is_regular_file, open_log, read_errors
from throttlewatch.text import printable

if TYPE_CHECKING:
    from throttlewatch.advice.recommend import Advice
    from throttlewatch.advice.report import AdviceReport
    from throttlewatch.alerts.records import Alert
    from throttlewatch.server.settings import Settings

_NAMES_SHOWN = 10


@click.command()
@click.argument("log", required=False, type=click.Path(allow_dash=True))
@click.option("--from", "start", type=TIME, help="Use demand from this time.  [default: a week before --to]")
@click.option("--to", "end", type=TIME, help="Use demand up to this time.  [default: the latest]")
@click.option("--service", callback=service_name, help="Advise on this service alone; with LOG, the name to give it.")
@click.option("--policy", help="Advise on this policy alone.")
@click.option("--json", "as_json", is_flag=True, help="Print the advice and the distributions as JSON.")
@log_options
@with_settings
def advise(
    settings: "Settings",
    log: str | None,
    start: datetime | None,
    end: datetime | None,
    service: str | None,
    policy: str | None,
    as_json: bool,
    format: str | None,
    fields: dict[str, str],
    zone: tzinfo | None,
) -> None:
    """Recommend limits from the demand that limiters have reported. With an access LOG, draft a policy file."""
    from throttlewatch.advice import report
    from throttlewatch.cli.output import print_json

    if log:
        if start or end or policy:
            raise click.UsageError("--from, --to and --policy apply to stored demand, not to a LOG")
        _draft(log, service or "app", as_json, format, fields, zone)
        return
    if start and end and start >= end:
        raise click.UsageError("--from must be before --to")
    with settings.read_store() as store:

        def alerts(since: datetime, until: datetime) -> "list[Alert]":
            from throttlewatch.alerts.api import AlertApi

            return AlertApi(store, settings).alerts(since, until)

        found = report.advise(store, start, end, service=service, policy=policy, alerts=alerts)
    if as_json:
        print_json(found)
    else:
        click.echo("\n".join(map(printable, _lines(found, " / ".join(filter(None, (service, policy)))))))


def _draft(
    log: str, service: str, as_json: bool, format: str | None, fields: dict[str, str], zone: tzinfo | None
) -> None:
    from throttlewatch.advice.draft import busy_writes, draft
    from throttlewatch.cli.output import print_json
    from throttlewatch.ingest.logs.reader import LogReader

    with _readable_twice(log) as path:
        first, second = (LogReader(path, format, zone, fields) for _ in range(2))
        first.name = second.name = display_name(log)
        with progress_bar([path]) as bar:
            endpoints = busy_writes(first.request_blocks(bar.update))
        drafted = with_requests(second, lambda batches: draft(batches, endpoints, service))
    if as_json:
        print_json(drafted)
    else:
        click.echo(drafted.policy_file, nl=False)


@contextmanager
def _readable_twice(log: str) -> Iterator[str]:
    """A pipe is copied to a file."""
    if is_regular_file(log):
        yield log
        return
    with tempfile.NamedTemporaryFile() as copy:
        with open_log(log) as stream, read_errors(log):
            shutil.copyfileobj(stream, copy)
        copy.flush()
        yield copy.name


def _lines(report: "AdviceReport", asked_about: str) -> Iterator[str]:
    span = f"from {report.start:%F %R} to {report.end:%F %R} UTC"
    if report.policies:
        yield f"Demand {span}"
    else:
        yield f"Too little data: no limiter reported demand for {asked_about or 'any policy'} {span}."
        yield "A limiter does so each minute, once `events` is set."
        yield "To start from an access log, run `throttlewatch advise LOG`."
    for advice in report.policies:
        terms = advice.terms
        yield ""
        plan, today = (
            f", plan {terms.plan}" * bool(terms.plan),
            f"{advice.current:,}" if advice.current else "unlimited",
        )
        yield f"{terms.service} / {terms.policy}{plan}: {today} {advice.unit}, by {terms.key_kind}"
        yield from (f"  {line}" for line in _advice_lines(advice))
    for finding in report.findings:
        yield from ("", f"{finding.service}: {finding.problem}", f"  Fix: {finding.fix}")


def _advice_lines(advice: "Advice") -> Iterator[str]:
    from throttlewatch.advice.recommend import round_up

    yield advice.summary
    if advice.recommended is not None:
        yield f"{advice.headline}: {advice.recommended:,} {advice.recommended_unit}"
        yield f"Of {advice.keys:,} keys, a limit would touch:"
        marks = {advice.recommended: "recommended", advice.current: "today"}
        for limit in sorted({*marks, *(round_up(advice.recommended / part) for part in (2, 4, 8))}):
            yield f"  {limit:>9,}: {advice.touched(limit).text:<14} {marks.get(limit, '')}".rstrip()
        touched = [key for key in advice.touched_by_name(advice.current) if key.standing == "ordinary"]
        for key in touched[:_NAMES_SHOWN]:
            yield f"Ordinary, and over today's limit: {key.key} at {key.peak_text}"
    for outlier in advice.outliers:
        yield f"Left out: {outlier.key} at {outlier.peak:,}, {outlier.reason}"
    yield from advice.notes
    yield from advice.diff.splitlines()
