"""The environments of jobs that have only waited so far, kept apart from their records.

An environment is most of a job's memory, and one user's jobs usually have the same one.
"""

import copy
import weakref
from dataclasses import dataclass

from muster_proto.job_pb2 import JobSpec
from muster_proto.state_pb2 import Job


@dataclass
class _Packed:
    data: bytes


class Environments:
    def __init__(self) -> None:
        self._of_job: dict[str, _Packed] = {}
        self._distinct = weakref.WeakValueDictionary[bytes, _Packed]()

    def take_from(self, job: Job) -> Job:
        """The record to keep. It is a copy, since a message never gives memory back."""
        data = JobSpec(environment=job.spec.environment).SerializeToString()
        self._of_job[job.info.id] = self._distinct.setdefault(data, _Packed(data))
        job.spec.ClearField("environment")
        return copy.deepcopy(job)

    def give_back(self, job: Job) -> None:
        if packed := self._of_job.pop(job.info.id, None):
            job.spec.MergeFromString(packed.data)

    def size_of(self, job: Job) -> int:
        """Of its spec as submitted."""
        packed = self._of_job.get(job.info.id)
        return job.spec.ByteSize() + (len(packed.data) if packed else 0)
