"""What --image adds to a job: the container, and the interpreter inside it."""

import os
import shutil
from collections.abc import Mapping

from muster.errors import BadInput
from muster.spec import interpreter
from muster.spec.options import JobOptions
from muster_proto import job_pb2
from muster_proto.job_pb2 import JobSpec
from muster_worker.shim import apptainer
from muster_worker.shim.messages import Container


def put_in_image(spec: JobSpec, options: JobOptions, env: dict[str, str]) -> None:
    """Starts the container once, so that a wrong image or script is refused at once."""
    workdir, first = os.fsdecode(spec.workdir), os.fsdecode(spec.command[0])
    image = _find(options.image or "", workdir, env)
    env.update({apptainer.OVERRIDE + name: value for name, value in options.env.items()})
    folders = []
    script = os.path.normpath(os.path.join(workdir, first))
    outside = os.path.commonpath([script, workdir]) != workdir
    if spec.launcher == job_pb2.LAUNCHER_SCRIPT and outside and os.path.exists(script):
        folders.append(os.path.dirname(script))
    container = Container(image=image, folders=folders, gpus=False)
    chosen = interpreter.describe_in(
        apptainer.command(container, workdir),
        options.python or "python3",
        env,
        # Another image at the same path must not inherit this one's rehearsals.
        identity=[image, os.stat(image).st_mtime],
        script=first if spec.launcher == job_pb2.LAUNCHER_SCRIPT else "",
    )
    if options.python:  # `python` in a wrapper must find the interpreter that preflight tested
        env.setdefault(f"{apptainer.OVERRIDE}PREPEND_PATH", os.path.dirname(chosen.path))
    spec.python, spec.torch_build = chosen.path, chosen.torch_build
    spec.image = os.fsencode(image)
    spec.image_folders.extend(map(os.fsencode, folders))


def _find(name: str, workdir: str, env: Mapping[str, str]) -> str:
    if "://" in name:
        raise BadInput(
            "--image takes a file, so that every node and attempt runs the same image; "
            f"make one with `apptainer pull image.sif {name}`"
        )
    path = os.path.normpath(os.path.join(workdir, os.path.expanduser(name)))
    if not os.path.exists(path):
        raise BadInput(f"--image: there is no image {path}")
    if not os.access(path, os.R_OK):
        raise BadInput(f"--image: you may not read {path}")
    if not shutil.which(apptainer.PROGRAM, path=env.get("PATH")):
        raise BadInput(f"--image needs Apptainer, and there is no `{apptainer.PROGRAM}` in PATH")
    return path
