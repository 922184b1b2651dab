"""What `muster rerun` needs of a job: its options and its command, as they were given.

A cluster keeps them with the job, but for the values of --env. Those stay in the user's
own state folder, since the coordinator erases a job's variables when the job ends.
"""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from muster import places
from muster.errors import BadInput
from muster.spec.options import QueueOptions
from muster_proto.util.files import replace_whole

KEPT_SECRETS = 5000
# A rerun waits for nothing, no history holds a URL, and the coordinator has a sweep's values.
_NOT_AGAIN = {"after", "notify", "sweep", "script", "args"}


def write(options: QueueOptions, command: Sequence[str]) -> str:
    given = options.model_dump(exclude_defaults=True, exclude=_NOT_AGAIN)
    secrets = {"env": given.pop("env")} if options.env else {}
    recipe = {"options": given, "command": command, "variables": list(options.env)}
    return json.dumps(recipe | {"secrets": _keep(secrets) if secrets else ""})


def read(recipe: str) -> tuple[dict[str, Any], list[str], list[str]]:
    """The checked options, the command, and the variables whose values are not known here."""
    try:
        known = json.loads(recipe)
        options, command = dict(known["options"]), list(known["command"])
        with contextlib.suppress(OSError, ValueError):
            if re.fullmatch(r"[0-9a-f]{32}", known["secrets"]):
                options |= json.loads((_folder() / known["secrets"]).read_text())
        lost = [name for name in known["variables"] if name not in options.get("env", ())]
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(
            "that job's options were not kept, as an earlier release kept none; "
            "`muster status` shows its command"
        ) from error
    return options, command, lost


def _folder() -> Path:
    return places.state_folder() / "submissions"


def _keep(secrets: dict[str, Any]) -> str:
    """A full home fails no job. A rerun then asks for the values."""
    key = uuid.uuid4().hex
    with contextlib.suppress(OSError):
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_whole(_folder() / key, json.dumps(secrets), secret=True)
        if len(kept := list(_folder().iterdir())) > KEPT_SECRETS:
            for old in sorted(kept, key=os.path.getmtime)[: KEPT_SECRETS // 10]:
                old.unlink()
    return key
