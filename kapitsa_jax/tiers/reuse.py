"""Reports how much of a prompt came from each tier."""

import dataclasses

from kapitsa_jax.cache.explanation import Reason, explain
from kapitsa_jax.cache.index import Index, ResumePlan, Tier
from kapitsa_jax.cache.keys import BLOCK_TOKENS
from kapitsa_jax.interface.requests import Reuse
from kapitsa_jax.interface.stats import Stats
from kapitsa_jax.tiers.block_table import Lookup


def report_reuse(index: Index, lookup: Lookup, plan: ResumePlan, stats: Stats) -> Reuse:
    if (salvaged := lookup.salvaged) and salvaged.base < plan.depth:
        on_host, on_disk = min(salvaged.on_host, plan.depth), min(salvaged.on_disk, plan.depth)
        plan = dataclasses.replace(salvaged, depth=plan.depth, on_host=on_host, on_disk=on_disk)
    blocks: dict[Tier, int] = {
        "device": plan.base,
        "host": max(plan.on_host - plan.on_device, 0),
        "disk": plan.on_disk - plan.on_host,
        "remote": plan.depth - plan.on_disk,
    }
    # Blocks that were on the device but lacked a snapshot count for the snapshot's tier.
    blocks[plan.source] += plan.depth - sum(blocks.values())
    for block in lookup.recomputed:
        if block < plan.depth:
            blocks[_counted_for(plan, block)] -= 1
    device, host, disk, remote = (count * BLOCK_TOKENS for count in blocks.values())
    stats.reused_device += device
    stats.reused_host += host
    stats.reused_disk += disk
    stats.reused_remote += remote
    unreadable = lookup.read_limit < len(lookup.prefix.keys)
    explanation = explain(index, lookup.prefix, lookup.limit, plan, unreadable)
    if lookup.recomputed:
        reason: Reason = "unreadable" if unreadable else "recomputing_was_faster"
        explanation = dataclasses.replace(explanation, reason=reason)
    return Reuse(device, host, disk, remote, explanation)


def _counted_for(plan: ResumePlan, block: int) -> Tier:
    ends: list[tuple[int, Tier]] = [
        (plan.base, "device"),
        (plan.on_device, plan.source),
        (plan.on_host, "host"),
        (plan.on_disk, "disk"),
    ]
    return next((tier for end, tier in ends if block < end), "remote")
