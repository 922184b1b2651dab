"""Making the tokens that people carry."""

import json
import os
import pwd
import time

from muster_coordinator.auth import credentials
from muster_coordinator.auth.credentials import Identity
from muster_coordinator.storage.store import Store, StoreError
from muster_proto.rpc.tokens import Token, fingerprint_of


def token_for(store: Store, identity: Identity, lasts_s: float | None = None) -> Token:
    certificate, addresses = store.setting("certificate"), store.setting("addresses")
    if not certificate or not addresses:
        raise StoreError("the coordinator has not started here yet")
    secret = credentials.issue(store, identity, time.time(), lasts_s)
    return Token(identity.kind, tuple(json.loads(addresses)), fingerprint_of(certificate), secret)


def runs_the_cluster(name: str, coordinator_uid: int) -> bool:
    """Root and the coordinator's own account can edit its database, so they are administrators."""
    try:
        return pwd.getpwnam(name).pw_uid in (0, coordinator_uid)
    except KeyError:
        return False


def login_token(store: Store, uid: int, lasts_s: float | None = None) -> Token:
    """Raises KeyError if the account has no name."""
    name = pwd.getpwuid(uid).pw_name
    return token_for(store, Identity("user", name, runs_the_cluster(name, os.getuid())), lasts_s)
