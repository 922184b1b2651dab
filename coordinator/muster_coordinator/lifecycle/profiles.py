"""A job's order for a profile, and its result."""

from muster_analysis.findings.profile_codes import PROFILE_CODES
from muster_coordinator.lifecycle.records import record
from muster_proto.profile_pb2 import Profile, ProfileOrder
from muster_proto.state_pb2 import Job


def give_order(job: Job, order: ProfileOrder) -> None:
    for part in job.parts:
        part.assignment.profile.CopyFrom(order)


def withdraw_order(job: Job) -> None:
    for part in job.parts:
        part.assignment.ClearField("profile")


def keep(job: Job, profile: Profile) -> None:
    """What the audit can find too is left to it, since it sees the whole run."""
    if profile.steps:  # or it may be of the start-up
        record(job, [found for found in profile.findings if found.code in PROFILE_CODES])
    job.profile.CopyFrom(profile)
