"""What usually lies behind errors that prove no cause. The likeliest cause is named first.

These change a crash's remedy, and never its place in the ranking or whom it blames. The first
entry that matches is used, so the exact ones come before the vague.
"""

from muster_analysis.findings.kinds import UsualCause

_TRUE_LINE = "CUDA_LAUNCH_BLOCKING=1 or a run on the CPU shows the true line."
_NCCL_LOG = "NCCL_DEBUG=INFO prints the reason, on the first line with NCCL WARN."

_LAUNCHING = (
    UsualCause(
        r"environment variable (?:RANK|WORLD_SIZE|MASTER_\w{4}) expected|rank parameter missing"
        r"|KeyError: '(?:LOCAL_RANK|RANK|WORLD_SIZE|MASTER_ADDR|SLURM_PROCID)'",
        "The script was started without the launcher that sets this variable. Start it with "
        "`muster run` or torchrun, or with srun if it reads Slurm's variables."),
    UsualCause(
        r"unrecognized arguments:.*--local[-_]rank",
        "torch.distributed.launch passes this option, spelt --local-rank since torch 2.0. Accept "
        "both spellings, or use torchrun and read LOCAL_RANK from the environment."),
    UsualCause(
        r"Default process group (?:has not been|is not) initialized",
        "Distributed code, such as a barrier or SyncBatchNorm, ran in a plain process. Use a "
        "launcher and call init_process_group first, or skip it unless dist.is_initialized()."),
    UsualCause(
        r"initialize the default process group twice",
        "The script and its framework both call init_process_group. Ask dist.is_initialized()."),
    UsualCause(
        r"doesn't have (?:NCCL|MPI) built in|use_libuv was requested",
        "This build of torch lacks it, as those for Windows, macOS and CPUs do. Use the gloo "
        "backend (on Windows with USE_LIBUV=0), or a CUDA build on Linux."),
    UsualCause(
        r"re-initialize CUDA in forked|CUDA error: initialization error",
        "A forked process, such as a loader's worker, used CUDA. Keep datasets on the CPU, or use "
        "the spawn start method."),
    UsualCause(
        r"attempt has been made to start a new process",
        'Spawned processes import the script again. Put its work under if __name__ == "__main__", '
        "or use num_workers=0."),
    UsualCause(
        r"server socket has failed to (?:bind|listen).*(?:errno: 13\b|EACCES)",
        "Ports below 1024 need root. Choose a higher MASTER_PORT."),
    UsualCause(
        r"connectFullMesh failed",
        "Gloo chose an interface that other nodes cannot reach, or a peer had died. Set "
        "GLOO_SOCKET_IFNAME on every node."),
    UsualCause(
        r"Batch job submission failed|Unable to allocate resources",
        "Slurm refused the request. Compare its GPUs, CPUs, memory, partition and account with "
        "what sinfo and sacctmgr show.", code="launch-failed"),
)  # fmt: skip

_INSTALLATION = (
    UsualCause(
        r"undefined symbol: (?:__)?(?:nvJitLink|cu[a-zA-Z])|libcudnn\w*\.so[.\d]*: undefined"
        r"|cuDNN version incompatibility|Could not load library libcudnn",
        "CUDA libraries of two versions are mixed. Take the system's CUDA and cuDNN out of "
        "LD_LIBRARY_PATH, so that torch loads its own."),
    UsualCause(
        r"undefined symbol|operator torchvision::nms does not exist",
        "A library was built for another version of torch, or an old one is left over. Reinstall "
        "or rebuild it against this torch, and import torch before it."),
    UsualCause(
        r"(?:GLIBCXX|GLIBC|CXXABI)_[\d.]+' not found",
        "A library needs a newer libstdc++ or glibc than the one loaded. Install a newer one, or "
        "build the library on this machine."),
    UsualCause(
        r"\.so[.\d]*: cannot open shared object file",
        "A package was built for a library, often another version of CUDA, that is not installed "
        "or not in LD_LIBRARY_PATH. Install the build that matches torch.version.cuda."),
    UsualCause(
        r"Error building extension|CUDA_HOME|detected CUDA version.*mismatches|CUDAMismatch"
        r"|Ninja is required|Command '\['ninja'",
        "Building an extension needs a whole CUDA toolkit of torch's own version in CUDA_HOME, "
        "a compiler that it supports, and ninja. The compiler's first error says which is amiss."),
    UsualCause(
        r"nvrtc: error|NVRTC_ERROR",
        "CUDA's run-time compiler does not match torch, the driver or the GPU. Install a torch "
        "built for the CUDA that nvidia-smi shows, and take other CUDAs out of LD_LIBRARY_PATH."),
    UsualCause(
        r"ModuleNotFoundError|ImportError: No module named",
        "The job's interpreter lacks this package. Install it there, on every node, or start the "
        "job from the environment that has it."),
    UsualCause(
        r"not compiled with (?:CUDA|GPU)|torch\.cuda\.is_available\(\) is False",
        "torch or an extension is a build for CPUs, or sees no GPU. Install a CUDA build, or "
        'pass map_location="cpu" when loading.'),
)  # fmt: skip

_GPU = (
    UsualCause(
        r"busy or unavailable",
        "The GPU is in exclusive mode and another process has it, or it is full. See nvidia-smi."),
    UsualCause(
        r"out of resource: shared memory|too many resources requested for launch",
        "The kernel needs more shared memory or registers than this GPU has. Use smaller blocks "
        "or fewer stages."),
    UsualCause(
        r"invalid configuration argument",
        f"A kernel was given an empty tensor, or one too large for its grid. {_TRUE_LINE}"),
    UsualCause(
        r"launch timed out",
        "A display's watchdog ended a long kernel. Use a GPU that drives no display."),
    UsualCause(
        r"CUBLAS_STATUS_|cublas runtime error",
        "cuBLAS is usually only the first to notice: of an index outside an embedding or a wrong "
        f"shape, of a full GPU, or of a build for another CUDA or GPU. {_TRUE_LINE}"),
    UsualCause(
        r"CUFFT_INTERNAL_ERROR|CUSOLVER_STATUS_INTERNAL|CUSPARSE_STATUS_",
        "Usually torch's CUDA is too old for this GPU. Otherwise the GPU is nearly full."),
    UsualCause(
        r"CUDNN_STATUS_NOT_SUPPORTED",
        "cuDNN refuses a tensor this large, or one that is not contiguous. Use a smaller batch."),
    UsualCause(
        r"CUDNN_STATUS_(?:EXECUTION_FAILED|MAPPING_ERROR|ARCH_MISMATCH)",
        "Usually torch's CUDA and cuDNN are too old for this GPU, or do not match. Otherwise the "
        f"GPU is nearly full, or an earlier kernel failed. {_TRUE_LINE}"),
    UsualCause(
        r"CUDNN_STATUS_|valid (?:cuDNN|convolution) algorithm|unable to find an engine",
        "Usually the GPU is nearly full: use a smaller batch. Otherwise cuDNN does not match "
        "torch: take the system's out of LD_LIBRARY_PATH."),
    UsualCause(
        r"unspecified launch failure|(?:CUDA error|runtime error \(\d+\) ): unknown error",
        "If it strikes at random, look for an Xid in dmesg, and at the GPU's power and heat. If "
        f"always at one step, it is a kernel's bug. {_TRUE_LINE}"),
    UsualCause(
        r"watchdog got stuck|[Hh]eartbeat monitor timed out",
        "A CUDA or NCCL call blocked torch's watchdog, usually behind a collective that hangs. "
        "Under `muster run`, the report shows where each rank stands."),
    UsualCause(
        r"ncclInvalidUsage|(?:NCCL|nccl).*invalid usage",
        "Usually two ranks are on one GPU: start no more ranks than GPUs, and call "
        f"torch.cuda.set_device with LOCAL_RANK. {_NCCL_LOG}"),
    UsualCause(
        r"ncclUnhandledCudaError|(?:NCCL|nccl).*unhandled (?:cuda|CUDA) error",
        "Usually this NCCL or torch does not fit the driver or the GPU. Otherwise a GPU is full, "
        f"or P2P is broken (run `muster doctor`). {_NCCL_LOG}"),
    UsualCause(
        r"ncclSystemError|(?:NCCL|nccl).*unhandled system error",
        "In a container, /dev/shm is usually too small. Across nodes, set NCCL_SOCKET_IFNAME or "
        f"try NCCL_IB_DISABLE=1. {_NCCL_LOG}"),
    UsualCause(
        r"ncclInternalError|(?:NCCL|nccl).*internal error",
        f"Often NCCL chose the wrong interface: set NCCL_SOCKET_IFNAME. {_NCCL_LOG}"),
)  # fmt: skip

_SCRIPT = (
    UsualCause(
        r"Expected all tensors to be on the same device|located on different GPUs"
        r"|Input type.*and weight type.*should be the same",
        "A tensor or module was left on the CPU or on a fixed GPU, or has another type. Make "
        "tensors on the input's device, and register those of a module as buffers."),
    UsualCause(
        r"Tensors must be CUDA and dense|No backend type associated with device type cpu",
        "NCCL takes only dense tensors on a GPU. Move this one there, or use a gloo group."),
    UsualCause(
        r"modified by an inplace operation",
        "Something changed a tensor between its forward and its backward pass: an in-place "
        "operation, an optimizer's step, or under DDP a second forward pass (pass "
        "broadcast_buffers=False). torch.autograd.set_detect_anomaly(True) shows the line."),
    UsualCause(
        r"grad can be implicitly created only for scalar",
        "The loss has several values, as it has under DataParallel: one for each GPU. Take its "
        "mean."),
    UsualCause(
        r"tensor of 0 elements|more than 1 value per channel",
        "A rank got an empty batch, or one of a single sample. Pass drop_last=True, and look for "
        "samples that filtering leaves empty."),
    UsualCause(
        r"Attempting to unscale FP16",
        "Trained parameters were cast to float16. Keep them in float32, and let autocast cast."),
    UsualCause(
        r"train_batch_size is not equal to",
        "DeepSpeed's batch sizes do not multiply out. If the last factor is 1 on several GPUs, it "
        "does not see the launcher: start with one, and match its version and the framework's."),
    UsualCause(
        r"DataParallel' object has no attribute",
        "The wrapper hides the model's own attributes. Reach them through model.module."),
    UsualCause(
        r"Error\(s\) in loading state_dict",
        'The checkpoint is of another model or configuration. If the keys differ only by "module.",'
        " it was saved through DDP's wrapper: save model.module's."),
    UsualCause(
        r"invalid load key|pickle data was truncated|EOFError: Ran out of input"
        r"|WeightsUnpickler error: Unsupported operand",
        "The file is cut short or is something else, such as a web page or a Git LFS pointer from "
        "a failed download. Look at its size and first bytes, and get it again."),
    UsualCause(
        r"Weights only load failed",
        "Since torch 2.6, torch.load refuses unknown classes. If you trust the file, name them in "
        "torch.serialization.add_safe_globals, or pass weights_only=False."),
    UsualCause(
        r"RuntimeError: File.*cannot be opened|basic_ios::clear: iostream error",
        "The disk is full, or the folder cannot be written. See df -h and its permissions."),
    UsualCause(
        r"FileExistsError",
        "Usually another rank made it first. Make it on rank 0 and then call dist.barrier(), or "
        "pass exist_ok=True."),
    UsualCause(
        r"\[Errno (?:5|116)\]",
        "The storage failed, most often a network file system, or the terminal that the job "
        "printed to has closed. See dmesg, and use a local disk."),
)  # fmt: skip

_HOST = (
    UsualCause(
        r"DataLoader worker \(pid \d+\) is killed by signal: (?:Segm|Abort|Illegal|Floating)",
        "Native code crashed in the dataset. num_workers=0 with PYTHONFAULTHANDLER=1 shows where."),
    UsualCause(
        r"DataLoader worker.*exited unexpectedly|Pin memory thread exited|BrokenProcessPool"
        r"|workers are no longer alive|subprocesses has abruptly died",
        "Usually /dev/shm or the host's memory is too small for this many workers: enlarge it "
        "(docker run --shm-size) or use fewer. num_workers=0 shows an error of the dataset's own."),
    UsualCause(
        r"Caught \w+ in DataLoader worker",
        "The dataset's own code raised this, often for a wrong path or a bad sample. The line "
        "after `Original Traceback` says where, as does a run with num_workers=0."),
    UsualCause(
        r"unable to mmap.*Cannot allocate memory",
        "The process holds too many tensors from loader workers (vm.max_map_count), or memory ran "
        "out. Clone what you keep from batches."),
    UsualCause(
        r"can't start new thread|(?:pthread_create|[Tt]hread creation) failed",
        "The limit on processes is reached. Use fewer workers and OMP_NUM_THREADS=1, or raise "
        "ulimit -u or the container's limit."),
    UsualCause(
        r"(?:^|\d:?)Killed(?:python|torchrun|$)|exit code:? 137\b|Worker exit type: SYSTEM_ERROR"
        r"|worker process has died|worker died or was killed|actor died unexpectedly",
        "It was killed from outside, usually because the host's memory ran out. Only the kernel's "
        "record proves it: add the output of dmesg.", code="rank-killed"),
    UsualCause(
        r"Bus error",
        "A bus error nearly always means that /dev/shm is too small (docker run --shm-size).",
        code="shm-too-small"),
    UsualCause(
        r"[Ss]egmentation fault|Illegal instruction|exit code:? 139\b",
        "Native code crashed, usually a library built for another torch, compiler or CPU. "
        "PYTHONFAULTHANDLER=1 prints the Python stack next time.", code="rank-killed"),
    UsualCause(
        r"CANCELLED AT",
        "Slurm ended the job, for scancel or because one of its tasks had failed. sacct says who.",
        code="rank-killed"),
)  # fmt: skip

USUAL_CAUSES = (*_LAUNCHING, *_INSTALLATION, *_GPU, *_SCRIPT, *_HOST)
