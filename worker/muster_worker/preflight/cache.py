"""What probes and rehearsals found, kept for this boot and this driver.

Nothing that one user's interpreter reports may affect another's jobs. So each user has their own,
and a service, which probes with its own interpreter, keys its rehearsals by owner.
"""

import contextlib
import copy
import hashlib
import json
import logging
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from google.protobuf import json_format

from muster_proto import hardware_pb2 as hw
from muster_proto.links import ends
from muster_proto.util.files import replace_whole
from muster_worker.programs import nccl_conf

FRESH_S = 24 * 3600
# Probing these again can wedge a GPU, so only a reboot, a new driver or --retest clears them.
LASTING = (hw.LINK_STATE_HUNG, hw.LINK_STATE_CORRUPT)
# One probe that never ended may only have been interrupted.
UNFINISHED_MEANS_HUNG = 2
MAX_REHEARSALS = 200
STALE_FILE_S = 90 * 24 * 3600

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

log = logging.getLogger("muster")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def pair_key(machine: hw.Machine, link: hw.Link) -> str:
    return " ".join(sorted(gpu.uuid for gpu in machine.gpus if gpu.index in ends(link)))


def software_key(machine: hw.Machine, env: Mapping[str, str], *facts: object) -> str:
    """Everything but the GPUs and Muster's own variables that a rehearsal's result depends on."""
    prefixes = (*nccl_conf.PREFIXES, "GLOO_", "TORCH_NCCL_", "LD_LIBRARY_PATH", "LD_PRELOAD")
    settings = sorted(item for item in env.items() if item[0].startswith(prefixes))
    # Numbers mean other GPUs in another container or allocation.
    return digest(settings, facts, [(gpu.index, gpu.uuid) for gpu in machine.gpus])


class Cache:
    def __init__(self, folder: Path, hardware: str, machine: hw.Machine) -> None:
        name = digest(BOOT_ID.read_text(), machine.driver, hardware)
        self._path = folder / f"preflight-{name}.json"
        # What was last read or written, which also serves while the disk is full.
        self._memory = hw.PreflightCache()
        self._unsaved = False

    def read(self) -> hw.PreflightCache:
        if not self._unsaved:
            self._memory = hw.PreflightCache()
            try:
                json_format.Parse(self._path.read_text(), self._memory, ignore_unknown_fields=True)
            except (OSError, ValueError, TypeError, RecursionError, json_format.ParseError):
                self._memory = hw.PreflightCache()  # missing or damaged; it is built again
        return self._memory

    @contextlib.contextmanager
    def edit(self) -> Iterator[hw.PreflightCache]:
        yield self.read()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if not self._path.exists():
                self._remove_stale_files()
            replace_whole(self._path, json_format.MessageToJson(self._memory))
            self._unsaved = False
        except OSError as error:
            if not self._unsaved:
                log.warning(
                    "preflight's results are not kept in %s: %s", self._path.parent, error.strerror
                )
            self._unsaved = True

    def recall(self, machine: hw.Machine) -> None:
        """Add what is remembered to a fresh inventory."""
        memory = self.read()
        for gpu in machine.gpus:
            gpu.quarantine = memory.quarantine.get(gpu.uuid, "")
            if gpu.uuid in memory.loaded_widths:
                gpu.pcie_loaded_width = memory.loaded_widths[gpu.uuid]
        for link in machine.links:
            key = pair_key(machine, link)
            known = memory.links.get(key)
            if link.HasField("advertised") and not link.advertised:
                link.state = hw.LINK_STATE_NOT_ADVERTISED
            elif known and (known.state in LASTING or _is_fresh(known.probed_at)):
                link.MergeFrom(known)
            elif memory.unfinished.get(key, 0) >= UNFINISHED_MEANS_HUNG:
                link.state, link.detail = hw.LINK_STATE_HUNG, "earlier probes of it never returned"

    def rehearsals(self, software: str) -> list[hw.Rehearsal]:
        known = self.read().rehearsals.get(software, hw.PreflightCache.Rehearsals()).rehearsals
        fresh = [copy.copy(result) for result in known if _is_fresh(result.finished_at)]
        for result in fresh:
            result.cached = True
        return fresh

    def remember_rehearsal(self, software: str, result: hw.Rehearsal) -> None:
        with self.edit() as memory:
            memory.rehearsals[software].rehearsals.append(result)
            for key, entry in list(memory.rehearsals.items()):
                kept = [r for r in entry.rehearsals if _is_fresh(r.finished_at)][-MAX_REHEARSALS:]
                if kept:
                    entry.CopyFrom(hw.PreflightCache.Rehearsals(rehearsals=kept))
                else:
                    del memory.rehearsals[key]

    def forget(self, *, faults_too: bool) -> None:
        with self.edit() as memory:
            if faults_too:
                memory.Clear()
            memory.ClearField("rehearsals")
            for key in [key for key, link in memory.links.items() if link.state not in LASTING]:
                del memory.links[key]

    def lift_quarantine(self, uuid: str) -> None:
        """Forget all that stood against one GPU, its pairs included."""
        with self.edit() as memory:
            memory.quarantine.pop(uuid, None)
            memory.ClearField("rehearsals")
            for table in (memory.links, memory.unfinished):
                for key in [key for key in table if uuid in key.split()]:
                    del table[key]

    def _remove_stale_files(self) -> None:
        # A home may be shared by many hosts, so another boot's file is not known to be dead.
        for path in self._path.parent.glob("preflight-*"):
            if time.time() - path.stat().st_mtime > STALE_FILE_S:
                path.unlink()


def _is_fresh(moment: float) -> bool:
    return 0 <= time.time() - moment < FRESH_S
