"""The actor of a token or a cookie, and how sessions start and end. Knows nothing of HTTP."""

import hmac
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import cast

from throttlewatch import NotFound
from throttlewatch.server.people.credentials import LINK_PREFIX, TOKEN_PREFIX, digest, new_secret
from throttlewatch.server.people.settings import Oidc
from throttlewatch.server.people.tokens import Tokens, same
from throttlewatch.state import StateUnavailable
from throttlewatch.state.database import StateDatabase, Transaction
from throttlewatch.state.people_records import Actor, AuditEntry, NamedToken, Role, Session, Via, new_id
from throttlewatch.state.tables import audit, sessions, tokens

SESSION_LASTS = timedelta(days=7)
REASON_KEPT = timedelta(days=30)
"""How long after its expiry a session can still say why it ended."""
OUTAGE_PASS_SECONDS = 3600

_LAST_USE_STEP = timedelta(minutes=10)
_HOW = {
    "sso": "signed in by single sign-on",
    "token": "logged in with their token",
    "shared token": "logged in with the shared token",
    "link": "logged in by a link from the command line",
}


class SessionEnded(Exception):
    """Its text says why, to the person whose session it was."""


@dataclass(frozen=True)
class Grant:
    """The right to a session."""

    actor: Actor
    basis: str = ""
    lasts: timedelta = SESSION_LASTS
    detail: str = ""


class Sessions:
    """Thread-safe. Whatever needs the state database blocks, and may raise `StateUnavailable`."""

    def __init__(self, state: StateDatabase, shared: Tokens, oidc: Oidc | None, clock: Callable[[], float]) -> None:
        self.state = state
        self._shared, self._oidc, self._clock = shared, oidc, clock

    def now(self) -> datetime:
        return datetime.fromtimestamp(self._clock(), UTC)

    def shared_actor(self, token: str, address: str) -> Actor | None:
        """Never blocks."""
        role = self._shared.role_of(token)
        return Actor(role, role, "shared token", address) if role else None

    def named_token(self, secret: str) -> NamedToken | None:
        """Whether or not it still works."""
        if not secret.startswith(TOKEN_PREFIX):
            return None
        with self.state.reading() as db:
            token, now = tokens.with_digest(db, digest(secret)), self.now()
        if token and token.works(now) and not (token.last_used_at and now - token.last_used_at < _LAST_USE_STEP):
            with suppress(StateUnavailable), self.state.writing() as db:
                tokens.update(db, token.id, last_used_at=now)
        return token

    def grant_for(self, secret: str, address: str) -> Grant | None:
        """What a token or a link allows in a browser. This spends a link."""
        if actor := self.shared_actor(secret, address):
            return Grant(actor) if actor.may("viewer") else None
        if (token := self.named_token(secret)) and token.works(self.now()):
            return Grant(actor, token.id) if (actor := token.actor(address)).may("viewer") else None
        if secret.startswith(LINK_PREFIX):
            with self.state.writing() as db:
                link = sessions.take_link(db, digest(secret))
            if link and link.expires_at > self.now():
                return Grant(Actor(link.name, link.role, "link", address))
        return None

    def start(self, grant: Grant, earlier_cookie: str) -> str:
        """Returns the cookie. The session that this browser had before ends."""
        now, actor, id, cookie = self.now(), grant.actor, new_id(), new_secret()
        assert actor.role
        session = Session(id, actor.name, actor.role, actor.via, grant.basis, actor.address, now, now + grant.lasts)
        if actor.via in ("shared token", "link"):
            session = replace(session, basis=self._seal(session))
        with self.state.writing() as db:
            sessions.prune(db, now - REASON_KEPT)
            if (earlier := sessions.with_digest(db, digest(earlier_cookie))) and not earlier.ended_because:
                sessions.end(db, earlier.id, "A newer login in this browser replaced this session.")
            sessions.add(db, session, digest(cookie))
            audit.add(db, AuditEntry(now, actor, "login", _HOW[actor.via], id, detail=grant.detail))
        return cookie

    def find(self, cookie: str) -> Session:
        """Raises `SessionEnded`. Nothing is remembered, since another process may end a session at any moment."""
        with self.state.reading() as db:
            session = sessions.with_digest(db, digest(cookie))
            reason = self._why_ended(db, session) if session else "The server no longer knows your session."
        if reason or not session:
            raise SessionEnded(reason)
        return session

    def outage_pass(self, actor: Actor) -> str:
        """For someone who has just proved who they are, while the state cannot be read. It needs no database."""
        terms = f"{actor.name.encode().hex()}.{actor.via.encode().hex()}.{self._clock() + OUTAGE_PASS_SECONDS:.0f}"
        return f"{terms}.{self._sign(terms)}"

    def holder_of(self, outage_pass: str, address: str) -> Actor | None:
        """A viewer, whatever their role. Never blocks."""
        terms, _, signature = outage_pass.rpartition(".")
        if not same(signature, self._sign(terms)):
            return None
        name, via, ends_at = terms.split(".")
        actor = Actor(bytes.fromhex(name).decode(), "viewer", cast(Via, bytes.fromhex(via).decode()), address)
        return actor if self._clock() < int(ends_at) else None

    def _sign(self, terms: str) -> str:
        key = f"outage pass {self._shared.admin} {self._shared.viewer}"
        return hmac.new(key.encode(), terms.encode(errors="replace"), "sha256").hexdigest()

    def log_out(self, cookie: str, address: str) -> None:
        with self.state.writing() as db:
            if (session := sessions.with_digest(db, digest(cookie))) and not self._why_ended(db, session):
                sessions.end(db, session.id, "You logged out.")
                actor = Actor(session.name, session.role, session.via, address)
                audit.add(db, AuditEntry(self.now(), actor, "logout", "logged out", session.id))

    def live(self) -> list[Session]:
        with self.state.reading() as db:
            return [session for session in sessions.everything(db) if not self._why_ended(db, session)]

    def end(self, session_id: str, actor: Actor) -> None:
        if not (session := next((session for session in self.live() if session.id == session_id), None)):
            raise NotFound(f"no live session has the id {session_id!r}")
        with self.state.writing() as db:
            sessions.end(db, session.id, "An admin ended your session.")
            labels = {"name": session.name}
            audit.add(db, AuditEntry(self.now(), actor, "end-session", "ended the session", session.id, labels=labels))

    def _why_ended(self, db: Transaction, session: Session) -> str:
        if session.ended_because:
            return session.ended_because
        if session.expires_at <= self.now():
            return f"Your session expired on {session.expires_at:%F at %H:%M} UTC."
        if session.via == "token":
            token = tokens.get(db, session.basis)
            if token and token.works(self.now()):
                return ""
            return (
                f"The token that you logged in with {'expired' if token and not token.revoked_at else 'was revoked'}."
            )
        if session.via == "sso":
            groups = self._oidc.groups_of(session.role) if self._oidc else []
            return "" if session.basis in groups else f"Your group no longer gives the role {session.role}."
        return "" if session.basis == self._seal(session) else f"The {_shared_role(session)} token was changed."

    def _seal(self, session: Session) -> str:
        """Ties a session to a shared token, so that changing the token ends it."""
        return hmac.new(self._shared.of(_shared_role(session)).encode(), session.id.encode(), "sha256").hexdigest()


def _shared_role(session: Session) -> Role:
    return "admin" if session.via == "link" else session.role
