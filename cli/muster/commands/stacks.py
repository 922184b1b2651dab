import click

from muster import history
from muster.remote import CALL_S, coordinator_of
from muster.render.findings import stack_lines
from muster.render.terminal import say, show, show_json
from muster_proto.contract_json import SCHEMA, to_json
from muster_proto.service_pb2 import StacksRequest


@click.command()
@click.argument("job", default="last")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def stacks(job: str, as_json: bool) -> None:
    """Show where each of JOB's ranks stands now, innermost frame first."""
    run = history.find(job)
    with coordinator_of(run) as coordinator:
        answer = coordinator.Stacks(StacksRequest(job_id=run.id), timeout=CALL_S)
    if as_json:
        show_json({"schema": SCHEMA} | to_json(answer))
    elif answer.stacks:
        show(line for stack in answer.stacks for line in stack_lines(stack, full=True))
    else:
        say("no rank has reported a stack: they are stopped, unwatched or not Python")
