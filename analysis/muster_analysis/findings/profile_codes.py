"""The findings that only a profile makes: each code's meaning and remedy."""

PROFILE_CODES: dict[str, tuple[str, str]] = {
    "host-sync": (
        "each step reads a value from the GPU, and so waits until the GPU has run dry",
        "Keep running totals on the GPU, with .detach(), and read or print them only every few "
        "dozen steps.",
    ),
    "unpinned-copies": (
        "batches are copied to the GPU from memory that is not pinned",
        "Give the DataLoader pin_memory=True, and copy with .to(device, non_blocking=True).",
    ),
    "launch-bound": (
        "the GPU runs kernels faster than the host can launch them",
        "Use larger batches, torch.compile, or an optimizer with fused=True.",
    ),
    "float32-products": (
        "matrix products run in float32, on a GPU whose tensor cores are much faster",
        "Use torch.autocast. From Ampere on, torch.set_float32_matmul_precision('high') will do "
        "too. Either changes the rounding.",
    ),
    "recompiling": (
        "torch.compile keeps compiling the same function again",
        "Pad inputs to a few shapes or pass dynamic=True, and pass changing numbers as tensors. "
        "TORCH_LOGS=recompiles gives each reason.",
    ),
    "gc-pauses": (
        "Python's garbage collector pauses the training",
        "Call gc.freeze() once the model and the data are loaded, and do not call gc.collect() "
        "in each step.",
    ),
    "anomaly-detection": (
        "autograd's anomaly detection is on",
        "Remove torch.autograd.set_detect_anomaly(True), detect_anomaly() or the trainer's "
        "detect_anomaly option once the bug is found.",
    ),
}
