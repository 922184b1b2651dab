"""The lab: every GPU, the running jobs and the queue. And one node."""

import functools
import time
from collections.abc import Mapping

from markupsafe import Markup

from muster.dashboard.page import Content, Page
from muster.dashboard.rendering import address, render
from muster.errors import BadInput
from muster_analysis.live import words
from muster_analysis.report.html import pairs
from muster_proto.job_pb2 import Report
from muster_proto.live_pb2 import LiveNode, LookResponse
from muster_proto.service_pb2 import NodeInfo
from muster_proto.util import text

# With more GPUs than this, a tile has room only for its colour.
ROOMY_GPUS = 128
RUNNING_SHOWN, QUEUED_SHOWN, FREE_SHOWN = 12, 15, 12
INVENTORY_S = 5.0


class _Draining(Page):
    def act(self, form: Mapping[str, str]) -> str:
        node, gpu = form.get("node", ""), form.get("gpu", "")
        if self.lab.cluster is None or not ((gpu.isdecimal() and len(gpu) < 5) or not gpu):
            raise BadInput("only a cluster's nodes and GPUs can be drained")
        index = int(gpu) if gpu else None
        if form.get("do") == "drain":
            self.lab.cluster.drain(node, index, text.printable(form.get("reason", "")))
        elif form.get("do") == "resume":
            self.lab.cluster.resume(node, index)
        return address("nodes", self.name) if self.name else "/"


class LabPage(_Draining):
    path, template, tab = "/", "lab.html", "Lab"

    def content(self) -> Content:
        scene = self.lab.scene()
        look = scene.look
        running, queue = words.split_queue(look)
        free = [(node, [gpu.index for gpu in node.gpus if gpu.free]) for node in look.nodes]
        free = sorted((entry for entry in free if entry[1]), key=lambda entry: -len(entry[1]))
        count = sum(len(node.gpus) for node in look.nodes)
        # One's own jobs come first, since a long list is cut.
        running.sort(key=lambda job: look.user not in ("", job.info.owner))
        values = _for_tiles(look) | {
            "gpu_count": count,
            "free_count": sum(len(indices) for _, indices in free),
            "free": free[:FREE_SHOWN],
            "more_free": len(free[FREE_SHOWN:]),
            "dense": [_dense(n.SerializeToString()) for n in look.nodes]
            if count > ROOMY_GPUS
            else [],
            "running": running[:RUNNING_SHOWN],
            "running_count": len(running),
            "queue": queue[:QUEUED_SHOWN],
            "has_cluster": self.lab.cluster is not None,
        }
        return Content("Lab", values, scene.trouble)


class NodePage(_Draining):
    path, template = "/nodes/{name}", "node.html"
    _inventory: NodeInfo | None = None
    _inventory_due = 0.0

    def content(self) -> Content:
        scene = self.lab.scene()
        nodes = [node for node in scene.look.nodes if node.name == self.name]
        if not nodes:
            raise scene.trouble or BadInput(f"there is no node {self.name[:80]}")
        due = time.monotonic() >= self._inventory_due and not (scene.trouble or nodes[0].local)
        if self.lab.cluster and due:
            self._inventory = self.lab.cluster.node(self.name)
            self._inventory_due = time.monotonic() + INVENTORY_S
        plan, inventory = Report(), self._inventory or NodeInfo()
        plan.plan.nodes.add(name=self.name, machine=inventory.machine)
        values = {"nodes": nodes, "matrices": pairs.matrices(plan), "findings": inventory.findings}
        return Content(self.name, _for_tiles(scene.look) | values, scene.trouble)


def _for_tiles(look: LookResponse) -> dict[str, object]:
    return {"look": look, "jobs": {job.info.id: job for job in look.jobs}}


@functools.lru_cache(maxsize=2048)
def _dense(node: bytes) -> Markup:
    """It holds nothing private, so all who look share the work."""
    return render("dense_node.html", node=LiveNode.FromString(node))
