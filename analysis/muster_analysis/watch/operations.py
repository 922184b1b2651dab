"""What the recorder's names for collectives mean. One that is not here can prove nothing."""

from muster_proto.watch_pb2 import Collective

# NCCL pairs a call with any other of the same kind, however torch spells the two.
_KINDS = {
    name: kind
    for kind, others in {
        "all_reduce": ("allreduce_coalesced",),
        "all_gather": ("_all_gather_base", "all_gather_into_tensor_coalesced"),
        "reduce_scatter": ("_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
        "all_to_all": (),
        "barrier": ("all_reduce_barrier",),
        "broadcast": ("_broadcast_oop",),
        "reduce": ("_reduce_oop",),
        "gather": ("gather_single",),
        "scatter": (),
        "sparse_all_reduce": (),
    }.items()
    for name in (kind, *others)
}
# These can finish on one rank before all others have entered.
_ROOTED = {"broadcast", "reduce", "gather", "scatter"}
_EQUAL_SIZES = {"all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base"}


def kind_of(entry: Collective) -> str | None:
    return _KINDS.get(entry.op)


def is_unknown(entry: Collective) -> bool:
    """The entry that closes a batch is known, though it does not say what the batch holds."""
    return not (kind_of(entry) or entry.p2p or "coalesced" in entry.op)


def is_rooted(op: str) -> bool:
    return _KINDS.get(op) in _ROOTED


def signatures(entries: dict[int, Collective]) -> dict[int, tuple[str | None, int]]:
    """What must be equal on all ranks that have entered one collective."""
    # NCCL's all_gather may be uneven.
    sized = all(
        entry.HasField("bytes")
        and (entry.op in _EQUAL_SIZES or (entry.op == "all_gather" and not entry.nccl))
        for entry in entries.values()
    )
    return {rank: (kind_of(entry), entry.bytes * sized) for rank, entry in entries.items()}
