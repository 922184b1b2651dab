"""Machines and specs as messages, for tests of decisions."""

import itertools

from muster_proto import hardware_pb2 as hw
from muster_proto.job_pb2 import GpuRequest, JobSpec
from muster_proto.links import link_from_cell


def machine(count, cell=lambda a, b: "PHB", states=None):
    result = hw.Machine(cpus=8)
    for index in range(count):
        result.gpus.add(index=index, uuid=f"GPU-{index}", model="A")
    for a, b in itertools.combinations(range(count), 2):
        link = link_from_cell(a, b, cell(a, b))
        link.advertised, link.state = True, (states or {}).get((a, b), hw.LINK_STATE_GOOD)
        result.links.append(link)
    return result


def spec(low, high=None, env=None, **fields):
    environment = [f"{name}={value}".encode() for name, value in (env or {}).items()]
    return JobSpec(gpus=GpuRequest(min=low, max=high or low), environment=environment, **fields)
