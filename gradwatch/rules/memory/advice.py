"""Wording that the rules on memory share."""

# The CUDA context and NCCL's buffers are outside the allocator too, and are no reason to blame a neighbour.
_CROWDED_SHARE = 0.25


def place(device: str) -> str:
    return "host memory" if device == "cpu" else f"memory on {device}"


def packing_advice(expandable: bool) -> str:
    if expandable:
        return "expandable segments are already on; pad batches to a few fixed shapes, and run the largest first"
    return "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few fixed shapes"


def shrinking_advice(outside: int, limit: int) -> str:
    smaller = "use a smaller batch with gradient accumulation, activation checkpointing or mixed precision"
    if outside > _CROWDED_SHARE * (outside + limit):
        return f"see with nvidia-smi what else uses this GPU, and move it; or {smaller}"
    return f"{smaller}; allocator settings will not help"
