"""The pods' image, built with no registry. It holds next to nothing, and borrows from the host."""

import hashlib
import io
import json
import platform
import sys
import tarfile
from pathlib import Path

from harness import BIN, JOBS

IMAGE = "localhost/muster:test"
BORROWED = ("/usr", sys.base_prefix, sys.prefix, str(Path(__file__).parents[2]))


def image_archive(busybox):
    """In the format of `docker save`. Its own command only holds a pod's namespaces."""
    layer = _tar(
        {
            "busybox": busybox.read_bytes(),
            "etc/passwd": b"root:x:0:0::/root:/bin/sh\n",
            "etc/nsswitch.conf": b"hosts: files dns\n",
            "tmp/.keep": b"",
        },
        links={name: f"usr/{name}" for name in ("bin", "lib", "lib64")},
    )
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
        "config": {
            "Entrypoint": ["/busybox", "sleep", "inf"],
            "Env": [f"PATH={BIN}:/usr/bin", f"PYTHONPATH={JOBS}"],
            "WorkingDir": "/job",
        },
    }
    manifest = [{"Config": "config", "RepoTags": [IMAGE], "Layers": ["layer"]}]
    described = {"config": config, "manifest.json": manifest}
    return _tar({"layer": layer} | {n: json.dumps(d).encode() for n, d in described.items()}, {})


def _tar(files, links):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
        for name, target in links.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return packed.getvalue()
