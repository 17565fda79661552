"""The prefix tree of one tier. With a block, a tier holds every block before it."""

import collections
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from kapitsa_jax.cache.eviction import Policy, Ranking
from kapitsa_jax.cache.keys import BLOCK_BYTES, TAG_BYTES, Key, Prefix, block_key, whole_blocks
from kapitsa_jax.cache.nodes import Block, Checkpoint, CheckpointUsage

_REMEMBERED = 1 << 15  # Evictions.


class Tree[P]:
    """One thread changes it. Others may call `match`, `find` and `along`, for a hint."""

    def __init__(self, policy: Policy, on_prune: Callable[[Block[P]], None] | None = None) -> None:
        self.blocks: dict[Key, Block[P]] = {}
        self.checkpoints: dict[Key, Checkpoint[P]] = {}
        self.held = 0  # Blocks that eviction cannot free.
        # Each tenant's checkpoints, by the tag that starts its roots, most recently used last.
        self.tenants: dict[bytes, dict[Checkpoint[P], None]] = {}
        # Where a prompt could have resumed before a recent eviction. Only explanations use it.
        self.evicted: collections.OrderedDict[Key, bytes] = collections.OrderedDict()  # With tags.
        self._first_blocks: collections.Counter[Key] = collections.Counter()  # By root.
        self._snapshot_pages = 0
        self._ranking: Ranking[P] = Ranking(policy)
        self._on_prune = on_prune

    @property
    def pages(self) -> int:
        return len(self.blocks) + self._snapshot_pages

    def prefix(self, root: Key, tokens: npt.NDArray[np.int32]) -> Prefix:
        """What `hash_prefix` gives. Comparing a block that is here is quicker than hashing it."""
        data, keys = whole_blocks(tokens), []
        key, block = root, None
        for start in range(0, len(data), BLOCK_BYTES):
            if block and block.children and data.startswith(block.children[0].tokens, start):
                block = block.children[0]
                key = block.key
            else:
                key = block_key(key, data[start : start + BLOCK_BYTES])
                block = self.blocks.get(key)
            keys.append(key)
        return Prefix(root, keys, data)

    def match(self, keys: Sequence[Key], limit: int) -> int:
        """How many of the first `limit` keys are here."""
        low, high = 0, min(limit, len(keys))
        while low < high:
            middle = (low + high) // 2
            if keys[middle] in self.blocks:
                low = middle + 1
            else:
                high = middle
        return low

    def find(self, keys: Sequence[Key], depth: int) -> Block[P] | None:
        return self.blocks.get(keys[depth - 1]) if depth else None

    def along(self, keys: Sequence[Key], limit: int) -> Iterator[Checkpoint[P]]:
        """The checkpoints within the first `limit` keys, deepest first."""
        nearest = _nearest_checkpoint(self.find(keys, self.match(keys, limit)))
        return nearest.lineage() if nearest else iter(())

    def has(self, checkpoint: Checkpoint[Any]) -> bool:
        """Whether a prompt can resume here where it can at another tier's checkpoint."""
        if not checkpoint.snapshot:
            return checkpoint.key in self.blocks
        copy = self.checkpoints.get(checkpoint.key)
        return copy is not None and bool(copy.snapshot)

    def goes_on(self, prefix: Prefix, depth: int) -> bool:
        """Whether any block here follows the prefix's first `depth`."""
        if not depth:
            return prefix.root in self._first_blocks
        block = self.find(prefix.keys, depth)
        return block is not None and bool(block.children)

    def victims(self, now: float) -> Iterator[Checkpoint[P]]:
        """Checkpoints in eviction order, until the tree next changes."""
        return self._ranking.order(now)

    def add_block(self, parent: Block[P] | None, prefix: Prefix, page: P) -> Block[P]:
        """Adds the prefix's next block. The caller goes on to hold it or to add a checkpoint."""
        index = parent.depth if parent else 0
        key = prefix.keys[index]
        block = Block(key, parent, index + 1, page, prefix.root, prefix.block(index), [])
        if parent:
            parent.children.append(block)
        else:
            self._first_blocks[block.root] += 1
        self.blocks[key] = block
        return block

    def add_checkpoint(
        self, block: Block[P], snapshot: Sequence[P], usage: CheckpointUsage
    ) -> Checkpoint[P]:
        assert block.checkpoint is None
        parent = _nearest_checkpoint(block)
        checkpoint = Checkpoint(block, snapshot, usage, parent)
        for lower in list(_next_checkpoints(block)):
            if parent:
                del parent.children[lower]
            lower.parent = checkpoint
            checkpoint.children[lower] = None
            usage.superseded = True
        if parent:
            parent.children[checkpoint] = None
            parent.usage.superseded = True
        block.checkpoint = self.checkpoints[block.key] = checkpoint
        self.tenants.setdefault(_tag(checkpoint), {})[checkpoint] = None
        self._snapshot_pages += len(snapshot)
        self._rerank(checkpoint)
        if parent and len(parent.children) <= 2:  # With more, it was shared and stays so.
            self._rerank(parent)
        return checkpoint

    def remove(self, checkpoint: Checkpoint[P]) -> None:
        """Removes a checkpoint, and the blocks that only it kept."""
        parent = checkpoint.parent
        checkpoint.block.checkpoint = None
        del self.checkpoints[checkpoint.key]
        del self.tenants[tag := _tag(checkpoint)][checkpoint]
        if not self.tenants[tag]:
            del self.tenants[tag]
        self._snapshot_pages -= len(checkpoint.snapshot)
        self._ranking.discard(checkpoint)
        for lower in checkpoint.children:
            lower.parent = parent
        if parent:
            del parent.children[checkpoint]
            parent.children.update(checkpoint.children)
        if parent and len(parent.children) <= max(len(checkpoint.children), 1):
            self._rerank(parent)
        else:
            self._rerank_after(checkpoint)
        pruned = self._prune(checkpoint.block)
        # Without snapshots, every prompt that this affects passes the first removed block.
        lost = checkpoint.block if checkpoint.snapshot else pruned
        if lost and not checkpoint.usage.partial:
            self.evicted[lost.key] = tag
            if len(self.evicted) > _REMEMBERED:
                self.evicted.popitem(last=False)

    def forget_evictions(self, tag: bytes) -> None:
        for key in [key for key, owner in self.evicted.items() if owner == tag]:
            del self.evicted[key]

    def touch(self, checkpoint: Checkpoint[P], now: float) -> None:
        checkpoint.usage.used = now
        checkpoint.offered = False
        recent = self.tenants[_tag(checkpoint)]
        recent[checkpoint] = recent.pop(checkpoint)
        self._ranking.update(checkpoint)

    def use(
        self, keys: Sequence[Key], depth: int, hinted: Collection[int], now: float, hit: bool
    ) -> list[Checkpoint[P]]:
        """Refreshes and returns the checkpoints that a prompt resuming at `depth` relies on.

        An anchor that the prompt passes without a hint, such as an earlier user message, lapses.
        `hit` is False for the engine's own background work, which is no sign of demand.
        """
        used, along = [], list(self.along(keys, depth))
        for checkpoint in reversed(along):
            usage, was_anchor = checkpoint.usage, checkpoint.usage.anchor
            goes_back = checkpoint.depth == depth and bool(checkpoint.children)
            usage.anchor = goes_back or checkpoint.depth in hinted
            if checkpoint is along[0] or usage.anchor or checkpoint.shared:
                usage.turns = max(usage.turns, int(hit))
                usage.dead_end &= not hit
                self.touch(checkpoint, now)
                used.append(checkpoint)
            if was_anchor != usage.anchor and not checkpoint.shared:
                self._rerank(checkpoint)
        return used

    def hold(self, block: Block[P] | None) -> None:
        """Keeps a block, and so all before it, until `release`."""
        while block is not None:
            block.holds += 1
            if block.holds > 1:
                return
            self.held += 1
            block = block.parent

    def release(self, held: Block[P] | None) -> None:
        block = held
        while block is not None:
            block.holds -= 1
            if block.holds:
                break
            self.held -= 1
            block = block.parent
        self._prune(held)

    def _rerank(self, checkpoint: Checkpoint[P]) -> None:
        if checkpoint.parent and checkpoint.parent.intermediate:  # It may be the last turn's.
            self._ranking.update(checkpoint.parent)
        self._ranking.update(checkpoint)
        self._rerank_after(checkpoint)

    def _rerank_after(self, checkpoint: Checkpoint[P]) -> None:
        """A checkpoint's worth depends on those before it, back to one that is not intermediate."""
        for child in checkpoint.children:
            self._ranking.update(child)
            if child.intermediate:
                while child.intermediate:
                    [child] = child.children
                self._ranking.update(child)

    def _prune(self, block: Block[P] | None) -> Block[P] | None:
        """Gives the last block that it removed, which is the shallowest."""
        pruned = None
        while block is not None and not (block.children or block.holds or block.checkpoint):
            del self.blocks[block.key]
            if block.parent:
                block.parent.children.remove(block)
            elif left := self._first_blocks.pop(block.root) - 1:
                self._first_blocks[block.root] = left
            if self._on_prune:
                self._on_prune(block)
            pruned, block = block, block.parent
        return pruned


def exclusive_blocks[P](checkpoint: Checkpoint[P]) -> Iterator[Block[P]]:
    """The blocks that no other checkpoint needs, deepest first."""
    block: Block[P] | None = checkpoint.block
    if checkpoint.block.children:
        return
    while block is not None:
        yield block
        block = block.parent
        if block and (block.checkpoint or len(block.children) > 1):
            return


def pages_freed[P](victims: Iterable[Checkpoint[P]]) -> Iterator[tuple[Checkpoint[P], int]]:
    """Each checkpoint with the pages that evicting it would free, after those before it."""
    gone: set[Checkpoint[P]] = set()
    pruned: collections.Counter[Block[P] | None] = collections.Counter()  # A block's children.
    for victim in victims:
        gone.add(victim)
        block: Block[P] | None = victim.block
        while block and not block.holds and pruned[block] == len(block.children):
            if block.checkpoint and block.checkpoint not in gone and block.checkpoint.snapshot:
                break
            block = block.parent
            if block and len(block.children) == 1 and not (block.checkpoint or block.holds):
                block = _top_of_run(block).parent
            pruned[block] += 1
        yield victim, len(victim.snapshot) + victim.depth - (block.depth if block else 0)


def _top_of_run[P](block: Block[P]) -> Block[P]:
    """The first of the blocks before this one that nothing but their one child keeps."""
    while (up := block.parent) and len(up.children) == 1 and not (up.checkpoint or up.holds):
        block = up
    return block


def dependents[P](block: Block[P]) -> list[Checkpoint[P]]:
    """Every checkpoint at or after a block."""
    found = [block.checkpoint] if block.checkpoint else list(_next_checkpoints(block))
    for checkpoint in found:
        found.extend(checkpoint.children)
    return found


def _tag[P](checkpoint: Checkpoint[P]) -> bytes:
    return checkpoint.block.root[:TAG_BYTES]


def _nearest_checkpoint[P](block: Block[P] | None) -> Checkpoint[P] | None:
    while block is not None:
        if (checkpoint := block.checkpoint) is not None:
            return checkpoint
        block = block.parent
    return None


def _next_checkpoints[P](block: Block[P]) -> Iterator[Checkpoint[P]]:
    stack = list(block.children)
    while stack:
        block = stack.pop()
        if block.checkpoint:
            yield block.checkpoint
        else:
            stack.extend(block.children)
