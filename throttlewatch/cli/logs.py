"""`throttlewatch import` and `throttlewatch replay`"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from datetime import tzinfo
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from throttlewatch import ThrottlewatchError
from throttlewatch.cli import log_reports as reports
from throttlewatch.cli.log_reports import progress_bar, report_reading
from throttlewatch.cli.options import service_name, with_settings
from throttlewatch.ingest.logs.entries import LogError
from throttlewatch.ingest.logs.files import (
    STANDARD_INPUT,
    Progress,
    display_name,
    is_regular_file,
    open_log,
    read_errors,
)
from throttlewatch.ingest.logs.formats import EVENTS, FAMILIES, FORMATS, nginx_error
from throttlewatch.ingest.logs.formats.base import Format
from throttlewatch.ingest.logs.formats.field_map import FIELDS
from throttlewatch.ingest.logs.ordering import OutOfOrder
from throttlewatch.ingest.logs.read_ahead import can_read_ahead, parsing_ahead, reading_ahead
from throttlewatch.ingest.logs.reader import LogReader, formats_at_start
from throttlewatch.ingest.logs.times import time_zone
from throttlewatch.limiter.policies.values import network
from throttlewatch.server.signals import interrupted_by_sigterm, stop_on_signal

if TYPE_CHECKING:
    from throttlewatch.analytics.engine.store import EventStore
    from throttlewatch.ingest.logs.entries import Entry
    from throttlewatch.ingest.logs.importer import Importer
    from throttlewatch.ingest.logs.rejections import ImportOptions
    from throttlewatch.server.settings import Settings

Result = TypeVar("Result")
Source = AbstractContextManager["BufferedReader[Any]"]

_ACCESS_LOGS = [name for name, format in FORMATS.items() if format.holds == "requests"]


def _format_option(names: Sequence[str]) -> Callable[[Any], Any]:
    return click.option(
        "--format",
        type=click.Choice(list(dict.fromkeys([*names, *FAMILIES])), case_sensitive=False),
        help="The log's format.  [default: recognised]",
    )


_zone_option = click.option(
    "--timezone",
    "zone",
    callback=lambda context, parameter, name: name and time_zone(name),
    help="The zone of times that name none, such as Asia/Tokyo or +09:00.  [default: local]",
)


def _fields(context: click.Context, parameter: click.Parameter, pairs: Sequence[str]) -> dict[str, str]:
    fields = {name.strip().lower(): key.strip() for name, _, key in (pair.partition("=") for pair in pairs)}
    if not (fields.keys() <= set(FIELDS) and all(fields.values())):
        raise click.BadParameter(f"expected NAME=KEY, where NAME is one of {', '.join(FIELDS)}")
    return fields


_field_option = click.option(
    "--field",
    "fields",
    metavar="NAME=KEY",
    multiple=True,
    callback=_fields,
    help="Where a JSON log keeps a part of a request, as in status=http.code; may be repeated.",
)


def log_options(command: Callable[..., None]) -> Any:
    """Add `--format`, `--field` and `--timezone` for an access log, passed as `format`, `fields` and `zone`."""
    return _format_option(_ACCESS_LOGS)(_field_option(_zone_option(command)))


def _networks(context: click.Context, parameter: click.Parameter, networks: Sequence[str]) -> list[str]:
    try:
        return list(map(network, networks))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command("import")
@click.argument("files", nargs=-1, required=True)
@_format_option([*FORMATS, EVENTS])
@_field_option
@_zone_option
@click.option(
    "--service", default="web", show_default=True, callback=service_name, help="The service that the logs are of."
)
@click.option(
    "--status",
    "statuses",
    type=click.IntRange(100, 999),
    multiple=True,
    help="A status that means a refusal; may be repeated.  [default: 429]",
)
@click.option(
    "--trusted-proxy",
    "trusted_proxies",
    metavar="NETWORK",
    multiple=True,
    callback=_networks,
    help="A proxy whose logged X-Forwarded-For is believed, or private, cloudflare or fastly; may be repeated.",
)
@click.option("--replace", is_flag=True, help="First remove what an earlier import of these logs stored.")
@click.option("--ignore-unreadable", is_flag=True, help="Accept a file in which most lines are other programs'.")
@click.option("--follow", "-f", is_flag=True, help="Keep reading as the logs grow and rotate. New lines can page.")
@click.option("--to", metavar="URL", help="Send the events to a server (http://...) or to Kafka (kafka://...).")
@with_settings
def import_(settings: "Settings", files: Sequence[str], follow: bool, to: str | None, **chosen: Any) -> None:
    """Store event files and other limiters' logs, plain or compressed. With - as a file, standard input is read.

    A line that was imported before, under any file name, is not counted again.
    """
    from throttlewatch.analytics.writing.log_ledger import has_rows
    from throttlewatch.ingest.logs.destinations import RemoteDestination, StoreDestination
    from throttlewatch.ingest.logs.importer import Importer
    from throttlewatch.ingest.logs.rejections import ImportOptions

    options = ImportOptions(**chosen)
    if follow and STANDARD_INPUT in files:
        raise click.UsageError("--follow takes files, not standard input")
    if follow and (options.replace or options.format == EVENTS):
        raise click.UsageError(f"--follow does not go with {'--replace' if options.replace else 'event files'}")
    if to and "://" not in to:
        raise ThrottlewatchError("--to takes a URL such as http://127.0.0.1:8429 or kafka://host:9092/topic")
    if to and options.replace:
        raise click.UsageError("--replace does not go with --to, since nothing that was sent can be taken back")
    with (
        settings.open_store() as store,
        closing(RemoteDestination(to, options.service) if to else StoreDestination(store)) as destination,
    ):
        importer = Importer(store, options, destination)
        if follow:
            _follow(importer, [Path(file) for file in files])
        else:
            try:
                _import_files(store, importer, files)
            except KeyboardInterrupt:
                raise ThrottlewatchError("interrupted part-way; the same command adds the rest") from None
            destination.settle()
            if not to and has_rows(store, replayed=True):
                reports.warn("this store also holds a replay, whose simulated events add to the real ones")


def _import_files(store: "EventStore", importer: "Importer", files: Sequence[str]) -> None:
    """A file that cannot be read does not stop the others."""
    remote = bool(importer.destination.name)
    failures, opened = [], []
    with progress_bar(files) as bar, ExitStack() as stack:
        for file in files:
            try:
                opened.append((file, *_look_at(file, stack, bar.update, importer.options)))
            except LogError as error:
                failures.append(str(error))
        # Read second, an error log finds its refusals' callers. Read first, it needs nothing to be taken back.
        opened.sort(key=lambda each: (each[2] == [nginx_error.FORMAT]) != remote)
        found = [format for _, _, formats in opened for format in formats or ()]
        importer.access_log_follows = remote and any(format.is_nginx_access_log for format in found)
        importer.has_error_log = nginx_error.FORMAT in found
        for file, source, formats in opened:
            try:
                if formats is None:
                    _import_events(store, importer, file, source)
                else:
                    _import_log(importer, file, source, bar.update)
            except LogError as error:
                failures.append(str(error))
        importer.write_deferred(importer.deferring)
    if failures:
        raise ThrottlewatchError("\n".join(failures))


def _look_at(
    file: str, stack: ExitStack, progress: Progress, options: "ImportOptions"
) -> tuple[Source, list[Format] | None]:
    """A file's bytes, for later, and its formats. Only a pipe stays open, as there may be thousands of files."""
    if is_regular_file(file):
        with open_log(file) as stream:
            return open_log(file, progress), formats_at_start(stream.peek(), options.format, options.fields)
    stream = stack.enter_context(open_log(file, progress))
    return nullcontext(stream), formats_at_start(stream.peek(), options.format, options.fields)


def _import_log(importer: "Importer", file: str, source: Source, progress: Progress) -> None:
    from throttlewatch.ingest.logs.log_import import LogImport

    job = LogImport(importer, reader := importer.reader(file))
    try:
        if can_read_ahead(reader):
            with parsing_ahead(reader, importer.suspect_statuses, progress) as blocks:
                job.run_on(blocks)
        else:
            with source as stream:
                job.run(stream)
    except LogError:
        if job.counts.requests or job.counts.refused:
            reports.report_import(job, importer)
        raise
    reports.report_import(job, importer)


def _import_events(store: "EventStore", importer: "Importer", file: str, source: Source) -> None:
    from throttlewatch.ingest.event_files import import_events

    name = display_name(file)
    if importer.destination.name:
        raise LogError(f"{name} holds events: POST it to /api/events, as --to is for logs")
    with source as stream, read_errors(file):
        reports.report_events(name, import_events(store, stream, name))


def _follow(importer: "Importer", paths: Sequence[Path]) -> None:
    from throttlewatch.ingest.logs.follow import LogFollower

    stop = stop_on_signal(second_kills=True)  # Which loses nothing either.
    LogFollower(importer, paths, reports.FollowReport(importer)).run(stop)


@click.command()
@click.argument("log")
@click.option("--policy", required=True, type=click.Path(path_type=Path), help="The policy file.")
@click.option(
    "--compare",
    "other",
    type=click.Path(path_type=Path),
    help="A second policy file: show who is refused under one and not the other, and store nothing.",
)
@click.option(
    "--output",
    type=click.Choice(["table", "csv", "json"], case_sensitive=False),
    default="table",
    help="The form of a comparison.",
)
@click.option("--plans", "plans_file", type=click.Path(path_type=Path), help="A CSV file of callers and their plans.")
@click.option("--plan", default="", help="The plan of every caller that --plans does not list.")
@log_options
@with_settings
def replay(
    settings: "Settings",
    log: str,
    policy: Path,
    other: Path | None,
    output: str,
    plans_file: Path | None,
    plan: str,
    format: str | None,
    fields: dict[str, str],
    zone: tzinfo | None,
) -> None:
    """Run an access log through a policy file, on the log's clock, and store the simulated events.

    LOG is plain or compressed, or - for standard input. A second replay of the same log replaces the first.
    """
    from throttlewatch.limiter.policies.schema import load_config
    from throttlewatch.replay.plans import CallerPlans
    from throttlewatch.replay.simulation import compare

    if output != "table" and not other:
        raise click.UsageError("--output is the form of a comparison, so it needs --compare")
    config, reader = load_config(policy), LogReader(log, format, zone, fields)
    plans = CallerPlans.read(plans_file, plan) if plans_file or plan else None
    reports.report_blind_spots(policy, config, bool(plans))
    if other:
        other_config = load_config(other)
        reports.report_blind_spots(other, other_config, bool(plans))
        comparison = with_requests(reader, lambda batches: compare(batches, config, other_config, plans))
        reports.report_comparison((str(policy), str(other)), *comparison, output)
        return

    from throttlewatch.replay.storing import require_no_real_events, store_replay

    with interrupted_by_sigterm(), settings.open_store() as store:
        if not can_read_ahead(reader):
            require_no_real_events(store)  # Before the long wait.
        replayed = with_requests(reader, lambda batches: store_replay(store, batches, reader.opening, config, plans))
    reports.report_replay(reader, *replayed)
    reports.report_plans(replayed[0], config)


def with_requests(reader: LogReader, use: Callable[[Iterator[list["Entry"]]], Result]) -> Result:
    """If a log that is being read ahead proves far out of order, `use` is called again, after a whole sort."""
    if can_read_ahead(reader):
        with suppress(OutOfOrder), progress_bar([reader.path]) as bar, reading_ahead(reader, bar.update) as batches:
            result = use(batches)
            report_reading(reader)
            return result
    with progress_bar([reader.path]) as bar:
        batches = reader.requests(bar.update)
    report_reading(reader)
    return use(reports.with_progress(batches, reader.records))
