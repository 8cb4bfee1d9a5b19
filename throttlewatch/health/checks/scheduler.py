"""Faults of the scheduler: in its rules, its receivers, its state database and its evaluations."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from throttlewatch.health.checks.pipeline import clickhouse_unreachable, full_disk
from throttlewatch.health.faults import Fault, HealthEvidence, check, some_of
from throttlewatch.health.status import PipelineStatus
from throttlewatch.text import counted


@dataclass(frozen=True)
class RuleErrors(HealthEvidence):
    by_name: Mapping[str, str]


@dataclass(frozen=True)
class ReceiverErrors(HealthEvidence):
    by_name: Mapping[str, str]
    refused: Sequence[tuple[str, str, str]] = ()
    """The receiver, the queue and the error of each notification that was given up lately."""


@dataclass(frozen=True)
class SchedulerStatus(HealthEvidence):
    process: PipelineStatus
    state_is_shared: bool
    state_error: str = ""
    stalled_seconds: float = 0
    """Since an evaluation last finished, if that is too long."""
    evaluation_error: str = ""


@check(
    "rule-failing",
    RuleErrors,
    description="A rule cannot be evaluated. Its alerts neither fire nor resolve until it can.",
    resolve_after="1m",
    severity="critical",
    labels=("failing_rule",),
    is_blinding=True,
)
def rule_failing(errors: RuleErrors) -> Iterator[Fault]:
    step = "fix the rule in the `rules` file, and run `throttlewatch check` on it"
    for name, error in errors.by_name.items():
        yield Fault("A rule cannot be evaluated", step, error[:1000], (("failing_rule", name),))


@check(
    "receiver-failing",
    ReceiverErrors,
    description="A receiver does not take its notifications.",
    window="2m",
    resolve_after="1m",
    labels=("receiver",),
)
def receiver_failing(errors: ReceiverErrors) -> Iterator[Fault]:
    step = "check it under `receivers`, and try it with `throttlewatch alerts send-test`"
    for name, error in errors.by_name.items():
        yield Fault("Its last delivery failed", step, error[:1000], (("receiver", name),))


@check(
    "notification-failed",
    ReceiverErrors,
    description="A receiver refused a notification, which was given up. Whoever it was for has not been told.",
    window="0",
    resolve_after="0",
    severity="critical",
    labels=("receiver",),
)
def notification_failed(errors: ReceiverErrors) -> Iterator[Fault]:
    step = "check the receiver, then press Send again on this alert's page, or run `throttlewatch alerts send-again ID`"
    for name in dict.fromkeys(receiver for receiver, _, _ in errors.refused):
        own = [(queue, error) for receiver, queue, error in errors.refused if receiver == name]
        cause = f"It refused {counted(len(own), 'notification')} about {some_of(queue for queue, _ in own)}"
        yield Fault(cause, step, own[-1][1], (("receiver", name),), len(own))


@check(
    "state-unavailable",
    SchedulerStatus,
    description="A scheduler cannot use the state database, so it raises and sends no alerts. It catches up later.",
    severity="critical",
    labels=("host",),
    is_blinding=True,
    is_direct=True,
)
def state_unavailable(status: SchedulerStatus) -> Iterator[Fault]:
    cause = "The state database cannot be used"
    if not status.state_error:
        return
    if status.state_is_shared:
        yield Fault(cause, "check the server that the `state` setting names", status.state_error)
    elif full := full_disk(status.process):
        yield replace(full, cause=f"{cause}. {full.cause}")
    else:
        yield Fault(cause, "check the disk that holds `data`", status.state_error)


@check(
    "evaluation-stalled",
    SchedulerStatus,
    description="The rules are not being evaluated, so no alert fires or resolves. It catches up afterwards.",
    severity="critical",
    labels=("host",),
    is_blinding=True,
    is_direct=True,
)
def evaluation_stalled(status: SchedulerStatus) -> Iterator[Fault]:
    cause = f"No evaluation has finished for {status.stalled_seconds:.0f} s"
    if status.state_error or not status.stalled_seconds:
        return
    if store := next(clickhouse_unreachable(status.process), None):
        yield replace(store, cause=f"{cause}. {store.cause}")
    elif status.evaluation_error:
        yield Fault(f"{cause}. Each fails", "read the traceback in the log", status.evaluation_error)
    else:
        step = "look for a slow rule in the `rules` file, and at ClickHouse's load; if neither, restart the process"
        yield Fault(cause, step)
