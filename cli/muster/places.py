"""Where Muster keeps things."""

import os
import tempfile
from pathlib import Path

import platformdirs

from muster.errors import BadInput


def state_folder() -> Path:
    home = os.environ.get("MUSTER_HOME")
    return Path(home).expanduser().absolute() if home else platformdirs.user_state_path("muster")


def cache_folder() -> Path:
    own_home = os.environ.get("MUSTER_HOME")
    return state_folder() / "cache" if own_home else platformdirs.user_cache_path("muster")


def token_file() -> Path:
    return _configuration_folder() / "token"


def configuration_file() -> Path:
    return _configuration_folder() / "config.yaml"


def _configuration_folder() -> Path:
    own_home = os.environ.get("MUSTER_HOME")
    return state_folder() if own_home else platformdirs.user_config_path("muster")


def host_name() -> str:
    return os.uname().nodename.partition(".")[0]


def make_scratch() -> Path:
    """A private folder on local disk. TMPDIR comes last, since it may be on NFS."""
    problems = []
    for parent in filter(None, ("/tmp", "/dev/shm", os.environ.get("TMPDIR"))):
        try:
            space = os.statvfs(parent)
            if space.f_bavail * space.f_frsize > 4 << 20:
                return Path(tempfile.mkdtemp(prefix="muster-", dir=parent))
            problems.append(f"{parent} is full")
        except OSError as error:
            problems.append(f"{parent}: {error.strerror}")
    raise BadInput(f"there is no room for temporary files ({'; '.join(problems)})")
