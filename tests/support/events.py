"""Events with every field that a test does not care about filled in."""

import itertools
from datetime import UTC, datetime

from throttlewatch.events import Attempt, Rejection, Snapshot, Usage
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.reporting.versions import policy_report

NOON = datetime(2026, 6, 1, 12, tzinfo=UTC)
_seq = itertools.count()


def _common(fields):
    return {"v": 1, "source": "test", "seq": next(_seq), "ts": NOON, "service": "shop", "endpoint": "/login", **fields}


def rejection(**fields):
    return Rejection(**_common({"policy": "login", "enforced": True, "client": "acme", "status": 429, **fields}))


def attempt(**fields):
    known = {"policy": "account", "enforced": True, "client": fields.get("ip", ""), "target": "ann", "refunded": False}
    return Attempt(**_common(known | fields))


def snapshot(**fields):
    counts = {"requests": 1, "rejected": 0, "would_reject": 0}
    return Snapshot(**_common({"policy": "login", "seconds": 10, **counts, **fields}))


def usage(keys, refused=None, **fields):
    """`keys` has what each used, and `refused` how often any was refused."""
    refusals = [(refused or {}).get(key, 0) for key in keys]
    lists = {"keys": list(keys), "used": list(keys.values()), "refused": refusals}
    common = _common({"policy": "quota", "limit": 100, "period": 86_400.0, "key_kind": "user", **lists, **fields})
    return Usage(**{name: value for name, value in common.items() if name in Usage.__struct_fields__})


def reported(ts=NOON, source="test", service="shop", **keys):
    """The report of a policy file with these keys, which takes effect at `ts`."""
    return policy_report(LimiterConfig(service=service, **keys), source, next(_seq), ts.timestamp())
