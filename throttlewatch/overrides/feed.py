"""What limiters, firewalls and proxies fetch."""

import ipaddress
from datetime import datetime

from throttlewatch.events.overrides import Feed, FeedReport
from throttlewatch.overrides import nginx
from throttlewatch.overrides.allowlist import FOLLOWER_GONE_AFTER, Allowlist
from throttlewatch.state.database import StateDatabase
from throttlewatch.state.override_records import Follower
from throttlewatch.state.tables import overrides


def latest_cursor(state: StateDatabase) -> str:
    with state.reading() as db:
        return overrides.latest_cursor(db)


def changes(state: StateDatabase, service: str, after: str, now: datetime) -> Feed:
    with state.reading() as db:
        cursor, number = overrides.latest_cursor(db), overrides.change_at(db, after)
        ids: list[str] = []
        if number is None:
            changed = overrides.in_force(db, now, service=["", service])
        else:
            ids, changed = overrides.changed_after(db, number)
    added = [each.entry() for each in reversed(changed) if each.expires_at > now and each.service in ("", service)]
    return Feed(cursor, number is None, added, sorted(set(ids) - {entry.id for entry in added}))


def note_report(state: StateDatabase, report: FeedReport, now: datetime) -> None:
    """A limiter that has shut down is not running, but its proxies are still known."""
    with state.writing() as db:
        follower = Follower(
            source=report.source,
            service=report.service,
            host=report.host,
            pid=report.pid,
            change=overrides.change_at(db, report.cursor) or 0,
            seen_at=now - 2 * FOLLOWER_GONE_AFTER if report.final else now,
            trusted_proxies=report.trusted_proxies,
        )
        overrides.set_follower(db, follower)


def blocked_networks(state: StateDatabase, service: str, now: datetime) -> list[str]:
    """Those blocked for every service, and for this one."""
    with state.reading() as db:
        blocks = overrides.in_force(db, now, action="block", service=["", service])
    texts = {block.ip for block in blocks if block.ip}
    return sorted(texts, key=lambda text: ipaddress.get_mixed_type_key(ipaddress.ip_network(text)))


def blocks_for_nginx(state: StateDatabase, service: str, now: datetime, proxies_of: str = "") -> str:
    """It names the proxies of every service, or only `proxies_of` one."""
    with state.reading() as db:
        proxies = Allowlist(db, [], now).proxies_of(proxies_of)
    denied = (f"deny {network};" for network in blocked_networks(state, service, now))
    return "\n".join([nginx.comment("The blocks in force."), *nginx.real_ip_note(proxies), *denied, ""])
