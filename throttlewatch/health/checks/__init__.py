"""Every health rule, each one function from evidence to faults. No I/O."""

from collections.abc import Iterable

import msgspec

from throttlewatch.health.checks import pipeline, scheduler, senders
from throttlewatch.health.faults import REGISTRY as CHECKS
from throttlewatch.health.faults import Fault, HealthEvidence

__all__ = ["CHECKS", "blinding", "diagnose", "faults_in", "pipeline", "scheduler", "senders", "shipped_rules"]


def diagnose(evidence: HealthEvidence) -> dict[str, list[Fault]]:
    """The faults of each rule that this evidence decides."""
    found = {
        name: [msgspec.structs.replace(fault, rule=name) for fault in check.find(evidence)]
        for name, check in CHECKS.items()
        if isinstance(evidence, check.evidence)
    }
    return {name: faults for name, faults in found.items() if faults or evidence.rules_out(name)}


def faults_in(evidence: HealthEvidence) -> list[Fault]:
    return [fault for faults in diagnose(evidence).values() for fault in faults]


def blinding(faults: Iterable[Fault]) -> list[Fault]:
    return [fault for fault in faults if CHECKS[fault.rule].is_blinding]


def shipped_rules() -> dict[str, dict[str, str]]:
    """As the entries of a rules file."""
    keys = "description", "window", "resolve_after", "severity"
    return {
        name: {"kind": "health"} | {key: getattr(check, key) for key in keys}
        for name, check in CHECKS.items()
        if not check.is_direct
    }
