"""`muster diagnose`: explain saved logs and the output of NVIDIA's tools."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from muster.console.output import say, show, show_json, view
from muster.errors import FOUND_ERROR, BadInput
from muster_analysis.diagnose import diagnosis
from muster_analysis.diagnose.diagnosis import Diagnosis, Saved
from muster_analysis.diagnose.machines import Described
from muster_analysis.diagnose.passages import PAGE
from muster_analysis.findings import ERROR, NOTE
from muster_analysis.report.checkup import checkup_json
from muster_analysis.report.terminal.findings import finding_lines
from muster_analysis.report.terminal.machine import matrix_lines, plan_lines
from muster_analysis.report.terminal.style import styled
from muster_proto.job_pb2 import Attempt
from muster_proto.util import text

# By their first bytes, since standard input has no name.
_UNPACKERS: dict[bytes, Callable[[io.BufferedReader], io.BufferedIOBase]] = {
    b"\x1f\x8b": lambda packed: gzip.GzipFile(fileobj=packed),
    **{b"BZh%d" % level: bz2.BZ2File for level in range(1, 10)},
    b"\xfd7zXZ\x00": lzma.LZMAFile,
}
_UNREADABLE = {
    b"PK\x03\x04": "is a zip archive or an office document; give the text inside it",
    b"\x28\xb5\x2f\xfd": "is packed with zstd; use `zstdcat FILE | muster diagnose -`",
    b"\x89PNG": "is a picture; give the text itself",
    b"\xff\xd8\xff": "is a picture; give the text itself",
}
_REPORT = re.compile(rb'\s*{\s*"schema":\s*\d+,\s*"job":')


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--gpus",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Plan for a job on N GPUs, instead of on 2, 4, 8 and all.",
)
@click.option("--json", "as_json", is_flag=True, help="Write only JSON to standard output.")
def diagnose(files: tuple[str, ...], gpus: int | None, as_json: bool) -> None:
    """Explain saved logs and the output of NVIDIA's tools.

    A FILE is a job's log, dmesg, or the output of nvidia-smi (plain, `topo -m` or `topo -p2p r`),
    py-spy dump, torchfrtrace, nccl-tests, p2pBandwidthLatencyTest or simpleP2P: whole, cut short,
    pasted or compressed. `-` reads standard input. Give all the files of one job or one machine
    together.

    Exits with 3 if it finds an error.
    """
    saved = [_read(path) for path in dict.fromkeys(files)]
    result = diagnosis.diagnose(saved, gpus)
    if gpus and not result.machines:
        say("there is no plan for --gpus, since no file describes a machine's GPUs")
    if as_json:
        show_json(_json(saved, result))
    else:
        show(_lines(saved, result))
    if any(found.severity == ERROR for found in result.findings):
        sys.exit(FOUND_ERROR)


def _read(path: str) -> Saved:
    name = "stdin" if path == "-" else text.one_line(path)
    cut_short = False

    def chunks(stream: io.BufferedIOBase) -> Iterator[bytes]:
        nonlocal cut_short
        try:
            while chunk := stream.read1(PAGE):
                yield chunk
        except EOFError:
            cut_short = True

    try:
        with _opened(path, name) as stream:
            saved = diagnosis.read(name, chunks(stream))
    except IsADirectoryError:
        inside = os.path.join(name, "*")
        raise BadInput(f"{name} is a directory; name its files, as in {inside}") from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged ({error})"
        raise BadInput(f"cannot read {name}: {reason}") from None
    if cut_short:
        saved.damage = "is compressed and cut short, so only its beginning was read"
    return saved


@contextlib.contextmanager
def _opened(path: str, name: str) -> Iterator[io.BufferedIOBase]:
    if path == "-" and os.isatty(0):
        say("paste the text, then press Ctrl-D")
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
        start = file.peek()
        for mark, problem in _UNREADABLE.items():
            if start.startswith(mark):
                raise BadInput(f"{name} {problem}")
        if _REPORT.match(start):
            raise BadInput(f"{name} is the report of a Muster job; `muster report` shows it")
        unpack = next((use for mark, use in _UNPACKERS.items() if start.startswith(mark)), None)
        with unpack(file) if unpack else contextlib.nullcontext(file) as stream:
            yield stream


def _json(saved: Sequence[Saved], result: Diagnosis) -> dict[str, Any]:
    machines = [_machine_json(described) for described in result.machines]
    data = checkup_json(result.findings, None) | (machines[0] if machines else {})
    data["files"] = [{"name": file.name, "kinds": file.kinds} for file in saved]
    if machines[1:]:
        data["other_machines"] = machines[1:]
    return data


def _machine_json(described: Described) -> dict[str, Any]:
    hardware = checkup_json([], described.machine)
    return {
        "topology": hardware["topology"],
        "machine": hardware["machine"],
        "plans": [
            {"gpus": list(plan.gpus), "env": dict(plan.env), "reason": plan.reason}
            for plan in described.plans
        ],
        "unproven": described.unproven,
    }


def _lines(saved: Sequence[Saved], result: Diagnosis) -> Iterator[str]:
    for file in saved:
        yield styled(f"{file.name}: {', '.join(file.kinds) or 'not recognised'}", dim=True)
    for found in result.findings:
        yield ""
        yield from finding_lines(found, view(), full=found.severity == NOTE)
    recognised = any(file.kinds for file in saved)
    quotes_error = any(f.code == "unrecognised" and f.evidence for f in result.findings)
    if recognised and not quotes_error and all(found.severity == NOTE for found in result.findings):
        yield ""
        yield "No failure that Muster knows shows here."
    for described in result.machines:
        yield ""
        yield from _machine_lines(described)


def _machine_lines(described: Described) -> Iterator[str]:
    machine = described.machine
    models = ", ".join(sorted({gpu.model for gpu in machine.gpus if gpu.model}))
    title = text.counted(len(machine.gpus), "GPU") + (f" ({models})" if models else "")
    yield styled(f"{title}, from {', '.join(described.files)}", bold=True)
    yield from matrix_lines(machine)
    yield ""
    for plan in described.plans:
        yield from plan_lines(Attempt(nodes=[plan]))
    yield styled("not proven:", bold=True)
    for sentence in described.unproven:
        yield styled(f"  {sentence}")
