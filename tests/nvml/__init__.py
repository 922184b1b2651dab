"""A stand-in for NVIDIA's driver, which the real nvidia-ml-py loads. nvml.c explains its files."""

import subprocess
import uuid
from pathlib import Path

from harness import wait_for

GIB = 1 << 30
BARE, OLD, NEW = range(3)
# NVML's errors, and the stand-in's own way to block.
NO_PERMISSION, NOT_LOADED, LOST, RESET_REQUIRED, MISMATCH, UNKNOWN = 4, 9, 15, 16, 18, 999
BLOCK = -1


def build(folder, era):
    """Compile both libraries, unless an earlier test has."""
    folder = folder / f"driver-{era}"
    if not (folder / "libcuda.so.1").exists():
        folder.mkdir(exist_ok=True)
        for source, name in (("nvml.c", "libnvidia-ml.so.1"), ("cuda.c", "libcuda.so.1")):
            options = ["-shared", "-fPIC", "-pthread", f"-DERA={era}", "-o", folder / name]
            subprocess.run(["cc", *options, Path(__file__).parent / source], check=True)
    return folder


def bus_of(index):
    return 0x1A + index


class Driver:
    """Healthy GeForces that meet at the CPU and advertise P2P, until a test says otherwise."""

    def __init__(self, folder, libraries, count):
        self.folder = folder
        folder.mkdir()
        self.env = {"STAND_IN_FOLDER": str(folder), "LD_LIBRARY_PATH": str(libraries)}
        # Claims on GPUs are machine-wide, so no two tests may have the same ones.
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in range(count)]
        self.set("all", count=count, driver="580.1")
        for index, name in enumerate(self.uuids):
            self.set(index, uuid=name, name="Stand-in GeForce", bus=bus_of(index), total=24 * GIB)
            self.set(index, compute_mode=0, throttle=0, max_width=16, width=16, level=30, p2p=0)

    def set(self, gpu, **keys):
        for key, value in keys.items():
            draft = self.folder / "draft"
            draft.write_text(" ".join(map(str, value if isinstance(value, list) else [value])))
            draft.replace(self.folder / f"{gpu}.{key}")

    def fail(self, gpu, error, function=None):
        self.set(gpu, **{f"fail.{function}" if function else "fail": error})

    def bridge(self, a, b, links):
        for own, other in ((a, b), (b, a)):
            self.set(own, **{f"link{link}": bus_of(other) for link in links})
            self.set(own, **{f"nvlink_p2p{other}": 0})

    def wait_until_watched(self, gpu):
        wait_for((self.folder / f"{gpu}.watched").exists, f"a watch on GPU {gpu}")
