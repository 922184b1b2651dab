import click

from muster import history
from muster.commands.wait import final_report
from muster.remote import CALL_S, coordinator_of
from muster.render.report import headline
from muster.render.terminal import say
from muster_proto import specs
from muster_proto.service_pb2 import CancelRequest


@click.command()
@click.argument("job")
def cancel(job: str) -> None:
    """Stop JOB, and wait until its processes have gone. A second cancel ends its grace period."""
    run = history.find(job)
    if not specs.has_ended(run.report().job):
        with coordinator_of(run) as coordinator:
            coordinator.Cancel(CancelRequest(job_id=run.id), timeout=CALL_S)
    say(headline(final_report(run)))
