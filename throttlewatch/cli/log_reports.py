"""What `import` and `replay` say: results on standard output, progress and warnings on standard error."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click
from tqdm import tqdm

from throttlewatch import ThrottlewatchError
from throttlewatch.cli.output import print_json, print_table
from throttlewatch.ingest.logs.entries import Entry, LogError
from throttlewatch.ingest.logs.reader import SHOWN_LINES, LogReader
from throttlewatch.text import counted, printable

if TYPE_CHECKING:
    from throttlewatch.analytics.writing.writer import WriteReport
    from throttlewatch.ingest.logs.importer import Importer
    from throttlewatch.ingest.logs.log_import import LogImport
    from throttlewatch.limiter.policies.schema import LimiterConfig
    from throttlewatch.replay.simulation import Difference, ReplayResult

_BAR_DELAY_SECONDS = 1


def progress_bar(paths: Sequence[str | Path]) -> "tqdm[NoReturn]":
    """Counts bytes. It shows on a terminal, once the work has taken a second."""
    files = [Path(path) for path in paths]
    total = sum(file.stat().st_size for file in files) if all(file.is_file() for file in files) else None
    return _bar("Reading", total, "B")


def with_progress(batches: Iterator[list[Entry]], total: int) -> Iterator[list[Entry]]:
    with _bar("Replaying", total, " requests") as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))


def _bar(title: str, total: int | None, unit: str) -> "tqdm[NoReturn]":
    return tqdm(
        desc=title, total=total, unit=unit, unit_scale=True, delay=_BAR_DELAY_SECONDS, leave=False, disable=None
    )


def _say(text: str, *, err: bool = False) -> None:
    with tqdm.external_write_mode(sys.stderr):
        click.echo(printable(text), err=err)


def warn(text: str) -> None:
    _say(text, err=True)


def report_reading(reader: LogReader) -> None:
    """The first lines that could not be read, and how many there were."""
    for number, cause in reader.unreadable.first:
        warn(f"{reader.name}: line {number}: {cause}")
    if reader.unreadable.count > SHOWN_LINES:
        warn(f"{reader.name}: {reader.unreadable.count:,} lines in all could not be read")


def _reading_notes(reader: LogReader) -> Iterator[str]:
    if reader.unreadable.count:
        yield f"{counted(reader.unreadable.count, 'line')} could not be read."
    if reader.times.assumed_zone:
        yield f"Times name no zone and were read as {reader.times.assumed_zone}; --timezone sets it."
    if reader.times.in_doubt:
        yield "Some are in the hour that the end of summer time repeats; they were read as the first of the two."


def report_events(name: str, report: "WriteReport") -> None:
    for bad in report.bad_lines[:SHOWN_LINES]:
        warn(f"{bad.place}: {bad.reason}")
    if not report.stored and not report.duplicates:
        raise LogError(f"{name} has no readable line")
    _say(f"{name} (events): {counted(report.stored, 'event')} stored, {report.duplicates:,} imported before")
    if report.bad_lines:
        count = sum(bad.count for bad in report.bad_lines)
        _say(f"  {counted(count, 'line')} could not be read; see the table dead_letters.")


def _holds(reader: LogReader, what: str) -> bool:
    return any(format and format.holds == what for format in (reader.format, *reader.formats.values()))


def report_import(job: "LogImport", importer: "Importer", *, show_lines: bool = True) -> None:
    reader, counts = job.reader, job.counts
    if show_lines:
        report_reading(reader)
    parts = [counted(counts.requests, "new request")] if _holds(reader, "requests") else []
    parts.append(f"{counts.refused:,} refused" if parts else counted(counts.refused, "new refusal"))
    parts += [f"{counts.would_refuse:,} more in a dry run"] if counts.would_refuse else []
    parts += [f"{counted(job.known, 'line')} imported before"] if job.known else []
    _say(f"{reader.name} ({reader.format_names or 'no format yet'}): {', '.join(parts)}")
    for note in (*_reading_notes(reader), *_import_notes(job, importer)):
        _say(f"  {note}")


def _import_notes(job: "LogImport", importer: "Importer") -> Iterator[str]:
    counts, is_paired = job.counts, any(format.paired for format in job.reader.formats.values())
    if job.replaced:
        yield "It replaces an earlier import of this log."
    if job.other_terms:
        again = "another --data directory sends" if importer.destination.name else "--replace reads"
        yield f"Lines imported before stay as they were read then ({job.other_terms}); {again} them again."
    if counts.in_both_logs:
        yield f"{counted(counts.in_both_logs, 'refusal')} in both of nginx's logs, and counted once."
    elif is_paired and counts.refused and any(map(importer.ledger.is_seen_at_other_times, job.logs)):
        yield (
            "nginx's other log shows the same requests at other times. If both are of the same traffic, they now "
            "count twice: import the error log again with --replace and the server's --timezone."
        )
    if counts.refused and (matched := sum(map(importer.ledger.matched, job.logs))):
        yield f"{counted(matched, 'refusal')} that a limiter reported too, and counted once, as the limiter's."
    if counts.uncounted_503 and is_paired and not (importer.has_error_log or _holds(job.reader, "refusals")):
        yield (
            f"Status 503, with which nginx refuses by default, is on {counted(counts.uncounted_503, 'line')}. "
            "Import the error log to count the refusals among them, or use --replace --status 503 --status 429."
        )
    if counts.uncounted_429:
        whose = "the backend gave" if 429 in importer.rejections.statuses else "--status leaves out"
        yield f"Not counted: {counted(counts.uncounted_429, 'answer')} with status 429 that {whose}."
    if counts.from_unlisted_proxies:
        yield (
            f"{counted(counts.from_unlisted_proxies, 'refusal')} went to a private address that forwards for others. "
            "If that is your proxy, name the callers with --replace --trusted-proxy private."
        )
    if counts.from_proxies:
        yield (
            f"{counted(counts.from_proxies, 'refusal')} stayed with a trusted proxy: no forwarded address was found. "
            "If the log has one, say where with --replace --field forwarded_for=PLACE."
        )
    if _holds(job.reader, "totals") and (counts.refused or counts.in_totals):
        yield f"Details are thinned. The log's own totals, stored as snapshots, count {counts.in_totals:,} refused."
    if job.reader.passed_over and not job.reader.records:
        yield f"None of its lines tells of a {'request' if _holds(job.reader, 'requests') else 'refusal'}."


class FollowReport:
    def __init__(self, importer: "Importer") -> None:
        self._importer = importer
        self._shown: dict[LogImport, int] = {}
        self._complaint = ""
        self._started = False

    def polled(self, jobs: Sequence["LogImport"], caught_up: bool) -> None:
        if self._complaint:
            self._complaint = ""
            warn("Going on again.")
        for job in jobs:
            self._show_unreadable(job)
        if caught_up and not self._started:
            self._started = True
            for job in jobs:
                if job.reader.format:
                    report_import(job, self._importer, show_lines=False)
            warn(f"Following {', '.join(dict.fromkeys(job.reader.name for job in jobs))}; Ctrl-C stops.")

    def ended(self, job: "LogImport", error: ThrottlewatchError | None) -> None:
        self._show_unreadable(job)
        del self._shown[job]
        if error:
            warn(str(error))
        elif job.reader.format:
            report_import(job, self._importer, show_lines=False)

    def stalled(self, error: ThrottlewatchError) -> None:
        if str(error) != self._complaint:
            self._complaint = str(error)
            warn(f"Waiting: {error}")

    def _show_unreadable(self, job: "LogImport") -> None:
        for number, cause in job.reader.unreadable.first[self._shown.get(job, 0) :]:
            warn(f"{job.reader.name}: line {number}: {cause}")
        self._shown[job] = len(job.reader.unreadable.first)


def report_blind_spots(path: Path, config: "LimiterConfig", has_plans: bool) -> None:
    from throttlewatch.replay.simulation import beyond_a_log

    for name, reason in beyond_a_log(config, has_plans).items():
        warn(f"{path}: the policy {name} will not behave as it would live: {reason}")


def _refusals(outcome: "ReplayResult") -> str:
    refused = outcome.refused.total()
    text = f"{refused:,} refused ({refused / outcome.requests:.1%})"
    return f"{text}, {outcome.would_refuse.total():,} log-only refusals" if outcome.would_refuse else text


def report_replay(reader: LogReader, outcome: "ReplayResult", replaced: bool) -> None:
    first, last = (f"{datetime.fromtimestamp(time, UTC):%F %T}" for time in (outcome.first_time, outcome.last_time))
    _say(f"{reader.name} ({reader.format_names}): {counted(outcome.requests, 'request')}, {_refusals(outcome)}")
    notes = [f"From {first} to {last} UTC.", *_reading_notes(reader)]
    for note in notes + ["It replaces an earlier replay of this log."] * replaced:
        _say(f"  {note}")
    if counts := (outcome.refused + outcome.would_refuse).most_common():
        click.echo()
        rows = [(name, outcome.refused[name], outcome.would_refuse[name]) for name, _ in counts]
        print_table(["policy", "refused", "log-only"], rows)


def report_plans(outcome: "ReplayResult", config: "LimiterConfig") -> None:
    listed, rows = {plan for policy in config.policies.values() for plan in policy.plans}, []
    for plan, requests in outcome.requests_by_plan.most_common():
        name, refused = plan if plan in listed else f"{plan or 'none'} (not listed)", +outcome.refused_by_plan[plan]
        rows.append((name, requests, refused.total(), len(refused)))
    if rows:
        click.echo()
        print_table(["plan", "requests", "refused", "clients refused"], rows)


def report_comparison(
    names: tuple[str, str],
    first: "ReplayResult",
    second: "ReplayResult",
    differences: Sequence["Difference"],
    output: str,
) -> None:
    if output == "json":
        print_json([asdict(difference) for difference in differences])
        return
    rows = [astuple(difference) for difference in differences]
    if output == "csv":
        from throttlewatch.analytics.user_sql.export import to_csv

        click.echo(to_csv(["client", "only_first", "only_second", "both"], rows).encode(), nl=False)
        return
    only = sum(row[1] for row in rows), sum(row[2] for row in rows)
    clients = [sum(1 for row in rows if row[column]) for column in (1, 2)]
    _say(f"{counted(first.requests, 'request')}; nothing was stored.")
    for at, outcome in enumerate((first, second)):
        _say(
            f"{'AB'[at]} is {names[at]}: {_refusals(outcome)}. "
            f"Refused only under {'AB'[at]}: {counted(only[at], 'request')} of {counted(clients[at], 'client')}."
        )
    if rows:
        click.echo()
        print_table(["client", "only A", "only B", "both"], rows)
