"""What the tables of people take and return. Loads no database library."""

import getpass
import os
import secrets
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from throttlewatch.times import iso

Role = Literal["bouncer", "ingest", "viewer", "responder", "admin"]
ROLES: tuple[Role, ...] = ("viewer", "responder", "admin")
"""The roles of people. Each may do all that those before it may."""
TOKEN_ROLES: tuple[Role, ...] = (*ROLES, "ingest", "bouncer")

Via = Literal["sso", "token", "shared token", "link", "command", "rule", "unverified"]
AuditAction = Literal[
    "login", "login-refused", "logout", "end-session", "create-token", "revoke-token",
    "acknowledge", "unacknowledge", "send-again", "silence", "expire", "query", "export", "forget",
    "block", "limit", "reset", "end-override", "clear-proxies", "mark",
]  # fmt: skip
ERASED = "(erased)"


def new_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class Actor:
    """Who is acting. `via` is what vouches for the name. `claimed_name` is one that they typed, and nothing checked."""

    name: str
    role: Role | None
    via: Via
    address: str = ""
    claimed_name: str = ""
    service: str = ""
    """The only one that an ingest or bouncer token may act for, if it names one."""

    @property
    def signature(self) -> str:
        """The name on a silence or an acknowledgement. Only those who have no name of their own may choose it."""
        return self.name if self.via in ("sso", "token") else self.claimed_name or self.name

    def may(self, role: Role) -> bool:
        if self.role in ROLES and role in ROLES:
            return ROLES.index(self.role) >= ROLES.index(role)
        return self.role in (role, "admin")

    def may_act_for(self, service: str) -> bool:
        return self.service in ("", service)


def local_actor(claimed_name: str = "") -> Actor:
    """Whoever runs this command. They can open the databases themselves, so they may do anything."""
    try:
        name = getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        name = f"uid {os.getuid()}"
    return Actor(name, "admin", "command", claimed_name="" if claimed_name == name else claimed_name)


@dataclass(frozen=True)
class AuditEntry:
    """It reads as a sentence: the actor, `summary`, `labels`, `until`, and then `detail`.

    `summary` is in our own words. Whatever a caller or a user wrote goes into `labels` or `detail`, where pages link
    it and `forget` finds it.
    """

    at: datetime
    actor: Actor
    action: AuditAction
    summary: str
    subject: str = ""  # The id of what was acted on: an alert, a silence, an override, a token or a session.
    alert: str = ""  # The id of the alert that it concerns.
    labels: dict[str, str] = field(default_factory=dict)
    until: datetime | None = None
    detail: str = ""
    id: str = field(default_factory=new_id)

    @property
    def particulars(self) -> str:
        """All that follows `summary`."""
        labels = ", ".join(f"{name}={value}" for name, value in self.labels.items())
        about = " ".join(filter(None, [labels, f"until {iso(self.until)}" if self.until else ""]))
        return ": ".join(filter(None, [about, self.detail]))

    @property
    def sentence(self) -> str:
        claim = f" (as {self.actor.claimed_name})" if self.actor.claimed_name else ""
        joint = " " if self.labels or self.until else ": " if self.detail else ""
        return f"{self.actor.name}{claim} {self.summary}{joint}{self.particulars}"

    def as_row(self) -> dict[str, object]:
        """Flat, as SQL, the API and receivers give it."""
        own = {name: value for name, value in vars(self).items() if name != "actor"}
        actor = {name: value or "" for name, value in vars(self.actor).items() if name not in ("name", "service")}
        return {"id": self.id, "at": self.at, "actor": self.actor.name, **actor, **own}


@dataclass(frozen=True)
class NamedToken:
    id: str
    name: str
    role: Role
    created_by: str
    created_at: datetime
    expires_at: datetime | None = None
    last_used_at: datetime | None = None
    revoked_at: datetime | None = None
    service: str = ""

    def actor(self, address: str) -> Actor:
        return Actor(self.name, self.role, "token", address, service=self.service)

    def works(self, now: datetime) -> bool:
        return not self.revoked_at and not (self.expires_at and self.expires_at <= now)


@dataclass(frozen=True)
class Session:
    """`basis` is what it rests on, and ends with: a named token's id, a shared token's digest, or a group."""

    id: str
    name: str
    role: Role
    via: Via
    basis: str
    address: str
    created_at: datetime
    expires_at: datetime
    ended_because: str = ""


@dataclass(frozen=True)
class LoginLink:
    name: str
    role: Role
    expires_at: datetime
