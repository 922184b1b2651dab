"""Keeping what the watch saw of a run, so that it can be judged again with no GPU.

A recording has one line of JSON for each sample: its time, and the ranks' observations.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from google.protobuf import json_format

from muster_proto.watch_pb2 import RankObservation

# In the environment of `muster run`: the file to append to.
VARIABLE = "MUSTER_RECORD_WATCH"


def append(path: Path, at_s: float, ranks: Sequence[RankObservation]) -> None:
    seen = [json_format.MessageToDict(rank, preserving_proto_field_name=True) for rank in ranks]
    with path.open("a") as file:
        print(json.dumps({"at_s": round(at_s, 3), "ranks": seen}, separators=(",", ":")), file=file)


def samples(lines: Iterable[str]) -> Iterator[tuple[float, list[RankObservation]]]:
    for sample in map(json.loads, lines):
        ranks = [json_format.ParseDict(rank, RankObservation()) for rank in sample["ranks"]]
        yield sample["at_s"], ranks
