"""`python start.py PROGRAM FD` loads this package by its path, and runs one of its programs.

Putting Muster's site-packages on the path instead would leak Muster's own torch into the job.
"""

import importlib
import importlib.util
import os
import sys


def main() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    spec = importlib.util.spec_from_file_location("muster_programs", f"{here}/__init__.py")
    assert spec is not None, "the programs' package is missing"
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    system = importlib.import_module(".system", spec.name)
    system.die_with_parent()
    channel = importlib.import_module(".channel", spec.name).Channel.inherited(int(sys.argv[2]))
    if os.getpgrp() != os.getpid():
        # A container's runtime has unblocked the signals. It also shares this process group with
        # the program that serves the image's files, which a signal for the job would end.
        system.block_job_signals()
        os.setsid()
        channel.send({"event": "entered", "pid": os.getpid()})
    with importlib.import_module(".importing", spec.name).quickly():
        if sys.argv[1] in ("probe", "rehearsal"):
            importlib.import_module(".slim_torch", spec.name).load_for_preflight()
        program = importlib.import_module(f".{sys.argv[1]}", spec.name)
    code = program.main(channel)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # unloading torch takes longer than everything else at the end of a job


if __name__ == "__main__":
    main()
