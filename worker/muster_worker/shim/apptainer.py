"""The command that starts a program in an Apptainer container.

The container shares the host's processes, network and /dev/shm, so the watch and the teardown see
into it as they would see any other descendant.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from muster_worker.shim.messages import Container

PROGRAM = "apptainer"
# Beats the image's own setting of the variable that follows it.
OVERRIDE = "APPTAINERENV_"

# All of Muster that runs in the job's interpreter.
_OWN_FOLDERS = [str(Path(__file__).parents[1] / name) for name in ("programs", "sentinel")]


def command(container: Container, workdir: str) -> list[str]:
    """The program and its arguments go after this."""
    return [
        PROGRAM,
        "--silent",
        "exec",
        "--no-eval",  # or a $(...) in a variable would be run
        *(["--nv"] if container["gpus"] else []),
        *_mounts([workdir, *container["folders"]]),
        *_mounts(_OWN_FOLDERS, ",ro"),
        f"--pwd={workdir}",
        container["image"],
    ]


def _mounts(folders: Iterable[str], options: str = "") -> list[str]:
    """Each at its own path. Unlike --bind, --mount is CSV, so a path may hold a comma."""
    paths = [path.replace('"', '""') for path in sorted(set(folders) - {os.sep})]
    return [f'--mount=type=bind,"src={path}","dst={path}"{options}' for path in paths]
