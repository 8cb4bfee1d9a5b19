"""Faults that every process can see, in its `PipelineStatus`.

Whether an intake works is settled by its probes alone. Errors, disks and lag only explain why it does not.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from throttlewatch.health import disks
from throttlewatch.health.faults import Fault, check, some_of
from throttlewatch.health.status import CLOCK_TOLERANCE_SECONDS, PipelineStatus, intake_of
from throttlewatch.text import counted

_INTAKES = {"http": "HTTP", "kafka": "Kafka"}
_CHECK_CLICKHOUSE = "check ClickHouse and its log, and the `clickhouse` setting"


@check(
    "clickhouse-unreachable",
    PipelineStatus,
    description="ClickHouse does not answer. No alert fires or resolves until it does.",
    resolve_after="1m",
    severity="critical",
    is_blinding=True,
)
def clickhouse_unreachable(status: PipelineStatus) -> Iterator[Fault]:
    if status.store_error:
        yield Fault("ClickHouse cannot be read", _CHECK_CLICKHOUSE, status.store_error)


@check(
    "ingest-stalled",
    PipelineStatus,
    description="Events do not reach the store, so breaches go unseen. They wait in their spools, or in Kafka.",
    resolve_after="30s",
    severity="critical",
    labels=("intake",),
    is_blinding=True,
)
def ingest_stalled(status: PipelineStatus) -> Iterator[Fault]:
    for intake, name in _INTAKES.items():
        overdue = sorted(route for route in status.overdue_routes if intake_of(route) == intake)
        if not status.store_error and (overdue or any(intake in process.failing for process in status.running)):
            why = full_disk(status) or _why_stalled(status, intake, overdue)
            cause = f"Events sent by {name} are not being stored. {why.cause}"
            yield replace(why, cause=cause, labels=(("intake", intake),))


def full_disk(status: PipelineStatus) -> Fault | None:
    """Of a disk that holds events. Errors seldom say which one is full."""
    for place, disk in status.disks:
        if disk.is_full and disk.use != "temporary":
            return Fault(f"{disks.NAMES[disk.use]} is full", disks.REMEDIES[disk.use], place + disk.describe())
    return None


def _why_stalled(status: PipelineStatus, intake: str, overdue: list[str]) -> Fault:
    if status.write_error:
        return Fault("ClickHouse takes no writes", _CHECK_CLICKHOUSE, status.write_error)
    by_intake = {
        "http": ("The intake fails", "read that process's log, and restart it"),
        "kafka": ("Kafka fails", "check the brokers, the topic and the `kafka` setting"),
    }
    for part, (cause, step) in ("store", ("ClickHouse refuses them", _CHECK_CLICKHOUSE)), (intake, by_intake[intake]):
        for process in status.running:
            if error := process.errors.get(part):
                return Fault(cause, step, f"on {process.name}, {error}")
    if not any(intake_of(route) == intake for process in status.running for route in process.routes):
        gone = some_of(each.name for each in status.processes if "ingest" in each.parts and not each.is_running)
        step = "start `throttlewatch serve` with its ingest part; if it runs, check its /readyz and `clickhouse`"
        return Fault("No ingest process reports that it takes them", step, gone and f"the last was {gone}")
    if intake == "kafka":
        waiting = "" if status.kafka_lag is None else f"{counted(status.kafka_lag, 'record')} waiting; "
        step = "if the lag is falling, wait or add ingest processes; if not, see who else is in `kafka_group`"
        detail = f"{waiting}partitions {some_of(route.partition('/')[2] for route in overdue)}"
        return Fault("The workers are behind, or do not read every partition", step, detail)
    return Fault("Probes are accepted and do not arrive", "check that every process has the same `clickhouse`")


@check(
    "disk-filling",
    PipelineStatus,
    description="A disk is running out of room. When the one that holds events is full, no more are stored.",
    labels=("disk",),
)
def disk_filling(status: PipelineStatus) -> Iterator[Fault]:
    for use, name in disks.NAMES.items():
        if low := [(place, disk) for place, disk in status.disks if disk.use == use and disk.is_low]:
            least = min(disk.free_bytes for _, disk in low)
            detail = some_of((place + disk.describe() for place, disk in low), 3)
            cause = f"{name} is {'nearly full' if least else 'full'}"
            yield Fault(cause, disks.REMEDIES[use], detail, (("disk", use),), least)


@check(
    "intake-unprobed",
    PipelineStatus,
    description="An intake cannot be probed, so a stall in it may be noticed late, or be taken for silent sources.",
    window="2m",
    severity="info",
    labels=("intake",),
)
def intake_unprobed(status: PipelineStatus) -> Iterator[Fault]:
    for intake, why in {intake: why for each in status.running for intake, why in each.unprobed.items()}.items():
        step = "grant the account in `kafka` Write on its topic"
        yield Fault(f"{_INTAKES[intake]} takes no probes", step, why, (("intake", intake),))


@check(
    "clock-skew",
    PipelineStatus,
    description="A clock is wrong, so events are judged late, or not stored at all.",
    window="0",
    labels=("service",),
)
def clock_skew(status: PipelineStatus) -> Iterator[Fault]:
    if abs(ahead := status.own_clock_ahead_seconds) > CLOCK_TOLERANCE_SECONDS:
        cause = f"This process's clock is {_length(abs(ahead))} {'ahead of' if ahead > 0 else 'behind'} ClickHouse's"
        yield Fault(cause, "run NTP on both hosts", value=round(ahead))
    step = "set that host's clock, and run NTP on it"
    for row in status.senders_ahead:
        cause = f"A sender's clock is {_length(row['seconds'])} ahead, so its breaches are judged that much later"
        yield Fault(cause, step, some_of(row["senders"]), (("service", row["service"]),), row["seconds"])
    yield from _set_aside(status, "A sender's clock is so far off that its events are set aside", step, clock=True)


@check(
    "dead-letters",
    PipelineStatus,
    description="Lines that cannot be read are set aside, so counts may be too low.",
    window="0",
    resolve_after="15m",
    labels=("service",),
)
def dead_letters(status: PipelineStatus) -> Iterator[Fault]:
    step = "fix the sender; the lines are in the table `dead_letters`, and can be sent again"
    return _set_aside(status, "Lines cannot be read as events", step, clock=False)


def _set_aside(status: PipelineStatus, cause: str, step: str, *, clock: bool) -> Iterator[Fault]:
    for row in status.dead_letters:
        if row["wrong_clock"] == clock:
            labels = (("service", row["service"]),) if row["service"] else ()
            yield Fault(cause, step, f"{some_of(row['senders'])}: {row['reason']}", labels, row["count"])


@check(
    "posts-refused",
    PipelineStatus,
    description="A sender's events are refused, so its breaches go unseen. They wait in its spool.",
    window="1m",
    resolve_after="1m",
)
def posts_refused(status: PipelineStatus) -> Iterator[Fault]:
    if refused := [sender for process in status.running for sender in process.refused_senders]:
        step = "fix the sender; an application's `THROTTLEWATCH_INGEST_TOKEN` must be an ingest token for its service"
        yield Fault("Posts of events keep being refused", step, some_of(refused), value=len(refused))


def _length(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    return " ".join(f"{amount} {unit}" for amount, unit in ((hours, "h"), (minutes, "min")) if amount)
