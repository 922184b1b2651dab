"""What makes several nodes one job: addresses that reach, one P2P setting, one rehearsal."""

import hashlib
import re
from collections.abc import Container, Mapping, Sequence

from muster_analysis.findings.ranking import Trace, trace_of
from muster_analysis.planning import cures, p2p
from muster_proto import hardware_pb2 as hw
from muster_proto.job_pb2 import AttemptNode
from muster_proto.links import has_efa
from muster_proto.node_pb2 import Contact, Reached

LOOPBACK = hw.Interface(name="lo", address="127.0.0.1")
NCCL_INTERFACE, GLOO_INTERFACE = "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"

# These may differ between nodes. Every other variable must not.
_OWN = (NCCL_INTERFACE, GLOO_INTERFACE, cures.VISIBLE)
_VIRTUAL = re.compile(r"docker|br-|veth|virbr|cni|flannel|tailscale|tun|wg|zt")


def choose_interfaces(
    contacts: Sequence[Contact], reached: Sequence[Sequence[Reached]]
) -> list[hw.Interface | None]:
    """For each node, the best interface on which all the others reached it."""
    if len({contact.network for contact in contacts}) == 1:
        return [LOOPBACK] * len(contacts)

    def best(target: Contact) -> hw.Interface | None:
        others = [_seen(r, target) for c, r in zip(contacts, reached, strict=True) if c != target]
        good = [i for i in target.interfaces if all(i.address in seen for seen in others)]
        # By address last, so that nodes with two equal networks all take the same one.
        return min(
            good,
            key=lambda i: (bool(_VIRTUAL.match(i.name)), -i.speed_mbps, i.address.split(".")),
            default=None,
        )

    return [best(contact) for contact in contacts]


def most_cut_off(
    contacts: Sequence[Contact], reached: Sequence[Sequence[Reached]]
) -> tuple[int, list[str]]:
    """The node with the most broken paths, and every broken path in words."""
    blame, paths = [0] * len(contacts), []
    for source, own in enumerate(reached):
        for target, contact in enumerate(contacts):
            if source != target and not _seen(own, contact):
                # Being unreachable weighs more than not reaching: firewalls mostly guard entry.
                blame[source], blame[target] = blame[source] + 2, blame[target] + 3
                addresses = ", ".join(f"{i.address} ({i.name})" for i in contact.interfaces)
                paths.append(f"{contacts[source].node} cannot reach {contact.node} at {addresses}")
    if not paths:
        return choose_interfaces(contacts, reached).index(None), ["No one network joins them all."]
    return max(range(len(contacts)), key=lambda index: (blame[index], index)), paths


def _seen(reached: Sequence[Reached], contact: Contact) -> set[str]:
    return {entry.address for entry in reached if entry.node == contact.node}


def interface_env(interface: hw.Interface, users_env: Container[str]) -> dict[str, str]:
    # Without "=", NCCL takes eth1 to mean eth10 too. Gloo does not accept it.
    env = {NCCL_INTERFACE: f"={interface.name}", GLOO_INTERFACE: interface.name}
    return {name: value for name, value in env.items() if name not in users_env}


def strictest(nodes: Sequence[AttemptNode]) -> dict[str, str]:
    """Each end picks its transport alone, so all nodes get every node's cures."""
    shared = {k: v for node in nodes for k, v in node.env.items() if k not in _OWN}
    reaches = [reach for node in nodes if (reach := p2p.reach_of(node.env)) is not None]
    shared.pop(p2p.DISABLE, None)
    shared.pop(p2p.LEVEL, None)
    return shared | p2p.settings_for(min(reaches, default=None))


def with_shared(node: AttemptNode, shared: Mapping[str, str]) -> dict[str, str]:
    """What the node's own NCCL configuration files set stays as it is there."""
    kept = set(node.machine.nccl_conf)
    if p2p.chosen_by_user(node.machine.nccl_conf):
        kept |= {p2p.DISABLE, p2p.LEVEL}
    own = {name: value for name, value in node.env.items() if name in _OWN}
    return own | {name: value for name, value in shared.items() if name not in kept}


def unused_efa(nodes: Sequence[AttemptNode], trial: hw.Rehearsal, env: Container[str]) -> bool:
    """Without its plugin, or if that cannot start, NCCL takes sockets without an error."""
    by_choice = cures.NETWORK in env
    everywhere = all(has_efa(node.machine) for node in nodes)
    return everywhere and "NET/Socket" in trial.transports and not by_choice


def without_gpus(nodes: Sequence[AttemptNode]) -> list[int]:
    """Those that would run on the CPU beside others that would not."""
    bare = [index for index, node in enumerate(nodes) if not node.gpus]
    return bare if len(bare) < len(nodes) else []


def cache_key(nodes: Sequence[AttemptNode], contacts: Sequence[Contact]) -> str:
    facts = [
        (c.software, c.network, [(i.name, i.address) for i in c.interfaces], list(node.gpus))
        for node, c in zip(nodes, contacts, strict=True)
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def combine(results: Sequence[hw.Rehearsal], names: Sequence[str]) -> hw.Rehearsal:
    """One result for all nodes, which names the node at fault if one stands out."""
    failed = [(name, r) for name, r in zip(names, results, strict=True) if not cures.passed(r)]
    own_fault = [
        (name, result)
        for name, result in failed
        if result.outcome != hw.REHEARSAL_OUTCOME_INTERRUPTED
        and trace_of(result.detail) < Trace.CONSEQUENCE
    ]
    # A node that fails leaves the others hanging, and never the other way round.
    causes = [item for item in own_fault if item[1].outcome != hw.REHEARSAL_OUTCOME_HUNG]
    blamed = causes or own_fault or failed
    combined = hw.Rehearsal()
    combined.CopyFrom(blamed[0][1] if blamed else min(results, key=lambda r: r.bus_gbps))
    combined.transports[:] = sorted({name for result in results for name in result.transports})
    combined.nodes[:], combined.blamed_nodes[:] = names, [name for name, _ in blamed]
    return combined
