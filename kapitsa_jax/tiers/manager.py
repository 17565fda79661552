"""The cache manager: all that the engine sees of the tiers.

A request goes through `begin`, `plan`, `allocate`, then `commit` and `grow` as it runs, and at last
`free` and `end`. A paused one is freed, and planned again.
"""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Literal

import numpy as np

from kapitsa_jax.cache import both_ends, placement
from kapitsa_jax.cache.index import Reading, ResumePlan, Tier
from kapitsa_jax.cache.keys import (
    BLOCK_TOKENS,
    TAG_BYTES,
    Prefix,
    root_key,
    tenant_tag,
)
from kapitsa_jax.cache.nodes import Block, CheckpointUsage
from kapitsa_jax.cache.outline import Outline
from kapitsa_jax.cache.tree import dependents
from kapitsa_jax.interface.device import Device
from kapitsa_jax.interface.images import within
from kapitsa_jax.interface.options import TierOptions
from kapitsa_jax.interface.requests import Request, Tokens
from kapitsa_jax.interface.stats import Stats
from kapitsa_jax.tiers import erasure, exchange
from kapitsa_jax.tiers.block_table import BlockTable, Lookup
from kapitsa_jax.tiers.environment import Environment
from kapitsa_jax.tiers.head import Head
from kapitsa_jax.tiers.reuse import report_reuse
from kapitsa_jax.tiers.stack import TierStack
from kapitsa_jax.tiers.waiting import WaitPolicy

_POLL_SECONDS = 0.002  # Between looks at copies that no request waits for.


class CacheManager:
    def __init__(
        self, device: Device, namespace: bytes, options: TierOptions, env: Environment, stats: Stats
    ) -> None:
        self._tiers = tiers = TierStack(device, namespace, options, env, stats)
        self.summary = tiers.summary
        self.rates = tiers.rates
        self._device = device
        self._namespace = namespace
        self._index = tiers.index
        self._pages = tiers.device
        self._tree = tiers.device.tree
        self._snapshot_pages = device.capacity.snapshot_pages
        self._waiting = WaitPolicy(tiers, env.clock)
        self._clock = env.clock
        self._stats = stats

    # A queued request.

    def begin(self, request: Request, limit: int) -> Lookup:
        """`limit` is the deepest depth that the request may resume at."""
        prefix = self._prefix(request.identity, request.salt)
        lookup = Lookup(request, prefix, self._clock.monotonic(), limit, len(prefix.keys))
        resident = self._index.resident(prefix.keys, limit).depth
        self._waiting.start_lookups(lookup, resident)
        if request.background:
            return lookup
        lookup.turns = int(self._tiers.returns.arrive(prefix.keys, self._clock.time()))
        lookup.awaited = self._tiers.reserve(prefix.keys, limit)
        return lookup

    def plan(self, lookup: Lookup, blocks: int) -> ResumePlan:
        """The quickest way to resume a sequence that needs so many blocks."""
        if blocks + self._snapshot_pages > self._pages.pool.size:  # No room to load a snapshot.
            return self._index.resident(lookup.prefix.keys, lookup.limit)
        return self._index.plan(lookup.prefix.keys, lookup.limit, lookup.read_limit)

    def plan_both_ends(self, lookup: Lookup, best: ResumePlan) -> ResumePlan | None:
        """A quicker plan than `best` for a device that has nothing else to do, if there is one."""
        request, keys = lookup.request, lookup.prefix.keys
        plan = both_ends.plan(self._index, keys, lookup.limit, lookup.read_limit, best)
        if plan is None or request.background:
            return None
        # The rates know nothing of the vision tower.
        images = within(request.images, plan.base * BLOCK_TOKENS, plan.depth * BLOCK_TOKENS)
        return None if images else plan

    def should_wait(self, lookup: Lookup, plan: ResumePlan, blocks: int, running: int) -> bool:
        """Whether to let others pass it for now. Ask again from `lookup.deferred_until` on."""
        if self._waiting.awaits_lookups(lookup, plan):
            return True
        if not running:
            return False
        held = self._tree.find(lookup.prefix.keys, plan.on_device)
        self._tree.hold(held)
        pages = blocks - plan.on_device + self._snapshot_pages
        deferred = self._waiting.defers(lookup, plan, pages, running)
        self._tree.release(held)
        return deferred

    def allocate(
        self, lookup: Lookup, plan: ResumePlan, blocks: int, headroom: int
    ) -> BlockTable | None:
        """Takes pages for so many blocks, and starts any load. None unless `headroom` more fit."""
        keys = lookup.prefix.keys
        held = self._tree.find(keys, plan.on_device)
        incoming = self._snapshot_pages if plan.source != "device" else 0
        needed = blocks - plan.on_device + incoming
        self._tree.hold(held)
        if needed + headroom > self._pages.available:
            self._tree.release(held)
            return None
        self._stop_awaiting(lookup)
        if lookup.reuse is None:
            lookup.turns = max(lookup.turns, self._turns(lookup, plan.depth))
        checkpoints = self._place_checkpoints(lookup, plan)
        if plan.head:
            checkpoints |= self._head_checkpoints(lookup, plan)
        self._tiers.touch(lookup.request, keys, plan, _hinted(lookup.request))
        pages = [block.page for block in held.path()] if held else []
        table = BlockTable(lookup, plan, pages, held, checkpoints, plan.depth)
        if plan.source == "device":
            self._resume(table)  # First, since taking pages may evict the snapshot.
        elif plan.head:
            table.snapshot = self._snapshot_at(held)
        own = self._pages.take(needed)
        assert own is not None
        table.incoming, table.spare = own[:incoming], own[incoming:][::-1]
        if plan.source != "device":
            table.extend(plan.depth)
            targets = pages[plan.on_device :] + table.incoming
            timeouts = self._waiting.timeouts(plan, len(targets))
            table.load = self._tiers.load(lookup.prefix, plan, targets, timeouts)
            if plan.head:
                table.head = Head(plan, table.load, self._device.capacity, self.rates, self._clock)
        return table

    # A running request.

    def finish_load(self, table: BlockTable) -> bool:
        """Takes in a load that is done. If it failed, keeps what was sound and returns False."""
        lookup, plan, load, table.load = table.lookup, table.plan, table.load, None
        assert load is not None
        sound = min(plan.on_device + load.placed, plan.depth)
        table.held = self._pages.seal(table.held, lookup.prefix, table.pages, sound)
        if load.failed:
            lookup.read_limit = min(sound, plan.depth - 1)
            if not self._snapshot_pages:
                lookup.salvaged = lookup.salvaged or plan
            return False
        assert table.held is not None
        snapshot, table.incoming = table.incoming, []
        self._add_checkpoint(lookup, table.held, snapshot, plan.depth in _hinted(lookup.request))
        self._resume(table)
        return True

    def join_ends(self, table: BlockTable) -> None:
        """Takes in a load that its head has met. `table.snapshot` is empty if none is needed."""
        lookup, plan, load, head = table.lookup, table.plan, table.load, table.head
        assert load is not None and head is not None
        if load.failed:
            lookup.read_limit = head.tail - 1
        self._tiers.loader.abandon(load)
        snapshot, table.incoming, table.load, table.head = table.incoming, [], None, None
        table.checkpoints = {d: anchor for d, anchor in table.checkpoints.items() if d > plan.depth}
        if head.is_whole:
            self._pages.pool.give(snapshot)
            table.snapshot = ()
            self._report(lookup, ResumePlan.resident(plan.base))
            return
        table.held = self._pages.seal(table.held, lookup.prefix, table.pages, plan.depth)
        assert table.held is not None
        self._add_checkpoint(lookup, table.held, snapshot, plan.depth in _hinted(lookup.request))
        table.last_checkpoint = plan.depth
        self._resume(table)

    def due_checkpoints(self, table: BlockTable, start: int, end: int) -> list[int]:
        """The depths that need a snapshot from a prefill between two positions."""
        if not self._snapshot_pages:
            return []
        taken, keys = self._tree.checkpoints, table.lookup.prefix.keys
        within = (depth for depth in table.checkpoints if start < depth * BLOCK_TOKENS <= end)
        return sorted(depth for depth in within if keys[depth - 1] not in taken)

    def allocate_snapshot(self) -> list[int] | None:
        """Pages that `commit` must be given."""
        return self._pages.take(self._snapshot_pages)

    def commit(self, table: BlockTable, end: int, snapshots: Mapping[int, Sequence[int]]) -> None:
        """Caches what a launched prefill computes up to a position, with snapshots by position."""
        lookup, depth = table.lookup, end // BLOCK_TOKENS
        if table.head and table.load:
            lookup.recomputed.update(range(table.head.depth, depth))
            self._tiers.loader.shorten(table.load, table.head.advance(end))
        table.held = self._pages.seal(table.held, lookup.prefix, table.pages, depth)
        for passed in sorted(each for each in table.checkpoints if each <= depth):
            anchor = table.checkpoints.pop(passed)
            block = self._tree.blocks[lookup.prefix.keys[passed - 1]]
            snapshot = snapshots.get(passed * BLOCK_TOKENS, ())
            if snapshot or block.checkpoint or not self._snapshot_pages:
                self._add_checkpoint(lookup, block, snapshot, anchor)
                table.last_checkpoint = passed

    def grow(self, table: BlockTable) -> bool:
        """Adds a page, unless running sequences hold them all."""
        table.spare = table.spare or self._pages.take(1) or []
        if grown := bool(table.spare):
            table.pages.append(table.spare.pop())
        return grown

    def suspend(self, table: BlockTable) -> bool:
        """Takes `table.incoming` for a slot's state, unless running sequences hold all pages."""
        pages = self._pages.take(self._snapshot_pages)
        table.incoming = pages or []
        return pages is not None

    def resume(self, table: BlockTable) -> None:
        self._pages.pool.give(table.incoming)
        table.incoming = []

    def distrust(self, lookup: Lookup) -> None:
        """Evicts from the device what a request computed, since that may not be finite."""
        depth = lookup.reuse.total // BLOCK_TOKENS if lookup.reuse else 0
        depth = min([depth, *lookup.recomputed])
        if depth < len(lookup.prefix.keys) and (
            first := self._tree.find(lookup.prefix.keys, depth + 1)
        ):
            self._pages.evict(dependents(first))

    def free(self, table: BlockTable) -> None:
        lookup, held = table.lookup, table.held
        if table.load:
            self._tiers.loader.abandon(table.load)
        self._pages.pool.give(table.own_pages)
        # A long reply must not make its own prompt look old.
        if newest := next(self._tree.along(lookup.prefix.keys, table.sealed), None):
            self._tree.touch(newest, self._clock.time())
        if held and not (self._snapshot_pages or held.children or lookup.request.transient):
            # Without snapshots, any block will do.
            self._add_checkpoint(lookup, held, (), anchor=False)
        self._tree.release(held)

    def end(self, lookup: Lookup) -> None:
        """Notes that a request is over, and starts timing its conversation's pause."""
        self._stop_awaiting(lookup)
        request, returns = lookup.request, self._tiers.returns
        stable = len(request.prompt) if request.stable_length is None else request.stable_length
        depth = min(stable // BLOCK_TOKENS, placement.last_resumable(len(request.prompt)))
        block = self._tree.find(lookup.prefix.keys, depth)
        # A later hit on a widely shared prefix does not mean that this conversation returned.
        if block is None or len(block.children) > 1 or lookup.reuse is None or request.transient:
            return
        if request.background:  # It has only moved the end of the turn past the reply.
            returns.forget(lookup.prefix.keys)
        returns.leave(block.key, lookup.turns > 0, self._clock.time(), block.root[:TAG_BYTES])

    # The cache as a whole.

    @property
    def reading(self) -> Reading:
        return self._index.reading

    @reading.setter
    def reading(self, reading: Reading) -> None:
        self._index.reading = reading

    @property
    def copying(self) -> bool:
        """Whether pages are on their way up or down."""
        return self._tiers.saver.busy or self._tiers.loader.busy

    def poll(self, gives_way: bool) -> None:
        """Moves the copies on without waiting. If it `gives_way`, new ones may stay queued."""
        self._tiers.poll(gives_way)

    def timeout(self) -> float | None:
        """Seconds until the next `poll` is needed, if one is."""
        tiers = self._tiers
        return _POLL_SECONDS if tiers.saving or tiers.loader.busy else tiers.saver.due_in()

    def update_gauges(self) -> None:
        stats, host, disk = self._stats, self._index.host, self._tiers.disk
        stats.device_bytes = len(self._pages.pool.lent) * self._index.page_bytes
        stats.host_bytes = host.pages * self._index.page_bytes if host else 0
        stats.disk_budget_bytes = max(int(disk.budget.left(self._clock.time())), 0) if disk else 0

    def leaks(self) -> dict[str, int]:
        """What is still held, by kind. With no request left, each is 0."""
        return {
            "pages": len(self._pages.pool.lent) - self._tree.pages,
            "held blocks": self._tree.held,
            "awaited checkpoints": len(self._tiers.awaited),
            "pinned files": self._tiers.disk.pins if self._tiers.disk else 0,
        }

    def outline(self, salt: str, prompt: Tokens) -> dict[Tier, Outline]:
        return self._tiers.outline(self._prefix(prompt, salt))

    def holds(self, prompt: Tokens) -> bool:
        keys = self._prefix(prompt).keys
        return self._index.resident(keys, len(keys)).depth == len(keys)

    def export(self, prompt: Tokens, pages: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of a running prompt's pages, and of its last snapshot."""
        self._tiers.settle()
        return exchange.export(self._device, self._pages, self._prefix(prompt[:-1]), pages)

    def adopt(
        self, prompt: Tokens, blocks: np.ndarray, snapshot: np.ndarray, memory_only: bool
    ) -> None:
        usage = CheckpointUsage(used=self._clock.time(), anchor=True, memory_only=memory_only)
        exchange.adopt(self._device, self._pages, self._prefix(prompt), blocks, snapshot, usage)

    def trim(self, checkpoints: int) -> None:
        self._pages.trim(checkpoints)

    def flush(self) -> None:
        self._tiers.flush(math.inf)

    def drop(self, tier: Literal["device", "host"]) -> None:
        self._tiers.drop(tier)

    def clear(self) -> None:
        self._pages.clear()
        self._tiers.settle()
        if self._tiers.host:
            self._tiers.host.clear()

    def erase(self, tenant: str) -> Future[bool]:
        return erasure.erase(self._tiers, tenant_tag(tenant))

    def close(self, deadline: float) -> None:
        try:
            self._tiers.flush(deadline)
        finally:
            self._tiers.close()

    def _prefix(self, prompt: Tokens, salt: str = "") -> Prefix:
        return self._tree.prefix(root_key(self._namespace, salt), prompt)

    def _stop_awaiting(self, lookup: Lookup) -> None:
        if lookup.awaited is not None:
            self._tiers.unreserve(lookup.awaited)
            lookup.awaited = None

    def _turns(self, lookup: Lookup, depth: int) -> int:
        """How often the conversation that resumes at a depth has come back, this time included."""
        request = lookup.request
        for tree in self._index.trees.values():
            if checkpoint := next(tree.along(lookup.prefix.keys, depth), None):
                hinted = placement.hinted_depths(len(request.prompt), request.hints)
                if checkpoint.shared or checkpoint.depth in hinted:  # Such as a system prompt.
                    return 0
                return checkpoint.usage.turns + (not request.background)
        return 0

    def _place_checkpoints(self, lookup: Lookup, plan: ResumePlan) -> dict[int, bool]:
        request, hinted = lookup.request, _hinted(lookup.request)
        if request.transient:
            return placement.place(plan.depth, max(hinted, default=0), hinted)
        if not self._snapshot_pages:
            return placement.place(plan.depth, len(lookup.prefix.keys), ())
        end = placement.last_resumable(len(request.prompt))
        if request.background:  # It is never sent again, only extended.
            end = len(lookup.prefix.keys)
        parting = self._index.match(lookup.prefix.keys, lookup.limit)
        return placement.place(plan.depth, end, {*hinted, parting})

    def _head_checkpoints(self, lookup: Lookup, plan: ResumePlan) -> dict[int, bool]:
        """The anchors that a head may pass, and the prefix's end in case it gets that far."""
        hinted = _hinted(lookup.request) if self._snapshot_pages else ()
        return {plan.depth: False} | {d: True for d in hinted if plan.base < d <= plan.depth}

    def _add_checkpoint(
        self, lookup: Lookup, block: Block[int], snapshot: Sequence[int], anchor: bool
    ) -> None:
        now, memory_only = self._clock.time(), lookup.request.memory_only
        usage = CheckpointUsage(
            used=now, turns=lookup.turns, anchor=anchor, memory_only=memory_only
        )
        if snapshot and (stable := lookup.request.stable_length) is not None:
            usage.turn_end = block.depth == stable // BLOCK_TOKENS
            usage.dead_end = block.depth > stable // BLOCK_TOKENS
        self._pages.add_checkpoint(block, snapshot, usage)

    def _resume(self, table: BlockTable) -> None:
        table.snapshot = self._snapshot_at(table.held)
        self._report(table.lookup, table.plan)

    def _snapshot_at(self, block: Block[int] | None) -> Sequence[int]:
        if not (block and self._snapshot_pages):
            return ()
        assert block.checkpoint is not None
        return block.checkpoint.snapshot

    def _report(self, lookup: Lookup, plan: ResumePlan) -> None:
        if lookup.reuse is None:
            lookup.reuse = report_reuse(self._index, lookup, plan, self._stats)


def _hinted(request: Request) -> set[int]:
    length, positions = len(request.prompt), list(request.hints)
    if request.score_from is not None and not request.transient:
        positions.append(request.score_from - 1)  # Where another continuation would resume.
    depths = placement.hinted_depths(length, positions)
    if request.stable_length is not None and not request.transient:
        # Usually it shares its block with the prompt's end, which is checkpointed anyway.
        stable = placement.hinted_depths(length, [request.stable_length])
        depths |= stable - {placement.last_resumable(length)}
    return depths
