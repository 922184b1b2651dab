"""Who a secret belongs to. Only hashes are stored, and deleting a row revokes it."""

import hashlib
import re
import secrets
from typing import NamedTuple

from muster_coordinator.storage.store import Store

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,62}")
# Each login makes one. Older ones give way, so that logging in cannot fill the database.
MAX_USER_TOKENS = 100


class Identity(NamedTuple):
    kind: str
    name: str
    admin: bool = False

    def may_read(self, owner: str) -> bool:
        return self.admin or self.name == owner


class Listed(NamedTuple):
    id: str
    kind: str
    name: str
    admin: bool
    created_at: float
    expires_at: float | None


def hash_of(secret: str) -> str:
    # The secrets are long and random, so a fast hash loses nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def issue(store: Store, identity: Identity, now: float, lasts_s: float | None = None) -> str:
    secret = secrets.token_urlsafe(32)
    admit(store, identity, secret, now, lasts_s)
    return secret


def admit(
    store: Store, identity: Identity, secret: str, now: float, lasts_s: float | None = None
) -> None:
    expires = None if lasts_s is None else now + lasts_s
    with store.transaction():
        store.rows(
            "INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?)", hash_of(secret), *identity, now, expires
        )
        store.rows(
            "DELETE FROM tokens WHERE hash IN (SELECT hash FROM tokens WHERE kind = ? AND name = ? "
            "ORDER BY created_at DESC LIMIT -1 OFFSET ?)",
            *(identity.kind, identity.name, MAX_USER_TOKENS),
        )


def identify(store: Store, secret: str, now: float) -> Identity | None:
    found = store.rows(
        "SELECT kind, name, admin FROM tokens WHERE hash = ? AND coalesce(expires_at > ?, 1)",
        *(hash_of(secret), now),
    )
    return Identity(found[0][0], found[0][1], bool(found[0][2])) if found else None


def listed(store: Store, now: float) -> list[Listed]:
    found = store.rows(
        "SELECT substr(hash, 1, 10), kind, name, admin, created_at, expires_at FROM tokens "
        "WHERE coalesce(expires_at > ?, 1) ORDER BY created_at",
        now,
    )
    return [Listed(*row)._replace(admin=bool(row[3])) for row in found]


def revoke(store: Store, token_id: str) -> None:
    store.rows("DELETE FROM tokens WHERE substr(hash, 1, 10) = ?", token_id)
