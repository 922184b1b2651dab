"""The failures that Muster knows by what they print. To teach it another, add a row here.

Live crashes, rehearsals and `muster diagnose` all read this table. Causes come before their
symptoms: where a log shows several, the earlier row is reported first.
"""

from signal import SIGBUS

from muster_analysis.findings import xids
from muster_analysis.findings.kinds import Kind, KnownFailure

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

P2P_CURE = (
    "The lasting cure is usually to turn off the IOMMU (or boot with iommu=pt) and PCIe ACS in "
    "the firmware, or a newer driver."
)
P2P_REMEDY = f"Avoid the pair, or keep NCCL from using P2P on it. {P2P_CURE}"
# What follows the name of NCCL's source file, on which the meaning of these depends.
_CUDA_FAILURE = r"[:\d]*(?:\([^)]{0,60}\))?(?:NCCL WARN)? Cuda failure"
_INVALID_ARGUMENT = _CUDA_FAILURE + r"[\d'\"]*invalid argument"


def _cuda_errors(numbers: str) -> tuple[str, ...]:
    return rf"Cuda failure (?:{numbers})\b", rf"CUDA error:? (?:{numbers})\b"


KNOWN_FAILURES = {
    "gpu-lost": KnownFailure(
        Kind.HARDWARE,
        "a GPU has fallen off the bus or does not answer",
        "Reboot the machine, and check the GPU's power cables, riser and cooling.",
        (xids.pattern("gpu-lost"), r"fallen off the bus", r"GPU is lost",
         r"nvmlDeviceGetHandleByIndex\(\d+\) failed"),
        incurable=True,
    ),
    "gpu-ecc": KnownFailure(
        Kind.HARDWARE,
        "a GPU has uncorrected memory errors",
        "Keep jobs off the GPU until it is reset (nvidia-smi --gpu-reset) or the machine is "
        "rebooted. Replace it if the errors return.",
        (r"uncorrectable ECC error", r"cudaErrorECCUncorrectable", xids.pattern("gpu-ecc")),
        incurable=True,
    ),
    "gpu-xid": KnownFailure(
        Kind.HARDWARE,
        "the driver logged an Xid error for a GPU",
        "Keep jobs off the GPU and reset it. NVIDIA's Xid catalogue explains the number.",
        (xids.pattern("gpu-xid"), *xids.FATAL_XID_MESSAGES, r"uncorrectable NVLink error"),
        incurable=True,
    ),
    "p2p-corrupt": KnownFailure(
        Kind.HARDWARE,
        "direct copies between two GPUs deliver wrong bytes",
        P2P_REMEDY,
        (r"Verification error @ element",),
    ),
    "driver-mismatch": KnownFailure(
        Kind.SETUP,
        "the NVIDIA kernel module and its libraries have different versions",
        "Reboot, or unload and load the nvidia modules.",
        (r"Driver/library version mismatch", r"NVRM: API mismatch",
         r"unsupported display driver / cuda driver combination"),
        incurable=True,
    ),
    "driver-error": KnownFailure(
        Kind.SETUP,
        "the NVIDIA driver does not work",
        "See what nvidia-smi and dmesg say. For a job that needs no GPU, use --gpus 0.",
        (r"couldn't communicate with the NVIDIA driver",),
    ),
    "fabric-manager": KnownFailure(
        Kind.SETUP,
        "the NVSwitch fabric is not set up",
        "Start nvidia-fabricmanager, in the same version as the driver.",
        (r"system not yet initialized", r"cudaErrorSystemNotReady", r"Error 802:",
         *_cuda_errors("802")),
        incurable=True,
    ),
    "nccl-version": KnownFailure(
        Kind.SETUP,
        "the NCCL library does not fit torch, the GPU or the other ranks",
        "Install the NCCL that your torch was built for, or a newer one, on every node, and check "
        "that LD_LIBRARY_PATH holds no other.",
        (r"undefined symbol: nccl", r"Mismatched NCCL version", r"exceeds device/fn maxSharedMem",
         # With a real size, this was a regression in NCCL.
         r"attaching to shared memory segment[^()]{0,80}\(size [1-9]"),
        incurable=True,
    ),
    "cumem-host": KnownFailure(
        Kind.SETUP,
        "NCCL's cuMem host buffers do not work here, however much of /dev/shm is free",
        "Set NCCL_CUMEM_HOST_ENABLE=0.",
        (r"attaching to shared memory segment[^()]{0,80}\(size 0\)",
         rf"transport/shm\.cc{_INVALID_ARGUMENT}"),
        cures=("NCCL_CUMEM_HOST_ENABLE", "NCCL_SHM_DISABLE"),
    ),
    "shm-too-small": KnownFailure(
        Kind.SETUP,
        "/dev/shm is too small",
        "Enlarge /dev/shm (docker run --shm-size=1g or more). Until then, NCCL_SHM_DISABLE=1 "
        "spares NCCL's share, and fewer loader workers spare theirs.",
        (r"failed to extend /dev/shm/nccl-", r"posix_fallocate failed",
         r"Error while creating shared memory segment", r"Unexpected bus error",
         r"killed by signal: Bus error", r"unable to write to file </torch_",
         r"unable to allocate shared mem",
         rf"(?:shmutils\.cc|shm\.h){_INVALID_ARGUMENT}"),
        cures=("NCCL_SHM_DISABLE",),
        signal=SIGBUS,
    ),
    "nvls-failed": KnownFailure(
        Kind.SETUP,
        "NVLink SHARP (NVLS) does not work",
        "Set NCCL_NVLS_ENABLE=0. Resetting the GPUs or rebooting is the lasting cure.",
        (rf"nvls\.cc{_CUDA_FAILURE}", r"Failed to bind NVLink SHARP"),
        cures=("NCCL_NVLS_ENABLE",),
    ),
    "mnnvl-failed": KnownFailure(
        Kind.SETUP,
        "NVLink between nodes (MNNVL) is there but does not work",
        "Set NCCL_MNNVL_ENABLE=0. The lasting cure is a working IMEX domain: see "
        "nvidia-imex-ctl -N and /dev/nvidia-caps-imex-channels.",
        (r"MNNVL \(cliqueSize \d+\) is available but not (?:working|supported)",),
        cures=("NCCL_MNNVL_ENABLE",),
    ),
    "p2p-unsupported": KnownFailure(
        Kind.SETUP,
        "CUDA refused peer access between two GPUs",
        "No cure is confirmed. Try NCCL_P2P_DISABLE=1, at most eight GPUs, or a newer driver.",
        (r"peer access is not supported", r"peer mapping resources exhausted",
         *_cuda_errors("217|711")),
        cures=("NCCL_CUMEM_HOST_ENABLE", "NCCL_P2P_DISABLE"),
    ),
    "wrong-rank-count": KnownFailure(
        Kind.SETUP,
        "the script expects another number of ranks than were started",
        "Give --gpus or --nproc-per-node the script's number of devices, or let the script start "
        "its own ranks with `muster run --exec python SCRIPT`.",
        (r"in Lightning, but the product.*does not match the world size",),
    ),
    "duplicate-gpu": KnownFailure(
        Kind.SETUP,
        "two ranks use the same GPU",
        'Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before the first collective, '
        "and start no more ranks than GPUs.",
        (r"Duplicate GPU detected", r"Multiple Ranks are using the same GPU"),
        incurable=True,
    ),
    "ib-memlock": KnownFailure(
        Kind.SETUP,
        "InfiniBand cannot pin enough memory",
        "Make memlock unlimited inside the job: ulimit -l unlimited, LimitMEMLOCK=infinity, or "
        "docker run --ulimit memlock=-1.",
        (r"ibv_reg_mr(?:_iova2)?(?:\(\))? failed",),
        cures=("NCCL_IB_DISABLE",),
    ),
    "ib-gpudirect": KnownFailure(
        Kind.SETUP,
        "GPUDirect RDMA fails",
        "Set NCCL_NET_GDR_LEVEL=0. Turning PCIe ACS off is the lasting cure.",
        (r"Got completion.*(?:with error 4\b|status=4\b|LOC_PROT_ERR)",),
        cures=("NCCL_NET_GDR_LEVEL", "NCCL_IB_DISABLE"),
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
         r"indicates that the security group on either this instance"),
        cures=("NCCL_NET_GDR_LEVEL", "NCCL_NET"),
    ),
    "wrong-interface": KnownFailure(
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
    "address-in-use": KnownFailure(
        Kind.SETUP,
        "a port is already taken",
        "Use another port. Under Muster, take MASTER_PORT from the environment.",
        (r"errno: 98\b", r"EADDRINUSE", r"\[Errno 98\]"),
    ),
    "cuda-oom": KnownFailure(
        Kind.CRASH,
        "a GPU ran out of memory",
        "Use a smaller batch, and look for another process on that GPU.",
        (r"CUDA out of memory", r"CUDA error: out of memory", r"Cuda failure \d*'out of memory'"),
        incurable=True,
    ),
    "host-oom": KnownFailure(
        Kind.CRASH,
        "the kernel killed a process because memory ran out",
        "Use fewer loader workers, load less into each rank, or ask for more memory.",
        (r"[Oo]ut of memory: Kill(?:ed)? process \d+", r"Killed process \d+ \(.*\),? total-vm:",
         r"Detected \d+ oom[-_]kill event", r"oom-kill:constraint="),
    ),
    "unused-parameters": KnownFailure(
        Kind.CRASH,
        "some of DDP's parameters got no gradient",
        "Use every parameter in the loss, or pass find_unused_parameters=True to DDP.",
        (r"Expected to have finished reduction in the prior iteration",),
    ),
    "collective-mismatch": KnownFailure(
        Kind.HANG,
        "ranks entered different collectives, or the same one with different sizes",
        "Make every rank call the same collectives in the same order, with the same shapes and "
        "the same NCCL settings.",
        (r"op\.preamble\.length <= op\.nbytes", r"[Mm]essage truncated : rec",
         r"(?:NCCL|NET/).*[Mm]essage truncated",
         r"Detected mismatch between collectives on ranks"),
    ),
    "launcher-hangup": KnownFailure(
        Kind.CRASH,
        "the terminal closed and took the launcher with it",
        "Run the job inside tmux, or under a scheduler.",
        (r"Received (?:1|Signals\.SIGHUP) death signal",
         r"SignalException: Process \d+ got signal: 1\b"),
    ),
    "watchdog-timeout": KnownFailure(
        Kind.HANG,
        "PyTorch's own timeout ended a collective",
        "This is a symptom: the ranks that log no timeout are the suspects. At the first or "
        "second collective, look for broken P2P or a rank still preparing data.",
        (r"Watchdog caught collective operation timeout", r"Timed out waiting \d+ms for"),
        symptom=True,
    ),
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
)
