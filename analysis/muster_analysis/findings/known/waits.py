"""Waits that ran out. Each is a symptom: whoever did not come may have failed for a reason."""

from muster_analysis.findings.kinds import Kind, KnownFailure, Raised

_JOINING = r"TCPStore|_create_c10d_store|_rendezvous_handler|next_rendezvous|_rendezvous\b"
_STORE_TIMEOUT = r"Socket Timeout|wait timeout after"

WAITS = {
    "rank-stuck": KnownFailure(
        Kind.HANG,
        "ranks waited for one that did not come",
        "Find what the missing rank was doing; those that report the wait are its victims. If it "
        "prepares data or saves for long, do that beforehand, or give init_process_group a "
        "longer timeout.",
        (r"\[(?P<own>\d{1,6})\] is setting up NCCL communicator and retr(?:ie|ei)ving ncclUniqueId "
         r"from \[(?P<blamed>\d{1,6})\] via c10d key-value store by key '(?P<key>[^']{0,40})'"
         r".{0,80}?(?:[Tt]imeout|timed out)",
         r"Ranks? (?P<blamed>[\d,]{1,400}) failed to pass monitoredBarrier",
         r"missing ranks: [{\[](?P<blamed>[\d,]{1,4000})", r"Not all ranks joining collective"),
        # Once all have joined, a key that the store never gets is a rank that never set it.
        raised=(Raised(rf"^[\w.]+: (?:{_STORE_TIMEOUT})", rf"(?s)^(?!.*(?:{_JOINING}))"),),
        symptom=True,
        from_victims=True,
    ),
    "node-unreachable": KnownFailure(
        Kind.SETUP,
        "a process could not reach the job's rendezvous",
        "Give every node the same address and port, of a node that runs the job, by a name that "
        "resolves everywhere (see /etc/hosts) and not to 127.x. Open that port in the firewall, "
        "and check that the first node started and is still running.",
        (r"client socket has timed out after.{0,40}while trying to connect",
         r"client socket has failed to connect to any network address",
         r"connect\(\) timed out\. Original timeout", r"RuntimeError: connect\(\) timed out"),
        raised=(
            Raised(r"Connection (?:refused|timed out)|No route to host|Network is unreachable"
                   r"|Name or service not known|failure in name resolution", _JOINING),
        ),
        fallbacks=(r"The connection to the C10d store has failed",),
        hints=(r"network addresses of.{0,100}?cannot be retrieved \(gai error",
               r"client socket has failed to connect to.{0,100}?\(errno: 11[03]\b"),
        warning="the rendezvous's host does not resolve, or there is no route to it",
        symptom=True,
        from_victims=True,
    ),
    "node-missing": KnownFailure(
        Kind.SETUP,
        "fewer processes joined than the job expects",
        "Start as many as the world size: the launcher on every node (under Slurm, with srun), "
        "with the same address, port and number of nodes. See the missing ones' logs.",
        (r"seconds waiting for clients\. \d+/\d+ clients joined",
         r"Timed out initializing process group in store based barrier",
         r"timed out waiting for all \d+ members to join", r"api\.RendezvousTimeoutError"),
        raised=(Raised(rf"{_STORE_TIMEOUT}|^RendezvousTimeoutError", _JOINING),),
        symptom=True,
        from_victims=True,
    ),
    "watchdog-timeout": KnownFailure(
        Kind.HANG,
        "PyTorch's own timeout ended a collective",
        "This is a symptom: the ranks that log no timeout are the suspects. At the first or "
        "second collective, look for broken P2P or a rank still preparing data.",
        (r"Watchdog caught collective operation timeout", r"Timed out waiting \d+ms for",
         r"Caught collective operation timeout"),
        symptom=True,
    ),
}  # fmt: skip
