"""The format of machine files."""

import itertools
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from muster_proto import hardware_pb2 as hw
from muster_proto.links import link_from_cell
from muster_proto.util.yaml_file import YamlFile

MAX_GPUS = 64


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Fault(_Strict):
    when_exists: str | None = None


class PairFault(_Fault):
    kind: Literal["p2p-hang", "p2p-corrupt", "p2p-slow"]
    pairs: list[Annotated[list[int], Field(min_length=2, max_length=2)]]
    ratio: float = Field(0.1, ge=0, allow_inf_nan=False)

    @field_validator("pairs")
    @classmethod
    def _lower_first(cls, pairs: list[list[int]]) -> list[list[int]]:
        return [sorted(pair) for pair in pairs]


class GpuFault(_Fault):
    kind: Literal["gpu-busy", "gpu-ecc", "gpu-idle", "gpu-lost"]
    gpus: list[int]


class CollectiveFault(_Fault):
    kind: Literal["collective-error", "collective-hang"]
    message: str = ""
    min_gpus: int = Field(2, ge=1)
    min_bytes: int = Field(0, ge=0)
    cured_by: dict[str, str] = {}


def _split_matrix(value: object) -> object:
    rows = value.splitlines() if isinstance(value, str) else value
    if not isinstance(rows, list):
        return value
    return [row.split() if isinstance(row, str) else row for row in rows if str(row).strip()]


class MachineFile(_Strict):
    model: str
    memory_gib: float = Field(gt=0, lt=2**20)
    links: Annotated[list[list[str]], BeforeValidator(_split_matrix)] = Field(
        min_length=1, max_length=MAX_GPUS
    )
    p2p: Literal["all", "none", "nvlink"] = "all"
    # It is left out of the machine's identity.
    device_files: list[Annotated[str, Field(pattern=r"^/[^\x00]*$")]] = Field([], exclude=True)
    faults: list[
        Annotated[PairFault | GpuFault | CollectiveFault, Field(discriminator="kind")]
    ] = []

    def pairs(self) -> list[hw.Link]:
        pairs = itertools.combinations(range(len(self.links)), 2)
        links = [link for a, b in pairs if (link := link_from_cell(a, b, self.links[a][b]))]
        for link in links:
            link.advertised = self.p2p == "all" or (
                self.p2p == "nvlink" and link.path == hw.PATH_NVL
            )
        return links


def read_machine_file(path: Path) -> MachineFile:
    """Raises FileError, which names the place."""
    file = YamlFile(path)
    machine = file.read_as(MachineFile)
    count = len(machine.links)
    for a, row in enumerate(machine.links):
        if len(row) != count:
            problem = f"GPU {a}'s row has {len(row)} cells, but the matrix has {count} rows"
            raise file.error(("links", a), f"{problem}; give it without labels")
    if len(machine.device_files) not in (0, count):
        raise file.error(("device_files",), f"give one for each of the {count} GPUs")
    for a, b in itertools.product(range(count), repeat=2):
        cell, mirror = machine.links[a][b], machine.links[b][a]
        place = f"the cell of GPUs {a} and {b} is '{cell}'"
        if a == b and cell != "X":
            raise file.error(("links", a), f"{place}, but the diagonal must be X")
        if a != b and not link_from_cell(a, b, cell):
            raise file.error(("links", a), f"{place}, not NV<number>, PIX, PXB, PHB, NODE or SYS")
        if a > b and cell != mirror:
            raise file.error(("links", a), f"{place}, but that of GPUs {b} and {a} is '{mirror}'")
    for number, fault in enumerate(machine.faults):
        key = "gpus" if isinstance(fault, GpuFault) else "pairs"
        for place_in_list, entry in enumerate(getattr(fault, key, ())):
            where = "faults", number, key, place_in_list
            gpus = entry if isinstance(entry, list) else [entry]
            if missing := [gpu for gpu in gpus if not 0 <= gpu < count]:
                raise file.error(where, f"there is no GPU {missing[0]}; they are 0 to {count - 1}")
            if len(set(gpus)) < len(gpus):
                raise file.error(where, f"{entry} is not a pair of two GPUs")
    return machine
