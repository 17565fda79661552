"""Where a prompt gets checkpoints."""

from collections.abc import Iterable

from kapitsa_jax.cache.keys import BLOCK_TOKENS

STRIDE = 4096 // BLOCK_TOKENS  # An edit or a crash loses about this many blocks at most.


def last_resumable(length: int) -> int:
    """The deepest depth that leaves a token of the prompt to compute."""
    return (length - 1) // BLOCK_TOKENS


def hinted_depths(length: int, positions: Iterable[int]) -> set[int]:
    last = last_resumable(length)
    return {depth for p in positions if (depth := min(p // BLOCK_TOKENS, last)) > 0}


def place(start: int, end: int, anchors: Iterable[int]) -> dict[int, bool]:
    """Depths in (start, end] to checkpoint, each with whether it is an anchor."""
    chosen = {depth: True for depth in anchors if start < depth <= end}
    if end > start:
        chosen.setdefault(end, False)
    previous = start
    for depth in sorted(chosen):
        # One just short of a checkpoint that is taken anyway would not pay for its bytes.
        for filler in range(previous + STRIDE, depth - STRIDE // 4, STRIDE):
            chosen[filler] = False
        previous = depth
    return chosen
