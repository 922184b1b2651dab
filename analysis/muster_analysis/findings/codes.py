"""The table of findings: what each code means, its remedy, and the log text that betrays it.

Within the table, causes come before their symptoms: where a log shows several codes, the
earlier entry is reported first. docs/findings.md is generated from here.
"""

from dataclasses import dataclass
from enum import Enum

from muster_analysis.findings.training_codes import TRAINING_CODES


class Kind(Enum):
    HARDWARE = "Hardware"
    SETUP = "Set-up"
    CRASH = "Crashes"
    HANG = "Hangs"
    TRAINING = "Training"
    NOTICE = "Notices"


@dataclass(frozen=True)
class Code:
    kind: Kind
    meaning: str
    remedy: str
    # Regular expressions for one message of a log; see lines.phrase for their rules.
    signs: tuple[str, ...] = ()
    # Reported from a log only when nothing else explains it.
    symptom: bool = False
    # Signs that a healthy job can show too, so that they explain no failure.
    hints: tuple[str, ...] = ()


P2P_CURE = (
    "The lasting cure is usually to turn off the IOMMU (or boot with iommu=pt) and PCIe ACS in "
    "the firmware, or a newer driver."
)
_P2P = f"Avoid the pair, or keep NCCL from using P2P on it. {P2P_CURE}"
_XID = r"Xid \([^)]{0,40}\): "
# What follows the name of NCCL's source file, on which the meaning of these depends.
_CUDA_FAILURE = r"[:\d]*(?:\([^)]{0,60}\))?(?:NCCL WARN)? Cuda failure"
_INVALID_ARGUMENT = _CUDA_FAILURE + r"[\d'\"]*invalid argument"

# NVIDIA's catalogue, for the Xids that take a GPU out of use.
FATAL_XIDS = {
    79: "gpu-lost",
    **dict.fromkeys((48, 64, 95, 140), "gpu-ecc"),
    **dict.fromkeys(
        (46, 54, 62, 74, 109, 110, 119, 120, 136, 143, 150, 151, 155, 156, 158), "gpu-xid"
    ),
}
# Each of these is fatal or harmless, as its message says. NVML passes on only the number.
NVLINK_XIDS = range(144, 150)
# It tells what the driver asks for after another Xid: 1 to 4 are resets and a reboot.
RECOVERY_XID = 154
# Xids whose message makes them fatal.
FATAL_XID_MESSAGES = (
    _XID + rf"({'|'.join(map(str, NVLINK_XIDS))}),.{{0,120}}?(?<![Nn]on)(?<![Nn]on-)Fatal XC",
    _XID + rf"({RECOVERY_XID}),.{{0,120}}? to 0x[1-4]\(",
)


def _xids(code: str) -> str:
    return _XID + f"({'|'.join(str(x) for x, c in FATAL_XIDS.items() if c == code)})\\b"


def _cuda_errors(numbers: str) -> tuple[str, ...]:
    return rf"Cuda failure (?:{numbers})\b", rf"CUDA error:? (?:{numbers})\b"


CODES: dict[str, Code] = {
    "gpu-lost": Code(
        Kind.HARDWARE,
        "a GPU has fallen off the bus or does not answer",
        "Reboot the machine, and check the GPU's power cables, riser and cooling.",
        (_xids("gpu-lost"), r"fallen off the bus", r"GPU is lost",
         r"nvmlDeviceGetHandleByIndex\(\d+\) failed"),
    ),
    "gpu-ecc": Code(
        Kind.HARDWARE,
        "a GPU has uncorrected memory errors",
        "Keep jobs off the GPU until it is reset (nvidia-smi --gpu-reset) or the machine is "
        "rebooted. Replace it if the errors return.",
        (r"uncorrectable ECC error", r"cudaErrorECCUncorrectable", _xids("gpu-ecc")),
    ),
    "gpu-xid": Code(
        Kind.HARDWARE,
        "the driver logged an Xid error for a GPU",
        "Keep jobs off the GPU and reset it. NVIDIA's Xid catalogue explains the number.",
        (_xids("gpu-xid"), *FATAL_XID_MESSAGES, r"uncorrectable NVLink error"),
    ),
    "gpu-quarantined": Code(
        Kind.HARDWARE,
        "a GPU failed earlier in this boot and is kept out of use",
        "Reset the GPU or reboot; `muster doctor --retest` then admits it again.",
    ),
    "p2p-hang": Code(Kind.HARDWARE, "direct copies between two GPUs never finish", _P2P),
    "p2p-corrupt": Code(
        Kind.HARDWARE,
        "direct copies between two GPUs deliver wrong bytes",
        _P2P,
        (r"Verification error @ element",),
    ),
    "p2p-slow": Code(
        Kind.HARDWARE, "direct copies between two GPUs are far slower than through the host", _P2P
    ),
    "p2p-unknown": Code(
        Kind.HARDWARE,
        "a pair of GPUs could not be probed",
        "Nothing is excluded for this; the rehearsal decides.",
    ),
    "gpu-busy": Code(
        Kind.HARDWARE,
        "someone else is using a GPU",
        "Add --wait to start when it is free, or --share-gpus to use it as it is, unprobed.",
    ),
    "gpu-throttled": Code(
        Kind.HARDWARE,
        "heat or power supply is slowing a GPU",
        "Check the fans, the airflow and the power supply.",
    ),
    "gpu-remap-pending": Code(
        Kind.HARDWARE,
        "a GPU waits for a reset to replace a bad row of memory",
        "New work is safe. Reset the GPU when it is next idle.",
    ),
    "pcie-narrow": Code(
        Kind.HARDWARE,
        "a GPU's PCIe link is narrower under load than it could be",
        "Reseat the card or its riser, and check which slots share lanes.",
    ),
    "driver-mismatch": Code(
        Kind.SETUP,
        "the NVIDIA kernel module and its libraries have different versions",
        "Reboot, or unload and load the nvidia modules.",
        (r"Driver/library version mismatch", r"NVRM: API mismatch",
         r"unsupported display driver / cuda driver combination"),
    ),
    "driver-error": Code(
        Kind.SETUP,
        "the NVIDIA driver does not work",
        "See what nvidia-smi and dmesg say. For a job that needs no GPU, use --gpus 0.",
        (r"couldn't communicate with the NVIDIA driver",),
    ),
    "fabric-manager": Code(
        Kind.SETUP,
        "the NVSwitch fabric is not set up",
        "Start nvidia-fabricmanager, in the same version as the driver.",
        (r"system not yet initialized", r"cudaErrorSystemNotReady", r"Error 802:",
         *_cuda_errors("802")),
    ),
    "gpu-mig": Code(
        Kind.SETUP,
        "a GPU is split with MIG, whose slices have no P2P and which Muster does not place jobs on",
        "Use whole GPUs, or turn MIG off with nvidia-smi -i GPU -mig 0.",
    ),
    "gpu-compute-mode": Code(
        Kind.SETUP,
        "a GPU's compute mode forbids or limits its use",
        "An administrator can change it with nvidia-smi -i GPU -c DEFAULT.",
    ),
    "too-few-gpus": Code(
        Kind.SETUP,
        "the job asks for more GPUs than there are",
        "Ask for fewer, or for a range such as --gpus 1:4. --gpus 0 runs on the CPU.",
    ),
    "visible-devices": Code(
        Kind.SETUP,
        "CUDA_VISIBLE_DEVICES names something that is not a GPU here",
        "List nvidia-smi's numbers or UUIDs, each once, or unset the variable.",
    ),
    "iommu-on": Code(
        Kind.SETUP,
        "an IOMMU translates traffic between GPUs, which can hang or corrupt PCIe P2P",
        "On bare metal, boot with iommu=pt or turn it off in the firmware (VT-d or AMD-Vi).",
    ),
    "acs-on": Code(
        Kind.SETUP,
        "PCIe ACS diverts traffic between GPUs through the CPU, which slows or hangs P2P",
        "On bare metal, turn ACS off in the firmware or with setpci.",
    ),
    "unsafe-setting": Code(
        Kind.SETUP,
        "the job's own NCCL variables leave P2P on for a faulty pair, or are misspelt",
        "Unset the variable and let Muster choose.",
    ),
    "unsafe-copies": Code(
        Kind.SETUP,
        "one process drives a faulty pair of GPUs, and no NCCL variable governs its copies",
        "Ask for fewer GPUs, or use DistributedDataParallel with one rank for each GPU.",
    ),
    "nccl-version": Code(
        Kind.SETUP,
        "the NCCL library does not fit torch, the GPU or the other ranks",
        "Install the NCCL that your torch was built for, or a newer one, on every node, and check "
        "that LD_LIBRARY_PATH holds no other.",
        (r"undefined symbol: nccl", r"Mismatched NCCL version", r"exceeds device/fn maxSharedMem",
         # With a real size, this was a regression in NCCL.
         r"attaching to shared memory segment[^()]{0,80}\(size [1-9]"),
    ),
    "cumem-host": Code(
        Kind.SETUP,
        "NCCL's cuMem host buffers do not work here, however much of /dev/shm is free",
        "Set NCCL_CUMEM_HOST_ENABLE=0.",
        (r"attaching to shared memory segment[^()]{0,80}\(size 0\)",
         rf"transport/shm\.cc{_INVALID_ARGUMENT}"),
    ),
    "shm-too-small": Code(
        Kind.SETUP,
        "/dev/shm is too small",
        "Enlarge /dev/shm (docker run --shm-size=1g or more). Until then, NCCL_SHM_DISABLE=1 "
        "spares NCCL's share, and fewer loader workers spare theirs.",
        (r"failed to extend /dev/shm/nccl-", r"posix_fallocate failed",
         r"Error while creating shared memory segment", r"Unexpected bus error",
         r"killed by signal: Bus error", r"unable to write to file </torch_",
         r"unable to allocate shared mem",
         rf"(?:shmutils\.cc|shm\.h){_INVALID_ARGUMENT}"),
    ),
    "shm-removed-at-logout": Code(
        Kind.SETUP,
        "logind deletes a user's shared memory when they log out, which can crash their queued job",
        "Set RemoveIPC=no under [Login] in /etc/systemd/logind.conf, and restart systemd-logind. "
        "For one user, `loginctl enable-linger USER` is enough.",
    ),
    "nvls-failed": Code(
        Kind.SETUP,
        "NVLink SHARP (NVLS) does not work",
        "Set NCCL_NVLS_ENABLE=0. Resetting the GPUs or rebooting is the lasting cure.",
        (rf"nvls\.cc{_CUDA_FAILURE}", r"Failed to bind NVLink SHARP"),
    ),
    "mnnvl-failed": Code(
        Kind.SETUP,
        "NVLink between nodes (MNNVL) is there but does not work",
        "Set NCCL_MNNVL_ENABLE=0. The lasting cure is a working IMEX domain: see "
        "nvidia-imex-ctl -N and /dev/nvidia-caps-imex-channels.",
        (r"MNNVL \(cliqueSize \d+\) is available but not (?:working|supported)",),
    ),
    "p2p-unsupported": Code(
        Kind.SETUP,
        "CUDA refused peer access between two GPUs",
        "No cure is confirmed. Try NCCL_P2P_DISABLE=1, at most eight GPUs, or a newer driver.",
        (r"peer access is not supported", r"peer mapping resources exhausted",
         *_cuda_errors("217|711")),
    ),
    "wrong-rank-count": Code(
        Kind.SETUP,
        "the script expects another number of ranks than were started",
        "Give --gpus or --nproc-per-node the script's number of devices, or let the script start "
        "its own ranks with `muster run --exec python SCRIPT`.",
        (r"in Lightning, but the product.*does not match the world size",),
    ),
    "duplicate-gpu": Code(
        Kind.SETUP,
        "two ranks use the same GPU",
        'Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before the first collective, '
        "and start no more ranks than GPUs.",
        (r"Duplicate GPU detected", r"Multiple Ranks are using the same GPU"),
    ),
    "ib-memlock": Code(
        Kind.SETUP,
        "InfiniBand cannot pin enough memory",
        "Make memlock unlimited inside the job: ulimit -l unlimited, LimitMEMLOCK=infinity, or "
        "docker run --ulimit memlock=-1.",
        (r"ibv_reg_mr(?:_iova2)?(?:\(\))? failed",),
    ),
    "ib-gpudirect": Code(
        Kind.SETUP,
        "GPUDirect RDMA fails",
        "Set NCCL_NET_GDR_LEVEL=0. Turning PCIe ACS off is the lasting cure.",
        (r"Got completion.*(?:with error 4\b|status=4\b|LOC_PROT_ERR)",),
    ),
    "ib-retry-exceeded": Code(
        Kind.SETUP,
        "an InfiniBand or RoCE peer did not answer",
        "On RoCE, set your site's NCCL_IB_GID_INDEX. Otherwise check the cable, the switch and "
        "whether the peer had already died.",
        (r"Got completion.*(?:with error 12\b|status=12\b|WC_RETRY_EXC_ERR)",),
    ),
    "ib-port-down": Code(
        Kind.SETUP,
        "an InfiniBand port is not active, so NCCL skips it",
        "Check the cable and the subnet manager, if the port is meant to be used.",
    ),
    "efa-failed": Code(
        Kind.SETUP,
        "NCCL's libfabric plugin, which drives AWS's EFA, fails",
        "Make memlock unlimited inside the job, let the security group pass all traffic to and "
        "from itself, and update the EFA installer. Until then, NCCL_NET=Socket works, slowly.",
        (r"NET/OFI (?:CM: )?Unable to register memory",
         r"indicates that the security group on either this instance"),
    ),
    "efa-unused": Code(
        Kind.SETUP,
        "the nodes have EFA, but NCCL uses plain sockets between them, which are far slower",
        "Install aws-ofi-nccl and put it on LD_LIBRARY_PATH. With NCCL_DEBUG=INFO, the NET/OFI "
        "lines say why it did not start.",
    ),
    "wrong-interface": Code(
        Kind.SETUP,
        "ranks use a network interface on which they cannot reach each other",
        "Name the right one on each node in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. Gloo takes "
        "exact names, with no ^ or =.",
        (r"socketStartConnect.{0,80}(?:fail|exceeded)",
         r"connectFullMesh failed.*remote=\[?(?:127\.|::1\])",
         r"Unable to find address for", r"no socket interface found"),
        hints=(r"Bootstrap : Using (?:\S{0,200}?\[\d+\])?(?:veth|docker)",
               r"NET/Socket : Using (?:\S{0,200}?\[\d+\])?(?:veth|docker)"),
    ),
    "address-in-use": Code(
        Kind.SETUP,
        "a port is already taken",
        "Use another port. Under Muster, take MASTER_PORT from the environment.",
        (r"errno: 98\b", r"EADDRINUSE", r"\[Errno 98\]"),
    ),
    "node-missing": Code(
        Kind.SETUP,
        "a node of a `muster run` on several nodes did not join in time",
        "Start the same command on every node, and let each reach node 0's port. "
        "--join-timeout gives them longer.",
    ),
    "node-refused": Code(
        Kind.SETUP,
        "a node came with another secret, other options or another version than node 0",
        "Give every node the same MUSTER_SECRET, options, Muster and torch.",
    ),
    "node-unreachable": Code(
        Kind.SETUP,
        "the job's nodes cannot all reach each other on any address",
        "Let the nodes open TCP connections to each other, on any port, over one IPv4 network.",
    ),
    "node-unfit": Code(
        Kind.SETUP,
        "a node cannot run this job as its owner",
        "Submit as an ordinary user who has an account on every node and can use the folder, the "
        "script, the interpreter and --output there, or choose nodes with --node.",
    ),
    "never-fits": Code(
        Kind.SETUP,
        "no set of nodes could ever run the job",
        "`muster nodes` shows what the cluster has.",
    ),
    "rehearsal-failed": Code(
        Kind.SETUP,
        "collectives failed on the chosen GPUs before the job began",
        "Run `muster doctor --retest`, and read the evidence. --no-preflight launches regardless.",
    ),
    "cuda-oom": Code(
        Kind.CRASH,
        "a GPU ran out of memory",
        "Use a smaller batch, and look for another process on that GPU.",
        (r"CUDA out of memory", r"CUDA error: out of memory", r"Cuda failure \d*'out of memory'"),
    ),
    "host-oom": Code(
        Kind.CRASH,
        "the kernel killed a process because memory ran out",
        "Use fewer loader workers, load less into each rank, or ask for more memory.",
        (r"[Oo]ut of memory: Kill(?:ed)? process \d+", r"Killed process \d+ \(.*\),? total-vm:",
         r"Detected \d+ oom[-_]kill event", r"oom-kill:constraint="),
    ),
    "unused-parameters": Code(
        Kind.CRASH,
        "some of DDP's parameters got no gradient",
        "Use every parameter in the loss, or pass find_unused_parameters=True to DDP.",
        (r"Expected to have finished reduction in the prior iteration",),
    ),
    "collective-mismatch": Code(
        Kind.HANG,
        "ranks entered different collectives, or the same one with different sizes",
        "Make every rank call the same collectives in the same order, with the same shapes and "
        "the same NCCL settings.",
        (r"op\.preamble\.length <= op\.nbytes", r"[Mm]essage truncated : rec",
         r"(?:NCCL|NET/).*[Mm]essage truncated",
         r"Detected mismatch between collectives on ranks"),
    ),
    "launcher-hangup": Code(
        Kind.CRASH,
        "the terminal closed and took the launcher with it",
        "Run the job inside tmux, or under a scheduler.",
        (r"Received (?:1|Signals\.SIGHUP) death signal",
         r"SignalException: Process \d+ got signal: 1\b"),
    ),
    "rank-crashed": Code(
        Kind.CRASH,
        "a rank raised an exception or exited with an error",
        "Fix the error in this rank. Other ranks' connection errors only follow from it.",
    ),
    "rank-killed": Code(
        Kind.CRASH,
        "a signal ended a rank",
        "Find what sent the signal. SIGKILL often means that host memory ran out: look in dmesg.",
    ),
    "peer-lost": Code(
        Kind.CRASH,
        "the log shows only what followed from another process's failure",
        "Give `muster diagnose` the logs of every rank and node together, and their dmesg.",
    ),
    "cuda-error": Code(
        Kind.CRASH,
        "a CUDA call failed, for no reason that Muster knows",
        "Look for an Xid in dmesg, and run `muster doctor` on that machine.",
    ),
    "node-lost": Code(
        Kind.CRASH,
        "a node went silent or restarted, and took its ranks with it",
        "Look at the node and its worker. With --max-restarts a job goes on elsewhere.",
    ),
    "launch-failed": Code(
        Kind.CRASH,
        "torchrun, or Muster's supervision of it, failed",
        "Read the evidence; --dry-run prints the command.",
    ),
    "collective-cycle": Code(
        Kind.HANG,
        "ranks wait for each other in a circle",
        "Make all ranks use their groups in one agreed order.",
    ),
    "rank-exited": Code(
        Kind.HANG,
        "a rank left while others still needed it",
        "Make all ranks take the same steps and stop together: broadcast or all-reduce the "
        "decision to stop, or to skip a batch.",
    ),
    "rank-stuck": Code(
        Kind.HANG,
        "ranks wait for one that does not come",
        "Look at where the rank stands. If such a pause is intended, raise --hang-timeout.",
    ),
    "collective-stalled": Code(
        Kind.HANG,
        "every rank has arrived, and nothing moves",
        "Check that all ranks pass the same arguments, such as src. If they do, a link has "
        "failed: run `muster doctor --retest`.",
    ),
    "watchdog-timeout": Code(
        Kind.HANG,
        "PyTorch's own timeout ended a collective",
        "This is a symptom: the ranks that log no timeout are the suspects. At the first or "
        "second collective, look for broken P2P or a rank still preparing data.",
        (r"Watchdog caught collective operation timeout", r"Timed out waiting \d+ms for"),
        symptom=True,
    ),
    "rank-slow": Code(
        Kind.NOTICE,
        "ranks are waiting for one that has not arrived yet",
        "Nothing, if that is intended, as in evaluation or a checkpoint.",
    ),
    "no-progress": Code(
        Kind.NOTICE,
        "no rank has finished a step or a collective for far longer than usual",
        "Muster sees no wait, so it does not kill the job. If these lines should be quick, look "
        "for a rank that skipped a CUDA graph, a library's own collective, or a polled one.",
    ),
    "job-idle": Code(
        Kind.NOTICE,
        "no rank has done anything for a long time, and none waits in communication",
        "Muster does not kill such a job. `muster stacks` shows where it stands.",
    ),
    "rank-unwatched": Code(
        Kind.NOTICE,
        "Muster cannot see a rank's collectives",
        "Start Python without -I, -E or -S, and make wrappers add to PYTHONPATH, not replace it.",
    ),
    "time-limit": Code(
        Kind.NOTICE, "the job reached its --time", "Raise --time, or resume from a checkpoint."
    ),
    "dependency-failed": Code(
        Kind.NOTICE,
        "a job named in --after did not succeed",
        "Mend that job, and submit both again.",
    ),
    "world-size-changed": Code(
        Kind.NOTICE,
        "a range of GPUs gave the job fewer ranks than it could have, or than it had before",
        "The global batch changes with the world size. Give --gpus one number to forbid that.",
    ),
    "cpu-job": Code(
        Kind.NOTICE,
        "--gpus 0 on a machine with GPUs runs on the CPU",
        "--gpus is a count. To choose GPU 0, use CUDA_VISIBLE_DEVICES=0 with --gpus 1.",
    ),
    "harmless-warning": Code(
        Kind.NOTICE,
        "NCCL found no InfiniBand library or network plugin, which is harmless",
        "Nothing, unless the job was meant to use InfiniBand or that plugin.",
        hints=(r"Failed to open libibverbs", r"No plugin found"),
    ),
    "output-incomplete": Code(
        Kind.NOTICE,
        "a job's log, or a saved file, lacks part of the output",
        "Save the whole output, or run `muster doctor` on the machine.",
    ),
    "unrecognised": Code(
        Kind.NOTICE,
        "a file holds nothing that Muster recognises",
        "Muster reads job logs, dmesg, `nvidia-smi topo -m` and `-p2p r`, p2pBandwidthLatencyTest "
        "and simpleP2P. A job's log says more with NCCL_DEBUG=INFO.",
    ),
    "simulated": Code(
        Kind.NOTICE,
        "the GPUs are simulated, and the ranks run on the CPU",
        "Leave out --simulate to use this machine's own GPUs.",
    ),
    "audit-incomplete": Code(
        Kind.NOTICE,
        "one of the audit's hooks failed and switched itself off",
        "The job is not affected. What the hook measures is shown as unknown.",
    ),
    **{name: Code(Kind.TRAINING, *words) for name, words in TRAINING_CODES.items()},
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
)
