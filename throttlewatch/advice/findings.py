"""Signs in the events that a limiter is set up wrongly, each with its fix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from throttlewatch.analytics.queries.demand.keys import DemandCoverage, KeyPeaks
from throttlewatch.analytics.queries.demand.reports import ReportedPolicy
from throttlewatch.analytics.queries.tuning import TuningQueries
from throttlewatch.limiter.policies.addresses import NO_ADDRESS
from throttlewatch.limiter.policies.paths import OTHER
from throttlewatch.overrides.requests import read_network

PROXY_SHARE = 0.9
OFFICE_USERS = 5
BUSY_REQUESTS = 100
BUSY_SHARE = 0.05


@dataclass(frozen=True)
class SetupProblem:
    kind: Literal["proxy_address", "multiplied_limit", "shared_address", "unlimited_endpoint"]
    service: str
    subject: str
    problem: str
    fix: str


def proxy_address(terms: ReportedPolicy, coverage: DemandCoverage, keys: Sequence[KeyPeaks]) -> SetupProblem | None:
    """One address with nearly all the requests, nearly all the time. An attacker has them only for a while."""
    busiest = max((group for group in keys if group.name), key=lambda group: group.requests, default=None)
    if busiest is None or terms.key_kind not in ("ip", "auto", "client", "api_key"):
        return None
    address, share = busiest.name or "", busiest.requests / max(coverage.requests, 1)
    if coverage.requests < BUSY_REQUESTS or share < PROXY_SHARE or busiest.minutes < PROXY_SHARE * coverage.minutes:
        return None
    if address == NO_ADDRESS.key:
        fix = "Requests come with no address, as through a Unix socket: set `trusted_proxies: [unix]`."
    elif read_network(address):
        fix = f'If that is your proxy, have it send X-Forwarded-For and add `"{address}"` to `trusted_proxies`.'
    else:
        return None
    problem = f"{share:.0%} of the requests under {terms.policy} are keyed on {address}, so callers share one budget."
    return SetupProblem("proxy_address", terms.service, address, problem, fix)


def from_events(queries: TuningQueries) -> Iterator[SetupProblem]:
    for service, stores, hosts in queries.separate_counters():
        if stores > 1:
            where = f"{hosts} hosts" if hosts == stores else f"{stores} processes"
            problem = f"{where} each count by themselves, so callers get up to {stores} times each limit."
            fix = "Set `store: redis://HOST:6379`."
            if hosts == 1:
                fix += " If they are the workers of one server, it is enough to leave `store` out."
            yield SetupProblem("multiplied_limit", service, service, problem, fix)
    for service, policy, address, users in queries.shared_addresses(OFFICE_USERS):
        problem = f"{policy} refused {users:,} signed-in users who share the address {address}."
        fix = (
            f'Give {policy} `key: auto`, or name the network (`networks: {{office: ["{address}"]}}`) '
            "and give it a looser limit under the policy's `networks`."
        )
        yield SetupProblem("shared_address", service, address, problem, fix)
    for service, endpoint, requests, share in queries.unlimited_endpoints():
        if requests >= BUSY_REQUESTS and share >= BUSY_SHARE and endpoint != OTHER:
            problem = f"No policy covers {endpoint}, which has {requests:,} requests ({share:.0%} of all)."
            fix = "Add a policy that matches it, with `mode: log_only` at first, or list it under `exclude.paths`."
            yield SetupProblem("unlimited_endpoint", service, endpoint, problem, fix)
