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
from muster.runtime.parent_pipe import Tether
from muster.runtime.roles import Seat
from muster.runtime.this_node import Arrival
from muster_worker.hardware.visibility import Allotment


def arrive(rank: int, ticket_file: str | None) -> None:
    tether = None if ticket_file else Tether()
    try:
        ticket = json.loads(tether.next_line() if tether else Path(ticket_file or "").read_bytes())
    except (OSError, ValueError) as error:
        raise BadInput(f"{os.uname().nodename} got no command to run: {error}") from error
    os.environ.update(ticket["env"])
    problem = ""
    try:
        os.chdir(ticket["folder"])
    except OSError as error:
        problem = f"cannot enter {ticket['folder']}: {error.strerror}"
    gpus = ticket["gpus"] and ticket["gpus"][rank]
    arrival = Arrival(
        Seat(**ticket["seat"] | {"rank": rank}) if ticket["seat"] else None,
        Allotment(frozenset(gpus) if gpus else None) if ticket["gpus"] else None,
        tether,
        problem,
    )
    main(["run", *ticket["arguments"]], arrival)


if __name__ == "__main__":
    try:
        arrive(int(sys.argv[1]), next(iter(sys.argv[2:]), None))
    except BadInput as error:
        error.show()
        sys.exit(error.exit_code)
