"""A job's report as one HTML file that needs nothing else."""

from pathlib import Path

import jinja2

from muster.render import machine as machines
from muster.render import report as reports
from muster.render.findings import describe_frame
from muster_proto import finding_pb2, hardware_pb2, text
from muster_proto.contract_json import word
from muster_proto.job_pb2 import Report
from muster_proto.links import ends


def page(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        report=report,
        reports=reports,
        machines=machines,
        text=text,
        describe_frame=describe_frame,
        severity=lambda found: word(finding_pb2.Severity, found.severity),
        link_state=lambda link: word(hardware_pb2.LinkState, link.state),
        link_between=lambda m, a, b: next((k for k in m.links if set(ends(k)) == {a, b}), None),
    )
