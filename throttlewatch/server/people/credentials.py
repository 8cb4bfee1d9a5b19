"""Named tokens and login links, as the commands and the API make and end them."""

import hashlib
import secrets
from datetime import datetime, timedelta
from urllib.parse import quote, urlencode

from throttlewatch import NotFound, ThrottlewatchError
from throttlewatch.config.durations import parse_lifetime
from throttlewatch.events.delivery.transports import ONE_SERVICE_SUFFIX
from throttlewatch.server.people.tokens import SHARED_ROLES
from throttlewatch.state.database import Transaction
from throttlewatch.state.people_records import (
    ROLES,
    TOKEN_ROLES,
    Actor,
    AuditEntry,
    LoginLink,
    NamedToken,
    Role,
    new_id,
)
from throttlewatch.state.tables import audit, sessions, tokens
from throttlewatch.text import fold

TOKEN_PREFIX, LINK_PREFIX = "twt_", "twl_"
LINK_MINUTES = 10
LONGEST_NAME = 100
_LONGEST_SERVICE = 256


def digest(secret: str) -> str:
    """Our secrets are random, so a quick hash protects them."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def new_secret(prefix: str = "") -> str:
    return prefix + secrets.token_hex(24)


def create_token(
    db: Transaction, now: datetime, actor: Actor, name: str, role: Role, duration: str | None = None, service: str = ""
) -> tuple[NamedToken, str]:
    """The token and its secret, which cannot be had again."""
    name, service = name.strip(), service.strip()
    if not (0 < len(name) <= LONGEST_NAME and name.isprintable()):
        raise ThrottlewatchError(f"a token's name has 1 to {LONGEST_NAME} printable characters")
    if role not in TOKEN_ROLES:
        raise ThrottlewatchError(f"the role is one of {', '.join(TOKEN_ROLES)}")
    if service and role in ROLES:
        raise ThrottlewatchError("only a token with the role ingest or bouncer can be kept to one service")
    if len(service) > _LONGEST_SERVICE or not service.isprintable():
        raise ThrottlewatchError(f"a service's name has up to {_LONGEST_SERVICE} printable characters")
    if fold(name) in SHARED_ROLES:
        raise ThrottlewatchError(f"{name} is the name of a shared token; name this one after its person or script")
    if _working(db, now, name):
        raise ThrottlewatchError(f"there is a token named {name} already; revoke it, or choose another name")
    try:
        until = None if duration is None else now + parse_lifetime(duration)
    except ValueError as error:
        raise ThrottlewatchError(f"the duration: {error}") from None
    token = NamedToken(new_id(), name, role, actor.name, now, until, service=service)
    secret = new_secret(TOKEN_PREFIX) + (ONE_SERVICE_SUFFIX if service else "")
    tokens.add(db, token, digest(secret))
    summary = f"gave the role {role} to the new token"
    labels = {"name": name} | ({"service": service} if service else {})
    audit.add(db, AuditEntry(now, actor, "create-token", summary, token.id, labels=labels, until=until))
    return token, secret


def revoke_token(db: Transaction, now: datetime, actor: Actor, name_or_id: str) -> NamedToken:
    """The sessions that it started end with it."""
    if not (token := _working(db, now, name_or_id)):
        raise NotFound(f"no working token has the name or id {name_or_id!r}")
    tokens.update(db, token.id, revoked_at=now)
    audit.add(db, AuditEntry(now, actor, "revoke-token", "revoked the token", token.id, labels={"name": token.name}))
    return token


def _working(db: Transaction, now: datetime, name_or_id: str) -> NamedToken | None:
    working = (token for token in tokens.everything(db) if token.works(now))
    return next((token for token in working if fold(name_or_id) in (token.id, fold(token.name))), None)


def create_link(db: Transaction, now: datetime, name: str, role: Role) -> str:
    """A secret that logs one browser in, if it is used soon."""
    secret = new_secret(LINK_PREFIX)
    sessions.add_link(db, LoginLink(name, role, now + timedelta(minutes=LINK_MINUTES)), digest(secret))
    return secret


def login_url(base_url: str, secret: str, page: str = "/") -> str:
    """It logs in and opens `page`. The secret is in the fragment, which reaches no access log."""
    query = "" if page == "/" else "?" + urlencode({"next": page})
    return f"{base_url.rstrip('/')}/login{query}#token={quote(secret, safe='')}"
