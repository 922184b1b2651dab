"""Calling the coordinator of a run that is still going."""

import contextlib
from collections.abc import Iterator

from muster.errors import BadInput, Unreachable
from muster.history import Run
from muster_proto import channels, job_pb2, service_pb2_grpc
from muster_proto.channels import grpc
from muster_proto.contract_json import word

CALL_S = 15


@contextlib.contextmanager
def coordinator_of(run: Run) -> Iterator[service_pb2_grpc.JobsStub]:
    if host := run.other_host():
        raise Unreachable(f"job {run.id} runs on {host}; use this command there")
    path = run.live_socket()
    if path is None:
        raise BadInput(f"job {run.id} has ended: {word(job_pb2.JobState, run.report().job.state)}")
    try:
        with grpc.insecure_channel(f"unix:{path}", channels.CHANNEL_OPTIONS) as channel:
            yield service_pb2_grpc.JobsStub(channel)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
            raise BadInput(f"job {run.id}: {error.details()}") from error
        raise Unreachable(f"job {run.id} does not answer; is it suspended?") from error
