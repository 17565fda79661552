"""Copies down: from the device to host memory, and from either to the disk and the bucket.

Nothing waits for a copy. Each tier has one under way at a time, and what is evicted before its turn
is lost.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from kapitsa_jax.cache.index import Index, Tier
from kapitsa_jax.cache.keys import BLOCK_BYTES, TAG_BYTES, Key, Prefix, snapshot_key
from kapitsa_jax.cache.nodes import Checkpoint, CheckpointUsage
from kapitsa_jax.cache.placement import STRIDE
from kapitsa_jax.cache.tree import Tree
from kapitsa_jax.interface.device import Device
from kapitsa_jax.interface.stats import Stats
from kapitsa_jax.store import format
from kapitsa_jax.store.files import Clock
from kapitsa_jax.store.format import Entry
from kapitsa_jax.tiers.disk import Disk
from kapitsa_jax.tiers.disk_writer import Write
from kapitsa_jax.tiers.downloads import Downloader, Task, wait_for
from kapitsa_jax.tiers.host_tier import HostTier
from kapitsa_jax.tiers.remote import Remote
from kapitsa_jax.tiers.write_queue import Priority, WriteQueue

_SETTLE_SECONDS = 5.0  # How long a checkpoint waits for the next turn to supersede it.
_MOST_SETTLE_SECONDS = 300.0  # When the write budget is nearly spent.
_REUSED_SHARE = 3 / 4  # Of the write budget's bucket, which one-off prompts leave alone.
_WRITE_BYTES = 128 << 20  # Of blocks in the one write that is queued at a time.
_UPLOAD_PAGES = 32  # Held in host memory for the bucket at a time.
_BACKLOG = 32  # Checkpoints queued for the host, beyond which their copies give way to nothing.
_TIERS: tuple[Tier, ...] = ("host", "disk", "remote")


class Saver:
    def __init__(
        self,
        device: Device,
        index: Index,
        host: HostTier | None,
        disk: Disk | None,
        remote: Remote | None,
        clock: Clock,
        stats: Stats,
    ) -> None:
        self._capacity = device.capacity
        self._index = index
        self._host = host
        self._disk = disk
        self._remote = remote
        self._clock = clock
        self._stats = stats
        self._download = Downloader(device, index.device, host)
        self._for_host: collections.OrderedDict[Key, None] = collections.OrderedDict()
        self._for_disk = WriteQueue(self._disk_delay)
        self._for_remote = WriteQueue(self._remote_delay)
        self._forced: set[Key] = set()  # To be copied whatever they are worth.
        self._tasks: dict[Tier, Task[None]] = {}
        self._tags: dict[Tier, bytes] = {}  # Of the tenant that each task copies for.

    @property
    def busy(self) -> bool:
        return bool(self._tasks or self._for_host)

    @property
    def is_behind(self) -> bool:
        return len(self._for_host) > _BACKLOG

    def due_in(self) -> float | None:
        """Seconds until a write may be due."""
        due = min(self._for_disk.due, self._for_remote.due)
        return None if due == math.inf else max(due - self._clock.monotonic(), 0.0)

    def queue(self, checkpoint: Checkpoint[Any]) -> None:
        """Has a checkpoint written once it has settled, if it is still worth that."""
        reused = checkpoint.usage.turns or checkpoint.shared
        self._queue(checkpoint, Priority.REUSED if reused else Priority.ONE_OFF)

    def flush(self, checkpoints: Sequence[Checkpoint[Any]], force: bool = False) -> None:
        """Has checkpoints written now, in order. `force` includes those that are superseded."""
        for checkpoint in checkpoints:
            self._queue(checkpoint, Priority.FLUSH)
            if force and checkpoint.key in self._for_disk:
                self._forced.add(checkpoint.key)

    def spill(self, checkpoints: Sequence[Checkpoint[int]]) -> None:
        """Has device checkpoints copied to the next tier that has room, whatever they are worth."""
        if self._host:
            self._forced.update(checkpoint.key for checkpoint in checkpoints)
            self._for_host.update((checkpoint.key, None) for checkpoint in checkpoints)
        else:
            self.flush(checkpoints, force=True)

    def is_saved(self, checkpoint: Checkpoint[int]) -> bool:
        return any(tier.tree.has(checkpoint) for tier in (self._host, self._disk) if tier)

    def is_unsaved(self, checkpoint: Checkpoint[int]) -> bool:
        """Whether evicting this from the device would prevent a copy to the host or the disk."""
        if self._host and self._host.tree.has(checkpoint):
            return False
        if self._is_for_host(checkpoint):
            return True
        disk, queued = self._disk, checkpoint.key in self._for_disk
        return disk is not None and queued and self._wants(disk.tree, checkpoint)

    def hurry(self, checkpoint: Checkpoint[int]) -> None:
        """Puts a device checkpoint first in line for the next tier that will take it."""
        if self._is_for_host(checkpoint):
            self._for_host[checkpoint.key] = None
            self._for_host.move_to_end(checkpoint.key, last=False)
        else:
            self._write_soon(checkpoint)

    def poll(self, starts: bool = True) -> None:
        """Without `starts`, it only moves on the copies that are under way."""
        while sum(self._advance(tier, starts) for tier in _TIERS):
            pass

    def abandon(self, tag: bytes) -> None:
        """Ends the copies that are under way for a tenant."""
        for tier in [tier for tier in self._tasks if self._tags[tier] == tag]:
            self._tasks.pop(tier).close()

    def stop(self) -> None:
        """Abandons the copies that are under way, and with them their pages."""
        self._tasks.clear()
        self._download.forget()

    def _advance(self, tier: Tier, starts: bool) -> bool:
        """Moves a tier's copy on, or starts its next. Returns whether one ended."""
        if not (task := self._tasks.pop(tier, None) or (starts and self._start(tier))):
            return False
        for _ in task:
            self._tasks[tier] = task
            return False
        return True

    def _start(self, tier: Tier) -> Task[None] | None:
        if tier == "host":
            return self._to_host(self._for_host.popitem(last=False)[0]) if self._for_host else None
        queue = self._for_disk if tier == "disk" else self._for_remote
        if (due := queue.pop(self._clock.monotonic())) is None:
            return None
        checkpoint = self._in_memory(due[0])
        assert checkpoint is not None
        self._tags[tier] = checkpoint.block.root[:TAG_BYTES]
        return (self._to_disk if tier == "disk" else self._to_remote)(checkpoint, due[1])

    # What is worth a copy, and when.

    def _queue(self, checkpoint: Checkpoint[Any], priority: Priority) -> None:
        key, now = checkpoint.key, self._clock.monotonic()
        if checkpoint.usage.memory_only:
            return
        if self._disk and not self._disk.tree.has(checkpoint):
            self._stats.skipped_writes += not self._for_disk.add(key, priority, now)
        if self._remote and not self._remote.tree.has(checkpoint):
            self._stats.remote_skipped_writes += not self._for_remote.add(key, priority, now)

    def _write_soon(self, checkpoint: Checkpoint[Any]) -> None:
        self._for_disk.hurry(checkpoint.key)
        self._for_remote.hurry(checkpoint.key)

    def _in_memory(self, key: Key) -> Checkpoint[Any] | None:
        trees = (tree for tree in (self._index.device, self._index.host) if tree)
        return next((tree.checkpoints[key] for tree in trees if key in tree.checkpoints), None)

    def _is_for_host(self, checkpoint: Checkpoint[int]) -> bool:
        """An intermediate checkpoint would take all its blocks along, and those are not leaving."""
        if self._host is None or checkpoint.offered or checkpoint.intermediate:
            return False
        return self._wants(self._host.tree, checkpoint)

    def _wants(self, tree: Tree[Any], checkpoint: Checkpoint[Any]) -> bool:
        """Whether a tier gains from a copy. It takes one superseded checkpoint in each `STRIDE`."""
        if tree.has(checkpoint):
            return False
        usage = checkpoint.usage
        if not usage.superseded or usage.anchor or checkpoint.shared:
            return True
        if checkpoint.key in self._forced:
            return True
        block, floor = checkpoint.block, checkpoint.depth - STRIDE
        while block.parent and block.parent.depth > floor:
            block = block.parent
            copy = tree.blocks.get(block.key)
            mark = copy.checkpoint if copy else None
            if copy and (not checkpoint.snapshot or (mark and mark.snapshot)):
                return False
        return floor >= 0

    def _disk_delay(self, key: Key, priority: Priority, queued: float) -> float | None:
        """The emptier the write budget, the longer a checkpoint waits to be superseded."""
        assert self._disk is not None
        budget, tree, now = self._disk.budget, self._disk.tree, self._clock.time()
        checkpoint = self._in_memory(key)
        level = max(budget.left(now) / budget.size, 0.01) if budget.size else 1.0
        settle = min(_SETTLE_SECONDS / level**2, _MOST_SETTLE_SECONDS)
        if checkpoint and priority != Priority.FLUSH and queued < settle:
            return settle - queued
        wanted = checkpoint and not checkpoint.usage.memory_only and self._wants(tree, checkpoint)
        self._forced.discard(key)
        if not (checkpoint and wanted):
            return None
        if priority == Priority.FLUSH:
            return 0.0
        if checkpoint.intermediate and level < 1 / 2:
            return None
        reserve = budget.size * _REUSED_SHARE * (priority == Priority.ONE_OFF)
        delay = budget.seconds_until(reserve + self._bytes_to_write(tree, checkpoint), now)
        self._stats.skipped_writes += delay is None
        return delay and max(delay, 0.01)

    def _bytes_to_write(self, tree: Tree[Any], checkpoint: Checkpoint[Any]) -> int:
        block: Any = checkpoint.block
        while block and block.key not in tree.blocks:
            block = block.parent
        blocks, size = checkpoint.depth - (block.depth if block else 0), self._capacity.page_bytes
        return format.write_bytes(checkpoint.depth, blocks, len(checkpoint.snapshot), size)

    def _remote_delay(self, key: Key, priority: Priority, queued: float) -> float | None:
        assert self._remote is not None
        if (checkpoint := self._in_memory(key)) is None or checkpoint.usage.memory_only:
            self._stats.remote_skipped_writes += key not in self._remote.tree.blocks
            return None
        settle = 0.0 if priority == Priority.FLUSH else _SETTLE_SECONDS - queued
        delay = max(settle, self._remote.write_after - self._clock.monotonic(), 0.0)
        return delay if delay or self._wants(self._remote.tree, checkpoint) else None

    # The copies.

    def _to_host(self, key: Key) -> Task[None]:
        host, checkpoint = self._host, self._index.device.checkpoints.get(key)
        forced = key in self._forced
        if host is None or checkpoint is None:
            self._forced.discard(key)
            return
        self._tags["host"] = checkpoint.block.root[:TAG_BYTES]
        fits = checkpoint.depth + len(checkpoint.snapshot) <= host.limit
        if fits and self._wants(host.tree, checkpoint):
            yield from self._copy_to_host(host, checkpoint, forced)
        checkpoint.offered = True
        self._forced.discard(key)
        if host.tree.has(checkpoint):
            return
        if forced:
            self.flush([checkpoint], force=True)
        else:
            self._write_soon(checkpoint)

    def _copy_to_host(self, host: HostTier, source: Checkpoint[int], forced: bool) -> Task[None]:
        tree, prefix = host.tree, source.block.prefix()
        start = tree.match(prefix.keys, source.depth)
        base = block = tree.find(prefix.keys, start)
        size, pages = source.depth - start + len(source.snapshot), None
        tree.hold(base)
        try:
            if host.make_room(size, None if forced else source):
                pages = yield from self._download.checkpoint(prefix.keys[start:], source.key)
            if pages is not None and host.make_room(size):  # The tier may have shrunk meanwhile.
                for page in pages[: source.depth - start]:
                    block = tree.add_block(block, prefix, page)
                assert block is not None
                usage = dataclasses.replace(source.usage)
                tree.add_checkpoint(block, pages[source.depth - start :], usage)
        finally:
            tree.release(base)
        if tree.pages + size > host.limit:  # Another copy like this would evict.
            for victim in itertools.islice(tree.victims(self._clock.time()), 2):
                self._write_soon(victim)

    def _to_disk(self, checkpoint: Checkpoint[Any], priority: Priority) -> Task[None]:
        """Writes a long chain in pieces, each under an entry that the next replaces."""
        disk, prefix, usage = self._disk, checkpoint.block.prefix(), checkpoint.usage
        assert disk is not None
        depth, exempt = checkpoint.depth, priority == Priority.FLUSH
        start = disk.tree.match(prefix.keys, depth)
        del checkpoint  # Or its host pages would outlast their eviction.
        while True:
            end = min(start + max(_WRITE_BYTES // self._capacity.page_bytes, 1), depth)
            keys, last = prefix.keys[start:end], prefix.keys[-1] if end == depth else None
            if (pages := (yield from self._download.checkpoint(keys, last))) is None:
                return
            blocks, snapshot = dict(zip(keys, pages, strict=False)), pages[len(keys) :]
            entry = self._entry(prefix, end, bool(snapshot), usage)
            tokens = prefix.tokens[: end * BLOCK_BYTES]
            writing = disk.write(Write(entry, tokens, blocks, snapshot, usage.used, depth, exempt))
            del pages, blocks, snapshot  # Before the next piece takes its memory.
            if not (yield from wait_for(writing)) or end == depth:
                return
            start = end

    def _to_remote(self, checkpoint: Checkpoint[Any], priority: Priority) -> Task[None]:
        assert self._remote is not None
        if not (yield from self._copy_to_remote(self._remote, checkpoint)):
            again = max(priority, Priority.REUSED)  # A flush does not wait for a second try.
            self._for_remote.add(checkpoint.key, again, self._clock.monotonic())

    def _copy_to_remote(self, remote: Remote, checkpoint: Checkpoint[Any]) -> Task[bool]:
        """Writes what the bucket lacks, which may be early blocks that have expired."""
        prefix = checkpoint.block.prefix()
        unseen = remote.unseen(prefix)
        lacking = yield from wait_for(remote.lacking(unseen))
        if lacking is None:
            return False
        # Lookups ask for the last page, so it goes once all the others are there.
        for batch in (*itertools.batched(lacking[:-1], _UPLOAD_PAGES), lacking[-1:]):
            pages = yield from self._download.pages(batch)
            if pages is None:
                return False
            for written in list(map(remote.write, batch, pages)):
                if not (yield from wait_for(written)):
                    return False
        remote.record(prefix, unseen, checkpoint.usage.anchor)
        return True

    def _entry(
        self, prefix: Prefix, depth: int, has_snapshot: bool, usage: CheckpointUsage
    ) -> Entry:
        last = prefix.keys[depth - 1]
        return Entry(
            key=snapshot_key(last) if has_snapshot else last,
            root=prefix.root,
            blocks=b"".join(prefix.keys[:depth]),
            page_bytes=self._capacity.page_bytes,
            snapshot_pages=self._capacity.snapshot_pages,
            has_snapshot=has_snapshot,
            anchor=usage.anchor,
            turns=usage.turns,
        )
