"""The part of the table of findings that is about training: each code's meaning and remedy."""

TRAINING_CODES: dict[str, tuple[str, str]] = {
    "replicas-diverged": (
        "DDP's copies of the model no longer have the same parameters",
        "Train through the DDP wrapper, not its .module, leave no_sync() before each step, and "
        "give every rank the same optimizer settings. Move or cast the model before wrapping it.",
    ),
    "data-duplicated": (
        "several ranks train on the same samples",
        "Give the DataLoader a DistributedSampler with the same seed on every rank. Shard an "
        "IterableDataset by rank.",
    ),
    "epoch-order-repeats": (
        "a shuffling sampler gives the same order in every epoch",
        "Call sampler.set_epoch(epoch) before each epoch.",
    ),
    "loss-not-finite": (
        "the loss has turned NaN or infinite",
        "Look at the first bad step: for bad values in its batch, a division by zero or a log of "
        "zero, and a learning rate that is too high. Resume from a checkpoint before it. "
        "--stop-on loss-not-finite ends such a job.",
    ),
    "steps-skipped": (
        "GradScaler skips step after step, so the model no longer learns",
        "Something overflows float16 whatever the loss scale. Use bfloat16, or compute the loss "
        "and what leads up to it in float32. Lower the learning rate if the activations grow.",
    ),
    "gradients-discarded": (
        "gradients are cleared between the backward passes of one step",
        "Call zero_grad once for each optimizer step, after it, and not for each batch.",
    ),
    "memory-grows": (
        "a rank's memory grows with each step",
        "Look for tensors that are kept from step to step, such as a loss or a metric that is "
        "summed or appended without .item() or .detach().",
    ),
    "buffers-diverged": (
        "buffers of a DDP model that change in training differ between the ranks",
        "All-reduce what the buffer is updated with, so that every rank applies the same update. "
        "Otherwise the ranks train different models, and a checkpoint holds only one of them.",
    ),
    "checkpoint-race": (
        "several ranks write, rename or delete one checkpoint at once",
        "Save on rank 0 only, and call dist.barrier() before any rank reads the file. Put the "
        "rank into the name of a file that each rank needs for itself.",
    ),
    "rank-misconfigured": (
        "ranks share a number or a GPU",
        "Let init_process_group read RANK and WORLD_SIZE from the environment, and use LOCAL_RANK "
        "only to choose the GPU.",
    ),
    "batch-scaled": (
        "the global batch grew while the learning rate stayed the same",
        "Divide each rank's batch by the number of ranks, or raise the learning rate with the "
        "global batch. Compare losses at equal numbers of samples, not of steps.",
    ),
    "input-bound": (
        "ranks spend much of each step waiting for data",
        "Give the DataLoader more workers, do less work for each sample, or move the data to "
        "faster storage.",
    ),
    "cpu-oversubscribed": (
        "the ranks and their loader workers far outnumber the cores",
        "Lower num_workers: every rank starts that many workers of its own.",
    ),
    "straggler": (
        "one rank is slower in every step, and the others wait for it",
        "Give every rank the same amount of work, and check the slow rank's storage and GPU.",
    ),
    "extra-collectives": (
        "collectives other than the gradients' all-reduce take a large part of each step",
        "Call them less often, or join many small ones into one.",
    ),
    "data-parallel": (
        "DataParallel drives every GPU from one process",
        "Use DistributedDataParallel with one rank for each GPU. DataParallel copies the model in "
        "every step, and gathers all outputs on the first GPU.",
    ),
    "memory-imbalance": (
        "one GPU needs much more memory than the others, and so limits the batch",
        "Load checkpoints with map_location='cpu', gather results on the CPU, and give every rank "
        "batches of a similar size.",
    ),
    "stray-context": (
        "ranks hold a CUDA context on another rank's GPU",
        "Call torch.cuda.set_device(local_rank) before anything else touches CUDA, and give "
        "torch.load a map_location.",
    ),
}
# Those that --stop-on takes. batch-scaled comes only from comparing two runs.
STOPPABLE = sorted(set(TRAINING_CODES) - {"batch-scaled"})
