"""When to restore a prefix from both ends: computing its head while its tail is read."""

import dataclasses
from collections.abc import Sequence

from kapitsa_jax.cache.index import Index, ResumePlan
from kapitsa_jax.cache.keys import Key

# What it must save over the quicker of reading and recomputing, as the ends never meet exactly.
_LEAST_SHARE = 0.15
_LEAST_SECONDS = 0.02
_MOST_IN_UPPER_TIERS = 1 / 16  # Of the blocks. The plan makes no use of those copies.


def plan(
    index: Index, keys: Sequence[Key], limit: int, read_limit: int, best: ResumePlan
) -> ResumePlan | None:
    """A plan with a `head`, if on an idle device that clearly beats `best`, the plan without."""
    deepest = max(index.plans(keys, limit, read_limit), key=lambda each: each.depth)
    base, depth, tier = deepest.base, deepest.depth, deepest.source
    if index.reading != "measured" or tier not in ("disk", "remote"):
        return None
    computing = index.rates.prefill_seconds(base, depth)
    above = deepest.on_host if tier == "disk" else deepest.on_disk
    if not computing or above - base > _MOST_IN_UPPER_TIERS * (depth - base):
        return None
    whole = ResumePlan(depth, base, base, base, depth if tier == "disk" else base, tier)
    reading = index.read_seconds(whole)
    # Computing takes blocks off the read, but none of the snapshot.
    blocks_share = (depth - base) / (depth - base + index.snapshot_pages)
    together = computing * reading / (computing + blocks_share * reading)
    alone = index.read_seconds(best) + (index.rates.prefill_seconds(best.depth, depth) or 0.0)
    if alone - together < max(_LEAST_SHARE * alone, _LEAST_SECONDS):
        return None
    return dataclasses.replace(whole, head="always" if best.depth < depth else "when idle")
