"""Drafts a first policy file from an access log, by measuring its demand with the real limiter."""

import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from throttlewatch import ThrottlewatchError
from throttlewatch.advice.recommend import LEAST_REQUESTS, Advice
from throttlewatch.advice.report import AdviceReport, advise
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.batch import EARLIEST
from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.limiter.policies.paths import EndpointNames, segments_of
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.policies.values import MAX_LIMIT
from throttlewatch.replay.storing import store_replay
from throttlewatch.text import printable

MOST_ENDPOINT_POLICIES = 8
WRITES = ("POST", "PUT", "PATCH", "DELETE")

_PLAIN_PATH = re.compile(r"(?:/(?:[\w.~-]{1,64}|\{id\}))+", re.ASCII)


@dataclass(frozen=True)
class PolicyDraft:
    policy_file: str
    report: AdviceReport


def draft(in_time_order: Iterable[list[Entry]], endpoints: dict[str, dict[str, Any]], service: str) -> PolicyDraft:
    """One policy for everyone, and the `endpoints` that `busy_writes` has found in the same requests."""
    policies = {"everyone": {}, **endpoints}
    measuring = {name: {**policy, "key": "ip", "limit": f"{MAX_LIMIT}/minute"} for name, policy in policies.items()}
    config = LimiterConfig.model_validate({"service": service, "policies": measuring})
    with tempfile.TemporaryDirectory() as directory, EventStore(Path(directory)) as store:
        store_replay(store, in_time_order, [service], config)
        report = advise(store, EARLIEST)
    measured = {advice.terms.policy: advice for advice in report.policies}
    if measured["everyone"].recommended is None:
        raise ThrottlewatchError(measured["everyone"].summary)
    lines = [
        "# Drafted from an access log. To watch it before it refuses anyone, set `mode: log_only`.",
        *(f"# {note}" for note in measured["everyone"].notes),
        *(f"# {finding.problem} {finding.fix}" for finding in report.findings),
        *yaml.safe_dump({"service": service, "mode": "enforce"}, sort_keys=False).splitlines(),
        "policies:",
    ]
    for name, policy in policies.items():
        lines += [f"  {line}" for line in _section(name, policy, measured[name])]
    return PolicyDraft("".join(f"{printable(line)}\n" for line in lines), report)


def busy_writes(batches: Iterable[list[Entry]]) -> dict[str, dict[str, Any]]:
    """A policy's `match` for each busy endpoint that takes writes, where guessing and spam go."""
    names, counts = EndpointNames(), Counter[tuple[str, str]]()
    for batch in batches:
        writes = Counter(
            (entry.method, entry.path) for entry in batch if entry.method in WRITES and entry.status != 404
        )
        for (method, path), count in writes.items():
            counts[method, names.name(segments_of(path))] += count
    busy = [pair for pair, count in counts.most_common() if count >= LEAST_REQUESTS and _PLAIN_PATH.fullmatch(pair[1])]
    policies: dict[str, dict[str, Any]] = {}
    for method, endpoint in busy[:MOST_ENDPOINT_POLICIES]:
        name = "-".join(re.findall(r"[a-z0-9]+", f"{method} {endpoint}".lower()))[:100]
        policies[f"{name}-{len(policies)}" if name in policies else name] = {
            "match": {"path": _numbered_captures(endpoint), "methods": [method]}
        }
    return policies


def _numbered_captures(endpoint: str) -> str:
    numbers = itertools.chain([""], itertools.count(2))
    return re.sub(r"\{id\}", lambda _: f"{{id{next(numbers)}}}", endpoint)


def _section(name: str, policy: dict[str, Any], advice: Advice) -> list[str]:
    if advice.recommended is None:
        return [f"# {name} is left out. {advice.summary}"]
    values = {**policy, "key": "ip", "algorithm": "sliding_window", "limit": f"{advice.recommended}/minute"}
    touched = advice.touched(advice.recommended).at_most
    return [
        f"# Ordinary addresses peak at {advice.ordinary_peak:,} a minute. This refuses {touched:,} of {advice.keys:,}.",
        *(f"# Left out: {outlier.key} at {outlier.peak:,}, {outlier.reason}" for outlier in advice.outliers),
        *yaml.safe_dump({name: values}, sort_keys=False, default_flow_style=None, width=120).splitlines(),
    ]
