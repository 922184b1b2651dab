"""The cap on torch's allocator, with the two calls that need a GPU replaced."""

import os
import subprocess
import sys
from pathlib import Path

from muster_worker import sentinel
from muster_worker.sentinel.muster_sentinel import FOLDER, GPU_SHARE

SCRIPT = """
import types, torch
print(torch.cuda.is_initialized())
torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(total_memory=24 << 30)
torch.cuda.set_per_process_memory_fraction = print
for call, _ in torch.cuda._queued_calls:
    if call.__module__.endswith("gpu_share"):
        call()
"""


def test_the_cap_waits_for_the_scripts_own_first_use_of_cuda(tmp_path):
    env = {FOLDER: tmp_path, GPU_SHARE: str(6 << 30), "PYTHONPATH": Path(sentinel.__file__).parent}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=os.environ | env, capture_output=True, text=True
    )
    assert done.stdout == "False\n0.25 0\n", done.stderr
