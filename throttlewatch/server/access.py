"""Who may do what: three tokens, the login cookie that stands for one, and its CSRF token."""

import hmac
import os
import re
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import quote, urlencode

from fastapi import HTTPException, Request, Response
from filelock import FileLock

from throttlewatch import ThrottlewatchError

Role = Literal["ingest", "viewer", "admin"]
ROLES: tuple[Role, ...] = ("ingest", "viewer", "admin")
SESSION_SECONDS = 7 * 86_400


@dataclass(frozen=True)
class Tokens:
    """`files` says where each generated token is kept. A token from the environment has no entry."""

    ingest: str = field(repr=False)
    viewer: str = field(repr=False)
    admin: str = field(repr=False)
    files: dict[Role, Path] = field(default_factory=dict)

    def of(self, role: Role) -> str:
        token: str = getattr(self, role)
        return token

    def login_link(self, base_url: str, page: str = "/", role: Role = "admin") -> str:
        """A link that logs in and opens `page`. The token is in the fragment, which reaches no access log."""
        query = "" if page == "/" else "?" + urlencode({"next": page})
        return f"{base_url.rstrip('/')}/login{query}#token={quote(self.of(role), safe='')}"


def variable(role: Role) -> str:
    return f"THROTTLEWATCH_{role.upper()}_TOKEN"


def load_tokens(data_dir: Path, must_be_set: bool = False) -> Tokens:
    """Take each token from the environment, else from the data directory, where it is generated once."""
    values = {role: os.environ.get(variable(role), "").strip() for role in ROLES}
    unset = [role for role in ROLES if not values[role]]
    if unset and must_be_set:
        raise ThrottlewatchError(
            f"set {', '.join(map(variable, unset))}: parts that run apart need the same tokens "
            "(`openssl rand -hex 32` makes one)"
        )
    files = {role: data_dir / f"{role}.token" for role in unset}
    values |= {role: _kept_token(path) for role, path in files.items()}
    for role, token in values.items():
        if not re.fullmatch(r"[!-~]+", token):
            raise ThrottlewatchError(f"{files.get(role, variable(role))}: a token is printable ASCII with no spaces")
    if len(set(values.values())) < len(ROLES):
        raise ThrottlewatchError("the ingest, viewer and admin tokens must differ, or one would grant another's rights")
    return Tokens(values["ingest"], values["viewer"], values["admin"], files)


def _kept_token(path: Path) -> str:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.parent / "tokens.lock"):
            if not path.exists() or not path.stat().st_size:
                with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    file.write(secrets.token_hex(24) + "\n")
            return path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise ThrottlewatchError(f"cannot keep a token in {path}: {error.strerror}") from None


class Access:
    """Checks requests. A cookie is signed with its role's token, so changing that token ends its sessions."""

    def __init__(self, tokens: Tokens, clock: Callable[[], float]) -> None:
        self._tokens = tokens
        self._clock = clock
        # Browsers share cookies among a host's ports, so each installation names its own.
        self.cookie = "throttlewatch_" + self._sign("admin", "cookie name")[:8]

    def require(self, role: Role) -> Callable[[Request], Awaitable[Role]]:
        """A FastAPI dependency that admits `role` and the admin, and leaves the caller's in `request.state.role`."""

        async def check(request: Request) -> Role:
            held = self._authenticate(request)
            if held is None:
                message = f"log in, or send the {role} token as `Authorization: Bearer`"
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
            if held not in (role, "admin"):
                raise HTTPException(403, f"this needs the {role} token, not the {held} token")
            request.state.role = held
            return held

        return check

    def role_of(self, token: str) -> Role | None:
        return next((role for role in ROLES if _same(token, self._tokens.of(role))), None)

    def log_in(self, request: Request, response: Response, role: Role) -> None:
        claim = f"{role}.{int(self._clock()) + SESSION_SECONDS}"
        response.set_cookie(
            self.cookie,
            f"{claim}.{self._sign(role, claim)}",
            max_age=SESSION_SECONDS,
            httponly=True,
            samesite="lax",
            secure=request.url.scheme == "https",
        )

    def csrf_token(self, request: Request) -> str:
        """What a page sends as `X-CSRF-Token` with anything but a GET."""
        return self._sign("admin", "csrf " + request.cookies.get(self.cookie, ""))

    def _authenticate(self, request: Request) -> Role | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self.role_of(token.strip())
        role = self._session_role(request.cookies.get(self.cookie, ""))
        changes_state = request.method not in ("GET", "HEAD")
        if role and changes_state and not _same(request.headers.get("x-csrf-token", ""), self.csrf_token(request)):
            raise HTTPException(403, "the CSRF token is missing or stale: reload the page")
        return role

    def _session_role(self, cookie: str) -> Role | None:
        claim, _, signature = cookie.rpartition(".")
        name, _, expires = claim.partition(".")
        for role in ROLES:
            if name == role and _same(signature, self._sign(role, claim)) and int(expires) > self._clock():
                return role
        return None

    def _sign(self, role: Role, text: str) -> str:
        return hmac.new(self._tokens.of(role).encode(), text.encode(errors="replace"), "sha256").hexdigest()


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())
