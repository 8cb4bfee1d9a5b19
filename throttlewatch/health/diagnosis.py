"""From the pipeline's status to its faults. No I/O.

Whether an intake works is settled by its probes alone. Errors, disks and lag only explain why it does not.
"""

from collections.abc import Collection, Iterator

from throttlewatch.health import disks
from throttlewatch.health.disks import Disk
from throttlewatch.health.faults import Fault, some_of
from throttlewatch.health.status import CLOCK_TOLERANCE_SECONDS, PipelineStatus, intake_of
from throttlewatch.text import counted

RULES = (
    "clickhouse-unreachable",
    "ingest-stalled",
    "intake-unprobed",
    "disk-filling",
    "clock-skew",
    "dead-letters",
    "posts-refused",
)
INTAKES = {"http": "HTTP", "kafka": "Kafka"}

CHECK_CLICKHOUSE = "check ClickHouse and its log, and the `clickhouse` setting"
_SET_CLOCK = "set that host's clock, and run NTP on it"


def full_disk(status: PipelineStatus) -> tuple[str, str, str] | None:
    """Cause, next step and detail, if a disk that holds events is full. Errors seldom say which one."""
    for place, disk in _disks(status):
        if disk.is_full and disk.use != "temporary":
            return f"{disks.NAMES[disk.use]} is full", disks.REMEDIES[disk.use], place + disk.describe()
    return None


def store_fault(error: str) -> Fault:
    return Fault("clickhouse-unreachable", "ClickHouse cannot be read", CHECK_CLICKHOUSE, error)


def stalls(status: PipelineStatus, overdue_routes: Collection[str], write_error: str) -> Iterator[Fault]:
    """`write_error` is why this process cannot store its own report, which is then why others' are missing too."""
    for intake in INTAKES:
        overdue = sorted(route for route in overdue_routes if intake_of(route) == intake)
        if overdue or any(intake in process.failing for process in status.running):
            cause, next_step, detail = _why_stalled(status, intake, overdue, write_error)
            what = f"Events sent by {INTAKES[intake]} are not being stored. {cause}"
            yield Fault("ingest-stalled", what, next_step, detail, (("intake", intake),))


def _why_stalled(status: PipelineStatus, intake: str, overdue: list[str], write_error: str) -> tuple[str, str, str]:
    if found := full_disk(status):
        return found
    if write_error:
        return "ClickHouse takes no writes", CHECK_CLICKHOUSE, write_error
    for process in status.running:
        if error := process.errors.get("store"):
            return "ClickHouse refuses them", CHECK_CLICKHOUSE, f"on {process.name}, {error}"
    for process in status.running:
        if error := process.errors.get(intake):
            if intake == "kafka":
                step = "check the brokers, the topic and the `kafka` setting"
                return "Kafka fails", step, f"on {process.name}, {error}"
            return "The intake fails", "read that process's log, and restart it", f"on {process.name}, {error}"
    if not any(intake_of(route) == intake for process in status.running for route in process.routes):
        gone = some_of(each.name for each in status.processes if "ingest" in each.parts and not each.is_running)
        step = "start `throttlewatch serve` with its ingest part; if it runs, check its /readyz and `clickhouse`"
        return "No ingest process reports that it takes them", step, gone and f"the last was {gone}"
    if intake == "kafka":
        waiting = f"{counted(status.kafka_lag.records, 'record')} waiting; " if status.kafka_lag else ""
        step = "if the lag is falling, wait or add ingest processes; if not, see who else is in `kafka_group`"
        partitions = some_of(route.partition("/")[2] for route in overdue)
        return "The workers are behind, or do not read every partition", step, f"{waiting}partitions {partitions}"
    return "Probes are accepted and do not arrive", "check that every process has the same `clickhouse`", ""


def warnings(status: PipelineStatus) -> Iterator[Fault]:
    """Faults that do not stop the pipeline, or not yet."""
    for use, name in disks.NAMES.items():
        if low := [(place, disk) for place, disk in _disks(status) if disk.use == use and disk.is_low]:
            state = "full" if any(not disk.free_bytes for _, disk in low) else "nearly full"
            detail = some_of((place + disk.describe() for place, disk in low), 3)
            least = min(disk.free_bytes for _, disk in low)
            yield Fault("disk-filling", f"{name} is {state}", disks.REMEDIES[use], detail, (("disk", use),), least)
    for intake, why in {intake: why for each in status.running for intake, why in each.unprobed.items()}.items():
        step = "grant the account in `kafka` Write on its topic"
        yield Fault("intake-unprobed", f"{INTAKES[intake]} takes no probes", step, why, (("intake", intake),))
    if abs(ahead := status.own_clock_ahead_seconds) > CLOCK_TOLERANCE_SECONDS:
        cause = f"This process's clock is {_length(abs(ahead))} {'ahead of' if ahead > 0 else 'behind'} ClickHouse's"
        yield Fault("clock-skew", cause, "run NTP on both hosts", value=round(ahead))
    yield from _sender_faults(status)


def _sender_faults(status: PipelineStatus) -> Iterator[Fault]:
    if refused := [sender for process in status.running for sender in process.refused_senders]:
        step = "mend the sender; an application's `THROTTLEWATCH_INGEST_TOKEN` must be this server's ingest token"
        yield Fault("posts-refused", "Posts of events keep being refused", step, some_of(refused), value=len(refused))
    for service, senders, seconds in status.senders_ahead:
        cause = f"A sender's clock is {_length(seconds)} ahead, so its breaches are judged that much later"
        yield Fault("clock-skew", cause, _SET_CLOCK, some_of(senders), (("service", service),), seconds)
    for row in status.dead_letters:
        labels = (("service", row["service"]),) if row["service"] else ()
        detail = f"{some_of(row['senders'])}: {row['reason']}"
        if row["wrong_clock"]:
            cause = "A sender's clock is so far off that its events are set aside"
            yield Fault("clock-skew", cause, _SET_CLOCK, detail, labels, row["count"])
        else:
            step = "mend the sender; the lines are in the table `dead_letters`, and can be sent again"
            yield Fault("dead-letters", "Lines cannot be read as events", step, detail, labels, row["count"])


def _disks(status: PipelineStatus) -> list[tuple[str, Disk]]:
    own = [(f"on {process.name}, ", disk) for process in status.running for disk in process.disks]
    return own + [("", disk) for disk in status.server_disks]


def _length(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    return " ".join(f"{amount} {unit}" for amount, unit in ((hours, "h"), (minutes, "min")) if amount)
