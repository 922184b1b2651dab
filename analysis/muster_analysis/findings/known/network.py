"""Failures of the network between ranks."""

from muster_analysis.findings.kinds import Kind, KnownFailure, Variant

# The plugin says these on any machine without EFA, and NCCL goes on without it.
_NO_EFA = (
    "aws-ofi-nccl initialization failed|Failed to init|Only EFA|No eligible providers"
    "|Couldn't find any|OFI fi_getinfo|Unable to find a protocol"
)

NETWORK_FAILURES = {
    "ib-memlock": KnownFailure(
        Kind.SETUP,
        "InfiniBand cannot pin enough memory",
        "Make memlock unlimited inside the job: ulimit -l unlimited, LimitMEMLOCK=infinity, or "
        "docker run --ulimit memlock=-1.",
        (r"ibv_reg_mr(?:_iova2)?(?:\(\))? failed",
         r"Call to ibv_create_(?:cq|qp) failed with error Cannot allocate memory"),
        variants=(
            Variant(r"failed with error (?:Bad address|Invalid argument)",
                    "InfiniBand cannot register a buffer, which is usually a GPU's",
                    "Load nvidia-peermem, or set NCCL_NET_GDR_LEVEL=0. Also check that "
                    "ulimit -l is unlimited inside the job."),
        ),
        cures=("NCCL_IB_DISABLE",),
    ),
    "ib-gpudirect": KnownFailure(
        Kind.SETUP,
        "GPUDirect RDMA fails",
        "Set NCCL_NET_GDR_LEVEL=0. Turning PCIe ACS off is the lasting cure.",
        (r"Got completion.*(?:with error 4\b|status=4\b|LOC_PROT_ERR)",),
        cures=("NCCL_NET_GDR_LEVEL", "NCCL_IB_DISABLE"),
    ),
    "ib-unreachable": KnownFailure(
        Kind.SETUP,
        "an InfiniBand or RoCE port has no route to its peer",
        "On RoCE, set NCCL_IB_GID_INDEX to a RoCE v2 entry of show_gids, and check that the ports "
        "share a subnet or are routed. Name only connected ports of one kind in NCCL_IB_HCA.",
        (r"ibv_modify_qp(?:\(\))? failed", r"Attempted to connect incompatible devices",
         r"Try selecting NICs of only one link type"),
        cures=("NCCL_IB_DISABLE",),
    ),
    "ib-retry-exceeded": KnownFailure(
        Kind.SETUP,
        "an InfiniBand or RoCE peer did not answer",
        "On RoCE, set your site's NCCL_IB_GID_INDEX. Otherwise check the cable, the switch and "
        "whether the peer had already died.",
        (r"Got completion.*(?:with error 12\b|status=12\b|WC_RETRY_EXC_ERR)",),
        cures=("NCCL_IB_DISABLE",),
    ),
    "efa-failed": KnownFailure(
        Kind.SETUP,
        "NCCL's libfabric plugin, which drives AWS's EFA, fails",
        "Make memlock unlimited inside the job, let the security group pass all traffic to and "
        "from itself, and update the EFA installer. Until then, NCCL_NET=Socket works, slowly.",
        (r"NET/OFI (?:CM: )?Unable to register memory",
         r":efa:.{0,80}?Unable to register MR",
         r"indicates that the security group on either this instance",
         rf"NCCL WARN NET/OFI (?!{_NO_EFA}).{{0,80}}?(?:[Ff]ail|[Ee]rror|Could|Unable|Invalid)"),
        hints=(rf"NCCL WARN NET/OFI (?:{_NO_EFA})",),
        warning="NCCL's libfabric plugin did not start, so EFA is not used if there is one",
        cures=("NCCL_NET_GDR_LEVEL", "NCCL_NET"),
    ),
    "wrong-interface": KnownFailure(
        Kind.SETUP,
        "ranks use a network interface on which they cannot reach each other",
        "Name the right one on each node in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. Gloo takes "
        "exact names, with no ^ or =.",
        (r"socketStartConnect.{0,80}(?:fail|exceeded)",
         r"connectFullMesh failed.*remote=\[?(?:127\.|::1\])",
         r"pair\.cc:\d+\] connect \[127\.[\d.]+\]:\d+: Connection refused",
         r"Net : Connect to.{0,60}failed : (?:No route to host|Network is unr|Connection timed)",
         r"Unable to find address for", r"no socket interface found",
         r"NET/Socket : no (?:usable listening )?interface found",
         r"PollConnect.{0,60}(?:No route to host|Network is unreachable|Connection timed out)",
         r"Call to connect failed : (?:No route to host|Network is unreach|Connection timed out)"),
        unless=r"retrying",
        from_victims=True,
        hints=(r"Bootstrap : Using (?:\S{0,200}?\[\d+\])?(?:veth|docker)",
               r"NET/Socket : Using (?:\S{0,200}?\[\d+\])?(?:veth|docker)"),
        warning="NCCL chose a container's interface, which other nodes usually cannot reach",
    ),
    "address-in-use": KnownFailure(
        Kind.SETUP,
        "a port is already taken",
        "Use another port, or end the job that has it. Under Muster, take MASTER_PORT from the "
        "environment. If any port fails, two processes both take themselves for rank 0.",
        (r"errno: 98\b", r"EADDRINUSE", r"\[Errno 98\]",
         r"Error: Address already in use"),
    ),
}  # fmt: skip
