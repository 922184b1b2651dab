"""The table that plain `nvidia-smi` prints."""

import re
from collections.abc import Iterator

from muster_analysis.diagnose.seen import Seen
from muster_analysis.findings import ERROR, WARNING, finding
from muster_analysis.findings.lines import Text
from muster_proto.finding_pb2 import Finding

TOOL = "nvidia-smi"
LANDMARKS = {r"Volatile Uncorr\. ECC": 2}

# A GPU's first row: its number and name, its bus address, and its count of uncorrected errors.
_ROW = re.compile(
    r"\|?\s*(?P<gpu>\d{1,3})\s[^|]{1,60}\|\s*[\dA-Fa-f]{4,8}:\w\w:\w\w\.\d[^|]{0,20}\|"
    r"\s*(?P<ecc>[^|\s]{1,20})"
)


def is_table(passage: Text) -> bool:
    return any(_ROW.match(line.body) for line in passage.lines)


def findings(passage: Text, file: str) -> Iterator[Finding]:
    for place, line in enumerate(passage.lines):
        if not (row := _ROW.match(line.body)):
            continue
        gpu = int(row["gpu"])
        rows = passage.lines[place : place + 2]
        evidence = [str(Seen.of(file, shown)) for shown in rows]
        if re.fullmatch(r"[1-9]\d*", row["ecc"]):
            summary = f"GPU {gpu} has had uncorrected memory errors: nvidia-smi counts {row['ecc']}"
            yield finding("gpu-ecc", ERROR, summary, gpus=[gpu], evidence=evidence[:1])
        # One alone can be a fan or a sensor.
        if unread := sum(shown.body.count("ERR!") for shown in rows):
            yield finding(
                "gpu-lost",
                ERROR if unread > 1 else WARNING,
                f"GPU {gpu} does not answer {'several queries' if unread > 1 else 'one query'} "
                "of nvidia-smi, which shows ERR!",
                remedy="Look for an Xid in dmesg. Reset the GPU or reboot, and check its power "
                "and cooling.",
                gpus=[gpu],
                evidence=evidence,
            )
