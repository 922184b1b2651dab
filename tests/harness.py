"""Running the real `muster` command from tests."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

BIN = Path(sys.executable).parent
JOBS = Path(__file__).parent / "jobs"
# Generous, since a loaded machine is slow. Speed belongs in the benchmarks.
LIMIT_S = 180

# Importing torch is most of the suite's time, so only a script that uses it does.
USES_TORCH = re.compile(
    r"\b(torch|dist|DistributedDataParallel)\b|(?<!\.)\b(join|leave|ddp|train)\("
)


def wait_for(condition, what="the condition"):
    deadline = time.monotonic() + LIMIT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


@dataclass
class Result:
    code: int
    out: str
    err: str
    report: dict | None = None

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def findings(self):
        return (self.report or self.json)["findings"]

    @property
    def state(self):
        return self.report["job"]["state"]

    @property
    def node(self):
        """The last attempt's node."""
        return self.report["attempts"][-1]["nodes"][0]

    @property
    def alarms(self):
        return [f["code"] for f in self.findings if f["severity"] != "note"]

    def finding(self, code):
        matches = [f for f in self.findings if f["code"] == code]
        assert matches, f"no {code} in {[f['code'] for f in self.findings]}\n{self.err}"
        return matches[0]


class Started:
    """A command that is still going."""

    def __init__(self, muster, arguments, env, report=None, **options):
        self._report = report
        name = uuid.uuid4().hex[:8]
        self._out, self._err = muster.folder / f"{name}.out", muster.folder / f"{name}.err"
        with open(self._out, "wb") as out, open(self._err, "wb") as err:
            self.process = subprocess.Popen(
                arguments,
                cwd=muster.folder,
                env=muster.env | (env or {}),
                **({"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err} | options),
            )

    @property
    def out(self):
        return self._out.read_text(errors="replace")

    @property
    def err(self):
        return self._err.read_text(errors="replace")

    def result(self):
        code = self.process.wait(LIMIT_S)
        written = self._report and self._report.exists()
        report = json.loads(self._report.read_text()) if written else None
        return Result(code, self.out, self.err, report)


class Muster:
    def __init__(self, folder):
        self.folder = folder
        self._tag = uuid.uuid4().hex
        inherited = (
            "NCCL_",
            "PET_",
            "SLURM",
            "PBS_",
            "LSB_",
            "SGE_",
            "JOB_COMPLETION_INDEX",
            "CUDA_VISIBLE",
            "MUSTER_",
            "VIRTUAL_ENV",
            "CONDA_PREFIX",
            "GRPC_ENABLE_FORK",
            "PYTHONDONTWRITEBYTECODE",  # or every process would compile Muster afresh
        )
        self.env = {name: v for name, v in os.environ.items() if not name.startswith(inherited)} | {
            "MUSTER_HOME": str(folder / "home"),
            "TEST_TAG": self._tag,
            "PYTHONPATH": str(JOBS),
            "OPENBLAS_NUM_THREADS": "1",
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }

    def __call__(self, *arguments, env=None, **options):
        return self.start(*arguments, env=env, **options).result()

    def start(self, *arguments, env=None, report=None, prefix=(), **options):
        return Started(
            self, [*prefix, BIN / "muster", *map(str, arguments)], env, report, **options
        )

    def start_run(self, *arguments, env=None, **options):
        report = self.folder / f"{uuid.uuid4().hex[:8]}.json"
        return self.start("run", "--report", report, *arguments, env=env, report=report, **options)

    def run(self, *arguments, env=None):
        return self.start_run(*arguments, env=env).result()

    def start_job(self, source, *options, ranks=2, env=None, **popen):
        """Start a script on the CPU, with everything in tests/jobs/job.py in scope."""
        script = self.script(source)
        return self.start_run(
            "--gpus", 0, "--nproc-per-node", ranks, *options, script, env=env, **popen
        )

    def job(self, source, *options, ranks=2, env=None):
        return self.start_job(source, *options, ranks=ranks, env=env).result()

    def script(self, source, name="train.py", prelude=None):
        if prelude is None:
            prelude = f"from {'job' if USES_TORCH.search(source) else 'plain_job'} import *\n"
        return self.write(name, prelude + textwrap.dedent(source))

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(content))
        return path

    def machine(self, links, faults=(), p2p="all", name="machine.yaml"):
        """A machine file. `links` is a matrix's text, or a number of GPUs that all meet at PHB."""
        if isinstance(links, int):
            rows = [["X" if a == b else "PHB" for b in range(links)] for a in range(links)]
            links = "\n".join(map(" ".join, rows))
        fields = {"model": "Test GPU", "memory_gib": 8, "links": links, "p2p": p2p}
        return self.write(name, json.dumps(fields | {"faults": list(faults)}))

    def wait_for_file(self, *names):
        wait_for(lambda: all((self.folder / name).exists() for name in names), f"the files {names}")

    def blamed_lines(self, finding, name="train.py"):
        """For each rank, the text of the line that the finding names in the script."""
        lines = (self.folder / name).read_text().splitlines()
        sites = [site for site in finding["sites"] if Path(site["file"]).name == Path(name).name]
        return {site["rank"]: lines[site["line"] - 1].strip() for site in sites}

    def processes(self):
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"TEST_TAG={self._tag}".encode() in (entry / "environ").read_bytes():
                    found.append(int(entry.name))
        return found

    def finish(self):
        survivors = self.processes()
        for pid in survivors:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        assert not survivors, "processes outlived the test's commands"
