"""`python -m muster.start_node RANK [TICKET]` is what a `muster run` starts on each node.

The ticket is JSON, in that file or on the first line of standard input. It holds the command line
and the environment, which would be neither private nor safe from a remote shell as arguments.
"""

import os
import sys

if __name__ == "__main__" and sys.path[0] == os.getcwd():
    del sys.path[0]  # nothing in the user's folder may shadow a module

import json
from pathlib import Path

from muster.errors import BadInput
from muster.main import main
from muster.runtime.parent_pipe import ParentPipe
from muster.runtime.roles import NodeRole
from muster.runtime.this_node import Ticket
from muster_worker.hardware.visibility import Allotment


def start_node(rank: int, ticket_file: str | None) -> None:
    parent = None if ticket_file else ParentPipe()
    try:
        fields = json.loads(parent.next_line() if parent else Path(ticket_file or "").read_bytes())
    except (OSError, ValueError) as error:
        raise BadInput(f"{os.uname().nodename} got no command to run: {error}") from error
    os.environ.update(fields["env"])
    problem = ""
    try:
        os.chdir(fields["folder"])
    except OSError as error:
        problem = f"cannot enter {fields['folder']}: {error.strerror}"
    gpus = fields["gpus"] and fields["gpus"][rank]
    ticket = Ticket(
        NodeRole(**fields["role"] | {"rank": rank}) if fields["role"] else None,
        Allotment(frozenset(gpus) if gpus else None) if fields["gpus"] else None,
        parent,
        problem,
    )
    main(["run", *fields["arguments"]], ticket)


if __name__ == "__main__":
    try:
        start_node(int(sys.argv[1]), next(iter(sys.argv[2:]), None))
    except BadInput as error:
        error.show()
        sys.exit(error.exit_code)
