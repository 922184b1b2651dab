"""Naming the process that holds a GPU."""

import contextlib

from muster_proto.hardware_pb2 import Holder
from muster_proto.util import text


def describe_process(pid: int) -> Holder:
    """Only the pid, if the process has gone or is in another container."""
    import psutil  # a free machine never pays for the import

    holder = Holder(pid=pid)
    with contextlib.suppress(psutil.Error, ValueError):
        process = psutil.Process(pid)
        if pid and process.status() != psutil.STATUS_ZOMBIE:
            holder.user = text.printable(process.username())
            # The program and its script. Arguments may hold someone else's secrets.
            script = [word for word in process.cmdline()[1:4] if word.endswith(".py")][:1]
            words = [process.name(), *(word.rpartition("/")[2] for word in script)]
            holder.command = text.printable(" ".join(words))
    return holder
