"""Failures of a running script: its kernels, memory, files and scheduler."""

from muster_analysis.findings.kinds import Kind, KnownFailure, Raised, Variant

_LATER = "CUDA reports it late, so set CUDA_LAUNCH_BLOCKING=1 or use the CPU to see the true line."
_CHECKPOINT = r"(?:[Cc]heckpoint|ckpt|global_step|\.pth?\W|\.safetensors|model\.bin)"
# What a rank reads as a size when its collective was aborted, or paired with another.
_GARBAGE = r"\.? Tried to allocate more than 1EB"

CRASHES = {
    "device-assert": KnownFailure(
        Kind.CRASH,
        "an assertion failed inside a GPU kernel, usually for an index or a label out of range",
        f"The line with `Assertion` names the cause. {_LATER}",
        (r"\d\] Assertion [`'\"]?.*failed", r"device-side assert triggered",
         r"CUDA_ERROR_ASSERT"),
        variants=(
            Variant(r"n_classes|cur_target", "a label lies outside the model's classes",
                    "Labels must be from 0 to the number of outputs less one, or ignore_index. "
                    + _LATER),
            Variant(r"srcIndex < srcSelectDimSize|ind < ind_dim_size",
                    "an index lies outside an embedding or a tensor",
                    "Compare the largest token id with the embedding's size, and the longest "
                    f"sequence with the number of positions. {_LATER}"),
            Variant(r"(?:input|target)_val >=|\*?input >= 0",
                    "binary cross-entropy was given a value outside 0 to 1, or NaN",
                    f"Use BCEWithLogitsLoss, and check the targets and for NaN. {_LATER}"),
            Variant(r"probability tensor contains|invalid multinomial",
                    "probabilities to sample from are NaN, infinite or negative",
                    f"Look for an overflow in the logits, as in float16. {_LATER}"),
            Variant(r"out of bounds|idx_dim|indexValue|index >= -sizes",
                    "an index lies outside its tensor",
                    f"Check the indices of gather, scatter and x[index]. {_LATER}"),
        ),
    ),
    "illegal-access": KnownFailure(
        Kind.CRASH,
        "a GPU kernel touched memory that is not its own",
        "This is a kernel's bug, or tensors on different GPUs, far more often than hardware. "
        "CUDA_LAUNCH_BLOCKING=1 shows the true line, and compute-sanitizer the kernel.",
        (r"illegal memory access", r"CUDA_ERROR_ILLEGAL_ADDRESS", r"cudaErrorIllegalAddress",
         r"CUDA error: misaligned address", r"\[CUDA\]: misaligned address",
         r"an illegal instruction was encountered"),
        variants=(Variant(r"illegal instruction", "a GPU kernel ran an illegal instruction"),),
        follows=("gpu-lost", "gpu-ecc", "gpu-xid", "device-assert"),
    ),
    "cuda-oom": KnownFailure(
        Kind.CRASH,
        "a GPU ran out of memory",
        "Use a smaller batch, and look for another process on that GPU.",
        (rf"CUDA out of memory(?!{_GARBAGE})", r"CUDA error: out of memory",
         r"Cuda failure \d*'out of memory'", r"Triton Error \[CUDA\]: out of memory",
         r"CUDA_ERROR_OUT_OF_MEMORY", r"cudaErrorMemoryAllocation", r"HIP out of memory",
         r"CUBLAS_STATUS_ALLOC_FAILED", r"cuda runtime error \(2\) : out of memory",
         r"CUDNN_STATUS_ALLOC_FAILED", r"Test CUDA failure.{0,60}'out of memory'"),
        follows=("device-assert",),
        survivable=True,
        incurable=True,
    ),
    "host-oom": KnownFailure(
        Kind.CRASH,
        "the host's memory ran out",
        "Use fewer loader workers, load less into each rank, or ask for more memory.",
        (r"[Oo]ut of memory: Kill(?:ed)? process \d+", r"Killed process \d+ \(.*\),? total-vm:",
         r"Detected \d+ oom[-_]kill event", r"oom-kill:constraint=",
         r"killed due to the node running low on memory", r"killed due to memory pressure",
         r"RayOutOfMemoryError", r"Exceeded (?:job|step) memory limit",
         r"TERM_MEMLIMIT: job killed", r"PBS: job killed: v?mem", r"Reason: OOMKilled",
         r"task \d+: Out Of Memory", r"exceeded memory limit \(\d",
         r"posix_memalign\(.{0,40}\) == 0\. 12 vs 0",
         r"DefaultCPUAllocator: (?:can't allocate|not enough) memory"),
        raised=(Raised(r"^MemoryError|\[Errno 12\]|_ArrayMemoryError|std::bad_alloc", ""),),
        variants=(
            Variant(r"running low on memory|memory pressure|RayOut",
                    "Ray's memory monitor killed a worker, because the host's memory ran out",
                    "Run fewer tasks or actors on a node, or keep less in each. Ray's message "
                    "lists the largest processes."),
            Variant(r"Kill(?:ed)? process|oom[-_]kill",
                    "the kernel killed a process because memory ran out"),
            Variant(r"limit|MEMLIMIT|PBS|OOMKilled", "the job used more memory than it asked for"),
        ),
    ),
    "rank-killed": KnownFailure(
        Kind.CRASH,
        "SIGKILL ended a loader's worker, which nearly always means that host memory ran out",
        "Use fewer workers or a smaller prefetch_factor, or ask for more memory. Each worker comes "
        "to copy a dataset of Python lists, but not one of arrays. dmesg has the proof.",
        (r"DataLoader worker \(pid \d+\) is killed by signal: Killed",),
        follows=("host-oom",),
    ),
    "too-many-files": KnownFailure(
        Kind.CRASH,
        "a process ran out of file descriptors",
        "Each tensor from a loader's worker holds one: clone what you keep from batches, or call "
        'torch.multiprocessing.set_sharing_strategy("file_system"). Raise ulimit -n.',
        (r"received 0 items of ancdata", r"Too many open files",
         # Newer versions add the reason, which is then another row's or the pattern above.
         r"unable to open shared memory object.{0,60}? in read-write mode(?!:)"),
        survivable=True,
    ),
    "disk-full": KnownFailure(
        Kind.CRASH,
        "a disk or a quota is full",
        "See df -h, df -i and the quota for that path. Keep fewer checkpoints, or write elsewhere, "
        "and do not resume from the file that was being written. If no path is named, look at /tmp "
        "and /dev/shm too, which are small in a container.",
        (r"No space left on device", r"Disk quota exceeded", r"Not enough disk space",
         r"PytorchStreamWriter failed writing file", r"\. unexpected pos \d+ vs \d",
         r"kind: (?:StorageFull|(?:Filesystem)?QuotaExceeded)"),
        unless=r"/dev/shm|</torch_|NCCL WARN|posix_fallocate|inotify|shared mem",
        variants=(
            Variant(r"[Qq]uota", "a disk quota is used up"),
            Variant(r"No space|disk space|StorageFull", "a file system is full"),
            Variant(r"StreamWriter|unexpected pos",
                    "a save failed to write, which nearly always means a full disk or quota"),
        ),
        follows=("shm-too-small",),
        survivable=True,
    ),
    "checkpoint-race": KnownFailure(
        Kind.CRASH,
        "a checkpoint was moved or deleted under a rank, as when several ranks save to one path",
        "Save, rename and delete on rank 0 only, with dist.barrier() before and after. On a shared "
        "file system, that means the global rank 0, not each node's.",
        raised=(
            Raised(r"\[Errno (?:2|17|39)\].*' -> '", rf"{_CHECKPOINT}|, in \w*save"),
            Raised(r"\[Errno (?:2|39|116)\]",
                   rf"(?s)^(?=.*(?:rmtree|os\.remove|\.unlink|os\.rmdir)).*{_CHECKPOINT}"),
            Raised(r"^FileExistsError", rf"(?s)^(?=.*(?:mkdir|makedirs|symlink)).*{_CHECKPOINT}"),
        ),
        variants=(
            Variant(r"FileExistsError",
                    "a checkpoint's path exists: another rank made it first, or an earlier run",
                    "Make it on rank 0 only and then call dist.barrier(), or pass exist_ok=True."),
        ),
    ),
    "checkpoint-corrupt": KnownFailure(
        Kind.CRASH,
        "a checkpoint is cut short or damaged",
        "Use an earlier one, or download it again. Save under another name and then rename, and "
        "call dist.barrier() before any rank reads what another writes.",
        (r"PytorchStreamReader failed reading (?:zip archive|file)",
         r"failed finding central directory", r"unexpected EOF, expected \d+ more bytes",
         r"unexpected EOF\. The file might be corrupted",
         r"while deserializing header: (?:MetadataIncomplete|Header|InvalidHeader|incomplete|"
         r"header|invalid (?:header|JSON))", r"RuntimeError: storage has wrong (?:byte )?size"),
        raised=(
            Raised(r"^EOFError|pickle data was truncated|invalid load key|BadZipFile",
                   r"torch[/\\]serialization\.py|torch\.load\("),
            Raised(r"\[Errno 22\]", r"PyTorchFileReader"),
        ),
        variants=(
            Variant(r"invalid load key, '[<v]'",
                    "a checkpoint is a web page or a Git LFS pointer, from a failed download",
                    "Look at its first bytes, and download it again."),
        ),
        survivable=True,
    ),
    "marked-twice": KnownFailure(
        Kind.CRASH,
        "DDP got two gradients for one parameter in one backward pass",
        "Pass use_reentrant=False to activation checkpointing, or static_graph=True to DDP, and "
        "leave find_unused_parameters off. Use parameters only inside the model's forward.",
        (r"Expected to mark a variable ready only once", r"has been marked as ready twice"),
    ),
    "steps-skipped": KnownFailure(
        Kind.CRASH,
        "gradients overflowed until the loss scale could fall no further",
        "Use bfloat16, or lower the learning rate. Look for a NaN in the loss or in the data.",
        (r"loss scale already at minimum", r"Minimum loss scale reached \(\d"),
    ),
    "loss-not-finite": KnownFailure(
        Kind.CRASH,
        "the loss or a gradient turned NaN or infinite",
        "Lower the learning rate if the loss rose first. Otherwise look for bad values in that "
        "batch, a division by zero or a log of zero, and float16 overflow.",
        (r"returned nan values in its \d", r"Loss is (?:nan|-?inf), stopping training",
         r"found (?:NaN|Inf) in local (?:grad norm|forward loss)",
         r"FloatingPointError: (?:Loss became infinite|gradients are Nan)",
         r"contain Inf/Na[Nn]\. Training has diverged", r"Model diverged with loss = NaN",
         r"for gradients from `parameters` is non-finite"),
        raised=(Raised(r"(?i)^\w*(?:Error|Exception): .{0,40}(?:loss\W{1,4}(?:is |became )?nan\b"
                       r"|\bnan (?:in (?:the )?)?loss)", ""),),
    ),
    "unused-parameters": KnownFailure(
        Kind.CRASH,
        "some of DDP's parameters got no gradient",
        "Use every parameter in the loss, or pass find_unused_parameters=True to DDP.",
        (r"Expected to have finished reduction in the prior iteration",
         r"has parameters that were not used in producing the loss"),
    ),
    "collective-mismatch": KnownFailure(
        Kind.HANG,
        "ranks entered different collectives, or the same one with different sizes",
        "Make every rank call the same collectives in the same order, with the same shapes and "
        "the same NCCL settings.",
        (r"op\.preamble\.length <= op\.nbytes", r"[Mm]essage truncated : rec",
         r"(?:NCCL|NET/).*[Mm]essage truncated",
         r"Detected mismatch between collectives on ranks",
         r"Culprit rank (?P<blamed>\d{1,6}); (?:Error type: )?(?:SIZE_OR|COLLECTIVE_D?TYPE)",
         r"Input/output mismatch in the collective", r"DDP expects same model across all ranks",
         r"appears not to match (?:sizes|strides) of the same param"),
        raised=(Raised(r"UnpicklingError|^EOFError", r"_tensor_to_object"),),
        fallbacks=(r"Tried to allocate more than 1EB", r"Error type: COLLECTIVE_STATE_MISMATCH"),
        variants=(
            Variant(r"1EB", "a rank asked for more than an exabyte, which is no lack of memory "
                    "but a size read from a mismatched or aborted collective"),
            Variant(r"STATE_MISMATCH", "ranks are at different stages of one collective",
                    "Those that have not completed it are stuck in it or before it. Look at their "
                    "stacks, and test the links with `muster doctor`."),
            Variant(r"same model across|same param", "the ranks built different models",
                    "Build the same parameters on every rank before wrapping in DDP. A count of 0 "
                    "can also mean that the exchange itself failed: run `muster doctor`."),
        ),
        from_victims=True,
    ),
    "preempted": KnownFailure(
        Kind.NOTICE,
        "the scheduler preempted or requeued the job, which is no fault of the script",
        "Save a checkpoint on SIGTERM or on the scheduler's warning, and resume from it.",
        (r"DUE TO PREEMPTION", r"DUE TO JOB REQUEUE", r"TERM_PREEMPT: job killed",
         r"TERM_REQUEUE_(?:ADMIN|OWNER)", r"Preempted by (?:a )?pod",
         r"Requeued SLURM job: \d", r"this job is preempted"),
        survivable=True,
        from_victims=True,
    ),
    "node-lost": KnownFailure(
        Kind.CRASH,
        "the scheduler lost one of the job's nodes",
        "This is no fault of the script. Tell the cluster's administrator, and resume elsewhere.",
        (r"DUE TO NODE FAILURE", r"srun: error: Node failure on"),
        from_victims=True,
    ),
    "launcher-hangup": KnownFailure(
        Kind.CRASH,
        "the terminal closed and took the launcher with it",
        "Run the job inside tmux, or under a scheduler.",
        (r"Received (?:1|Signals\.SIGHUP) death signal",
         r"SignalException: Process \d+ got signal: 1\b"),
    ),
}  # fmt: skip
