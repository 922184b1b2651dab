"""The JSON of commands that examine something other than a job."""

from collections.abc import Iterable
from typing import Any

from muster_proto import hardware_pb2 as hw
from muster_proto.contract_json import SCHEMA, to_json
from muster_proto.finding_pb2 import Finding
from muster_proto.links import ends


def checkup_json(findings: Iterable[Finding], machine: hw.Machine | None) -> dict[str, Any]:
    result = {"schema": SCHEMA, "findings": [to_json(found) for found in findings]}
    if machine is not None:
        nvlink = [list(ends(link)) for link in machine.links if link.path == hw.PATH_NVL]
        result["topology"] = {"gpus": len(machine.gpus), "nvlink_pairs": sorted(nvlink)}
        result["machine"] = to_json(machine)
    return result
