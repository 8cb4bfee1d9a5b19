"""Queries that do not end by themselves, and the processes that run users' queries."""

from contextlib import suppress

import psutil

from tests.support.services import wait_for

ENDLESS = "SELECT sum(sipHash64(number)) FROM numbers(1000000000000000)"
UNINTERRUPTIBLE = (
    "SELECT sum(editDistance(repeat('a', 30000) || toString(number), repeat('b', 30000))) FROM numbers(10000)"
)


def sandboxes(parent):
    found = []
    for child in parent.children():
        with suppress(psutil.Error):
            found += [child] if any(part.endswith("sandbox/child.py") for part in child.cmdline()) else []
    return found


def busy_sandbox(parent, other_than=()):
    """Waits for one that has worked for longer than starting takes."""
    before = {child: child.cpu_times().user for child in sandboxes(parent)}

    def busy():
        working = (child for child in sandboxes(parent) if child.cpu_times().user > before.get(child, 0) + 0.7)
        return next((child for child in working if child not in other_than), None)

    return wait_for(busy, "a query to run")


def ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
