"""Under a root worker, a snapshot is its owner's alone, in a container too."""

import pytest

from harness import wait_for
from system import image_bed
from system.hosts_bed import ACCOUNTS
from system.test_accounts import host, lab, logged_in, muster  # noqa: F401
from system.test_images import apptainer, image  # noqa: F401

# ruff: noqa: F811 (the fixtures)
pytestmark = pytest.mark.system

SCRIPT = """
import os, helper
copy = os.environ["MUSTER_SNAPSHOT"].partition(":")[2]
print(helper.AGE, os.stat(copy + helper.__file__).st_uid, oct(os.stat(copy).st_mode & 0o777))
"""


def test_a_snapshot_is_unpacked_by_its_owner_and_for_nobody_else(lab, muster, host, image):
    ann, bob = (logged_in(muster, host, name) for name in ACCOUNTS)
    muster.script(SCRIPT, "ann/train.py", prelude="")
    muster.write("ann/helper.py", "AGE = 'old'")
    # A folder, since only root may have /dev/fuse on this machine.
    inside = "--image", image.with_name("root"), "--python", image_bed.PYTHON
    for options in ((), inside):
        assert ann("submit", "--snapshot", "--no-preflight", *options, "train.py").code == 0
    muster.write("ann/helper.py", "AGE = 'new'")
    lab.start_worker("a", options=(), prefix=lab.prefix)
    for job in (1, 2):
        ran = ann("logs", "--follow", job)
        assert ran.out == "old 2001 0o700\n", ran.err + ann("status", job).out
    assert (bob("rerun", 1).code, lab("rerun", 1).code) == (6, 2)
    wait_for(lambda: not list(muster.folder.glob("node-a/jobs/*")), "the copies to go")
