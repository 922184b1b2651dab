"""The file that a profile's trace is written to."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from muster.errors import BadInput
from muster_analysis.profiling.trace import trace_of
from muster_proto.profile_pb2 import RankRecording
from muster_proto.util.files import replace_whole


def check_destination(path: Path) -> None:
    """Before the job is disturbed."""
    if path.suffix.lower() != ".json":
        raise BadInput(f"a trace is written as .json, which {path} is not")
    if os.path.isdir(path):
        raise BadInput(f"cannot write {path}: it is a folder")
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        raise BadInput(f"cannot write {path}: {path.parent} is no folder that you can write to")


def write(path: Path, recordings: Sequence[RankRecording]) -> None:
    try:
        replace_whole(path, json.dumps(trace_of(recordings), separators=(",", ":")))
    except OSError as error:
        kept = "the profile itself is in the job's report"
        raise BadInput(f"cannot write {path}: {error.strerror}; {kept}") from error
