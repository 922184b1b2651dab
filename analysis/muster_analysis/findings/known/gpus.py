"""Failures of GPUs, their driver and the libraries on one machine."""

from signal import SIGBUS

from muster_analysis.findings import xids
from muster_analysis.findings.kinds import Kind, KnownFailure, Raised, Variant

P2P_CURE = (
    "The lasting cure is usually to turn off the IOMMU (or boot with iommu=pt) and PCIe ACS in "
    "the firmware, or a newer driver."
)
P2P_REMEDY = f"Avoid the pair, or keep NCCL from using P2P on it. {P2P_CURE}"
# What follows the name of NCCL's source file, on which the meaning of these depends.
_CUDA_FAILURE = r"[:\d]*(?:\([^)]{0,60}\))?(?:NCCL WARN)? Cuda failure"
_INVALID_ARGUMENT = _CUDA_FAILURE + r"[\d'\"]*invalid argument"
_GPU_BUS_ERROR = r"(?:nvidia|nouveau) [\da-f:.]{7,14}: (?:AER: )?PCIe Bus Error: severity="


def _xids(code: str, meaning: str) -> tuple[Variant, ...]:
    return tuple(
        Variant(rf"Xid \([^)]*\): {xid}\b", f"{meaning}: {words} (Xid {xid})")
        for xid, words in xids.MEANINGS.items()
        if xids.FATAL_XIDS.get(xid) == code
    )


def _cuda_errors(numbers: str) -> tuple[str, ...]:
    return rf"Cuda failure (?:{numbers})\b", rf"CUDA error:? (?:{numbers})\b"


GPU_FAILURES = {
    "gpu-lost": KnownFailure(
        Kind.HARDWARE,
        "a GPU has fallen off the bus or does not answer",
        "Reboot the machine, and check the GPU's power cables, riser and cooling.",
        (xids.pattern("gpu-lost"), r"fallen off the bus", r"GPU is lost",
         r"nvmlDeviceGetHandleByIndex\(\d+\) failed",
         r"Unable to determine the device handle for (?:GPU|gpu)"),
        incurable=True,
    ),
    "gpu-ecc": KnownFailure(
        Kind.HARDWARE,
        "a GPU has uncorrected memory errors",
        "Keep jobs off the GPU until it is reset (nvidia-smi --gpu-reset) or the machine is "
        "rebooted. Replace it if the errors return.",
        (r"uncorrectable ECC error", r"cudaErrorECCUncorrectable", xids.pattern("gpu-ecc"),
         r"CUDA_ERROR_ECC_UNCORRECTABLE"),
        variants=_xids("gpu-ecc", "a GPU has uncorrected memory errors"),
        incurable=True,
    ),
    "gpu-xid": KnownFailure(
        Kind.HARDWARE,
        "the driver logged an Xid error for a GPU",
        "Keep jobs off the GPU and reset it. NVIDIA's Xid catalogue explains the number.",
        (xids.pattern("gpu-xid"), *xids.FATAL_XID_MESSAGES, r"uncorrectable NVLink error",
         r"GPU requires reset"),
        variants=(
            Variant(r"Xid \([^)]*\): (?:119|120),",
                    "a GPU's GSP firmware has crashed or does not answer (Xid 119 or 120)",
                    "Reset the GPU or power-cycle the machine, and update the driver. If it "
                    "returns, the closed driver runs without it: NVreg_EnableGpuFirmware=0."),
            *_xids("gpu-xid", "a GPU has failed"),
            Variant(r"uncorrectable NVLink", "an NVLink has uncorrected errors"),
            Variant(r"requires reset", "the driver says that a GPU needs a reset"),
        ),
        incurable=True,
    ),
    "pcie-errors": KnownFailure(
        Kind.HARDWARE,
        "a GPU's PCIe link has errors",
        "Reseat the card, and replace its riser or try another slot. Boot with pcie_aspm=off to "
        "rule out power management, or lower the slot's PCIe generation in the firmware.",
        (rf"{_GPU_BUS_ERROR}Uncorrect",),
        hints=(rf"{_GPU_BUS_ERROR}Correct", r"device \[10de:\w{4}\] error status/mask"),
        warning="a GPU's PCIe link has errors, which slow it and can end in a lost GPU",
    ),
    "p2p-corrupt": KnownFailure(
        Kind.HARDWARE,
        "direct copies between two GPUs deliver wrong bytes",
        P2P_REMEDY,
        (r"Verification error @ element", r"Out of bounds values : [1-9]\d{0,18} FAILED"),
        variants=(
            Variant(r"Out of bounds", "the collectives of nccl-tests gave wrong results",
                    f"Run it again with NCCL_P2P_DISABLE=1. If that passes: {P2P_CURE}"),
        ),
    ),
    "driver-mismatch": KnownFailure(
        Kind.SETUP,
        "the NVIDIA kernel module and its libraries have different versions",
        "Reboot, or unload and load the nvidia modules.",
        (r"Driver/library version mismatch", r"NVRM: API mismatch",
         r"unsupported display driver / cuda driver combination",
         r"forward compatibility was attempted on non supported HW"),
        variants=(
            Variant(r"forward compatibility|driver combination",
                    "the CUDA driver library in use does not match the kernel module",
                    "Reboot if the driver was updated. In a container, take cuda/compat out of "
                    "the library path, or use an image for the host's CUDA."),
        ),
        incurable=True,
    ),
    "driver-too-old": KnownFailure(
        Kind.SETUP,
        "the NVIDIA driver is older than this build of CUDA needs",
        "Update the driver, or install a torch and an NCCL built for the CUDA version that "
        "nvidia-smi shows. A container that was given no GPU says the same.",
        (r"driver version is insufficient", r"driver on your system is too old",
         r"cudaErrorInsufficientDriver", r"PTX was compiled with an unsupported toolchain",
         r"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", r"API call is not supported in the installed CUDA",
         r"unsatisfied condition: cuda>=", *_cuda_errors("35")),
        incurable=True,
    ),
    "gpu-unsupported": KnownFailure(
        Kind.SETUP,
        "PyTorch or an extension was not built for this model of GPU",
        "Install a build for the GPU's compute capability (torch.cuda.get_arch_list() shows "
        "torch's), and rebuild extensions with it in TORCH_CUDA_ARCH_LIST.",
        (r"no kernel image is available", r"cudaErrorNoKernelImageForDevice",
         r"CUDA_ERROR_NO_BINARY_FOR_GPU", r"CUDA error: invalid device function",
         r"Cuda failure \d*'invalid device function", r"Unsupported gpu architecture",
         r"FlashAttention only supports (?:Ampere|Turing)", r"device kernel image is invalid",
         r"is not defined for option 'gpu-name'", r"invalid value for --gpu-architecture",
         r"which is too old to be supported by the triton"),
        hints=(r"is not compatible with the current PyTorch installation",
               r"which is of (?:cuda|compute) capability"),
        warning="PyTorch warns that it was not built for this model of GPU",
        variants=(
            Variant(r"kernel image is invalid", "a kernel was built for another GPU or driver",
                    "Use a build, or for Triton a ptxas (TRITON_PTXAS_PATH), that is no newer "
                    "than the CUDA that nvidia-smi shows and that knows this GPU."),
        ),
        incurable=True,
    ),
    "too-few-gpus": KnownFailure(
        Kind.SETUP,
        "a rank asked for a GPU that it cannot see",
        "Start no more ranks on a node than it has visible GPUs, and choose the device by "
        "LOCAL_RANK, not by the global rank. Those in CUDA_VISIBLE_DEVICES count from 0.",
        (r"invalid device ordinal", r"AssertionError: Invalid device id",
         r"device >= 0 && device < num_gpus", r"but torch\.cuda\.device_count\(\) is [1-9]",
         r"Invalid number of GPUs: \d+ requested", r"CUDA_ERROR_INVALID_DEVICE(?!_)",
         r"But your machine only has: \[", r"No CUDA GPUs are available",
         r"no CUDA-capable device is detected", r"is only supported with GPUs, no GPUs found"),
        # Other libraries say so as they look for a GPU that they do not need.
        unless=r"cuInit|NCCL INFO",
        variants=(
            Variant(r"No CUDA GPUs|no CUDA-capable|no GPUs found", "the process sees no GPU",
                    "Check CUDA_VISIBLE_DEVICES, that the scheduler or the container was asked "
                    "for GPUs, and that nvidia-smi works there."),
            Variant(r"device_count\(\) is", "a checkpoint names a GPU that is not visible here",
                    'Pass map_location="cpu" to torch.load.'),
        ),
        follows=("gpu-lost", "driver-mismatch", "driver-too-old", "driver-error", "fabric-manager"),
    ),
    "driver-error": KnownFailure(
        Kind.SETUP,
        "the NVIDIA driver does not work",
        "See what nvidia-smi and dmesg say. For a job that needs no GPU, use --gpus 0.",
        (r"couldn't communicate with the NVIDIA driver", r"Found no NVIDIA driver on your system",
         r"Failed to initialize NVML: (?:Unknown Error|Insufficient Perm|GPU access blocked)",
         r"RmInitAdapter failed", r"No devices were found", r"CUDA unknown error - this may be"),
        variants=(
            Variant(r"NVML: Unknown Error", "this container or session has lost access to its GPUs",
                    "Restart the container. With systemd's cgroup driver, a daemon-reload takes "
                    "the devices away unless they were passed with --device or CDI."),
            Variant(r"RmInitAdapter|No devices were", "the driver cannot start the GPU",
                    "dmesg says why. Check the GPU's power, Above 4G Decoding in the firmware, "
                    "and whether this GPU needs the open kernel modules."),
            Variant(r"Found no NVIDIA", "this machine or container has no NVIDIA GPU or driver",
                    "Run it where nvidia-smi works, give the container GPUs (docker run --gpus "
                    "all), or keep the script's tensors on the CPU."),
            Variant(r"CUDA unknown error", "CUDA cannot start",
                    "Reload nvidia_uvm or reboot, as is often needed after a suspend or an "
                    "update. Set CUDA_VISIBLE_DEVICES before the program starts."),
        ),
        follows=("gpu-lost", "driver-mismatch"),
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
         r"unable to allocate shared mem", r"</torch_.{0,80}No space left",
         rf"(?:shmutils\.cc|shm\.h){_INVALID_ARGUMENT}"),
        raised=(Raised(r"No space left on device", r"SemLock|shared_memory\.py|/dev/shm/"),),
        follows=("too-many-files",),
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
    "rank-misconfigured": KnownFailure(
        Kind.SETUP,
        "two processes claim the same rank, or disagree on the world size",
        "Give each node its own node rank and the same number of nodes, take RANK and WORLD_SIZE "
        "from the launcher, and start the launcher once on each node. Two jobs need two ports.",
        (r"ranks has already checked in", r"Bootstrap Root : mismatch in (?:rank count|info)"),
        from_victims=True,
    ),
    "duplicate-gpu": KnownFailure(
        Kind.SETUP,
        "two ranks use the same GPU",
        'Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before the first collective, '
        "and start no more ranks than GPUs.",
        (r"Duplicate GPU detected", r"Multiple Ranks are using the same GPU"),
        incurable=True,
    ),
}  # fmt: skip
