"""Which plan and contracts a customer had at each time, from the traces that they leave in events. No I/O."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from datetime import datetime
from operator import itemgetter
from typing import NamedTuple

from throttlewatch.caller_limits import PolicyVersion
from throttlewatch.events import CONTRACT


class Trace(NamedTuple):
    at: datetime
    policy: str
    plan: str
    """Empty if the policy lists none of theirs, and `CONTRACT` if a contract hides it."""
    contract: str | None = None
    """Its limit; empty if that is not known."""


class Subscription(NamedTuple):
    plan: str = ""
    contracts: Mapping[str, str | None] = {}
    """For each policy that has counted them, as in `Trace`."""


class PlanHistory:
    """In one service. The application gives a plan for a request, so one policy's trace holds for the others."""

    def __init__(self, traces: Iterable[Trace], versions: Iterable[PolicyVersion]) -> None:
        listed = {(name, plan) for one in versions for name, its in one.config.policies.items() for plan in its.plans}
        self._states: list[tuple[datetime, Subscription]] = []
        plan, contracts = "", dict[str, str | None]()
        for trace in sorted(traces, key=itemgetter(0)):
            if trace.plan != CONTRACT and (trace.plan or (trace.policy, plan) in listed):
                plan = trace.plan
            contracts = contracts | {trace.policy: trace.contract}
            self._states.append((trace.at, Subscription(plan, contracts)))

    def at(self, time: datetime) -> Subscription:
        """Before the first trace, as at that one."""
        place = max(bisect_right(self._states, time, key=itemgetter(0)) - 1, 0)
        return self._states[place][1] if self._states else Subscription()
