"""The three shared tokens. Checking one needs no database, so ingest goes on whatever becomes of the state."""

import hmac
import os
import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from throttlewatch import ThrottlewatchError
from throttlewatch.config.data_directory import prepare_data_directory
from throttlewatch.state.people_records import Role

SHARED_ROLES: tuple[Role, ...] = ("ingest", "viewer", "admin")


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

    def role_of(self, token: str) -> Role | None:
        return next((role for role in SHARED_ROLES if same(token, self.of(role))), None)


def same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def variable(role: Role) -> str:
    return f"THROTTLEWATCH_{role.upper()}_TOKEN"


def load_tokens(data_dir: Path, must_be_set: bool = False) -> Tokens:
    """Take each token from the environment, else from the data directory, where it is generated once."""
    values = {role: os.environ.get(variable(role), "").strip() for role in SHARED_ROLES}
    unset = [role for role in SHARED_ROLES if not values[role]]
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
    if len(set(values.values())) < len(SHARED_ROLES):
        raise ThrottlewatchError("the ingest, viewer and admin tokens must differ, or one would grant another's rights")
    return Tokens(values["ingest"], values["viewer"], values["admin"], files)


def _kept_token(path: Path) -> str:
    prepare_data_directory(path.parent)
    try:
        with FileLock(path.parent / "tokens.lock"):
            if not path.exists() or not path.stat().st_size:
                with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    file.write(secrets.token_hex(24) + "\n")
            return path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise ThrottlewatchError(f"cannot keep a token in {path}: {error.strerror}") from None
