"""As whom a job may run on this node."""

import os
import pwd

from muster_worker.shim.messages import Account

FIRST_ORDINARY_UID = 1000
NOBODY = 65534


class NotAllowed(Exception):
    pass


def account_for(owner: str, *, allow_root: bool) -> Account | None:
    """The account to switch to, or None if the worker already is it."""
    try:
        entry = pwd.getpwnam(owner)
    except (KeyError, ValueError):
        raise NotAllowed(f"it has no account {owner}") from None
    if os.geteuid() != 0:
        if entry.pw_uid != os.geteuid():
            raise NotAllowed(f"its worker is not root, so it cannot run jobs as {owner}")
        return None
    if (entry.pw_uid < FIRST_ORDINARY_UID or entry.pw_uid == NOBODY) and not allow_root:
        raise NotAllowed(f"{owner} is a system account, and its worker lacks --allow-root")
    return Account(uid=entry.pw_uid, gid=entry.pw_gid, groups=os.getgrouplist(owner, entry.pw_gid))
