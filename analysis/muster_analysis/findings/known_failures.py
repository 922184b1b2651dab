"""The failures that Muster knows by what they print. To teach it another, add a row in known/.

Live crashes, rehearsals and `muster diagnose` all read this table. Causes come before their
symptoms: where a log shows several, the earlier row is reported first. A message that only
suggests its cause belongs in known/usual_causes.py.
"""

from muster_analysis.findings.kinds import Kind, KnownFailure
from muster_analysis.findings.known.crashes import CRASHES
from muster_analysis.findings.known.gpus import GPU_FAILURES
from muster_analysis.findings.known.network import NETWORK_FAILURES
from muster_analysis.findings.known.waits import WAITS

# Each variable that a row's `cures` may name, with its value. Those that cost the most speed come
# first, and are the first that the search takes away again.
CURES = {
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NET_GDR_LEVEL": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_CUMEM_HOST_ENABLE": "0",
}

KNOWN_FAILURES = {
    **GPU_FAILURES,
    **NETWORK_FAILURES,
    **CRASHES,
    **WAITS,
    "harmless-warning": KnownFailure(
        Kind.NOTICE,
        "NCCL found no InfiniBand library or network plugin, which is harmless",
        "Nothing, unless the job was meant to use InfiniBand or that plugin.",
        hints=(r"Failed to open libibverbs", r"No plugin found"),
    ),
}  # fmt: skip

# What a rank says when another has already failed. Never a cause while a cause is present.
CONSEQUENCES = (
    r"Connection closed by peer",
    # A download can be reset too, and that is the rank's own failure.
    r"(?:[Gg]loo|NCCL|c10d|RuntimeError|Dist[A-Za-z]+Error).*Connection reset by peer",
    r"closed by remote peer",
    r"remote process exited",
    r"ChildFailedError",
    r"(?:[Gg]loo|DistNetworkError).*Broken pipe",
    r"gloo.*Socket (?:unexpectedly )?closed",
    r"[Ff]ailed to recv, got 0 bytes",
    r"NCCL communicator was aborted",
    r"has failed to (?:send a keep-alive heartbeat to|shutdown) the rendezvous",
    r'Failed to check the "should dump" flag on TCPStore',
    r"RendezvousClosedError",
    r"successfully reached monitoredBarrier, but received errors",
    r"Application timeout caused pair closure",
    r"Got completion.*(?:with error 5\b|status=5\b|WR_FLUSH_ERR)",
    r"DataLoader worker \(pid \d+\) is killed by signal: Terminated",
)
