"""All tiers together, as the scheduler uses them."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor
from typing import Any

import psutil

from kapitsa_jax.cache.eviction import Policy, staleness
from kapitsa_jax.cache.index import Index, Plan, Tier
from kapitsa_jax.cache.keys import Key, tenant_tag
from kapitsa_jax.cache.outline import Outline, outline
from kapitsa_jax.cache.pool import Pool
from kapitsa_jax.cache.rates import Rates
from kapitsa_jax.cache.tree import Tree
from kapitsa_jax.engine.device import Capacity, Device, HostPage
from kapitsa_jax.engine.options import TierOptions
from kapitsa_jax.engine.stats import Stats
from kapitsa_jax.engine.tiers.catalog import Catalog
from kapitsa_jax.engine.tiers.disk import Disk, Wanted
from kapitsa_jax.engine.tiers.keeper import Keeper
from kapitsa_jax.engine.tiers.loader import Load, Loader
from kapitsa_jax.engine.tiers.memory import Memory
from kapitsa_jax.engine.tiers.saver import Saver
from kapitsa_jax.store.files import Clock, FileSystem
from kapitsa_jax.store.folder import Folder

_GIB = 1 << 30
_DAY = 86400


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """What tests and replays may replace."""

    clock: Clock
    files: FileSystem
    executor: Callable[[int], Executor]  # From a number of threads. One runs jobs in order.
    policy: Policy


class Cache:
    def __init__(
        self,
        device: Device,
        namespace: bytes,
        options: TierOptions,
        around: Surroundings,
        stats: Stats,
    ) -> None:
        capacity, clock = device.capacity, around.clock
        self._around = around
        self.summary: list[str] = []
        self.rates = Rates(capacity.step_tokens)
        self.host_pages = self._size_host(options, capacity)
        self.disk = self._open_disk(device, namespace, options, stats)
        pool = Pool(capacity.pages)
        self.index = Index(
            device=Tree(around.policy, lambda block: pool.give([block.page])),
            host=Tree(around.policy) if self.host_pages else None,
            disk=self.disk.tree if self.disk else None,
            rates=self.rates,
            page_bytes=capacity.page_bytes,
            snapshot_pages=capacity.snapshot_pages,
        )
        self.saver = Saver(device, self.index, self.host_pages, self.disk, clock, stats)
        self.loader = Loader(device, self.disk, self.rates, clock, stats)
        self.memory = Memory(
            pool, self.index.device, capacity.snapshot_pages, self.saver, clock, stats
        )

    @property
    def copying(self) -> bool:
        """Whether a copy down, or other work on the folder, is under way or due."""
        return self.saver.busy or self.saver.due_in() == 0.0 or bool(self.disk and self.disk.busy)

    def poll(self) -> None:
        self.loader.poll()
        if self.disk:
            self.disk.poll()
        if self.disk or self.index.host:
            self.memory.save_ahead()
            self.saver.poll()

    def load(self, keys: Sequence[Key], plan: Plan, targets: Sequence[int]) -> Load:
        """Starts bringing up the blocks that a plan lacks, then its snapshot."""
        host, last = self.index.host, keys[plan.depth - 1]
        sources: list[HostPage | Wanted] = []
        if host:
            sources += [host.blocks[key].page for key in keys[plan.on_device : plan.on_host]]
        sources += [Wanted(key) for key in keys[plan.on_host : plan.depth]]
        if plan.source == "disk":
            sources += [Wanted(last, page) for page in range(self.index.snapshot_pages)]
        elif host and self.index.snapshot_pages:
            sources += host.checkpoints[last].snapshot
        return self.loader.start(sources, targets)

    def is_being_written(self, keys: Sequence[Key], limit: int, plan: Plan) -> bool:
        """Whether a queued write will give a prompt a quicker start than its plan."""
        write = self.saver.writing
        if write is None or not write.entry.depth == write.final_depth <= limit:
            return False
        depth = write.entry.depth
        if keys[depth - 1] != write.entry.block(depth - 1):
            return False
        return self.index.worth_waiting(plan, depth, write.bytes)

    def turns(self, keys: Sequence[Key], depth: int) -> int | None:
        """How often the conversation that resumes at a depth has come back; None if it is new."""
        for tree in self.index.trees.values():
            if checkpoint := next(tree.along(keys, depth), None):
                return None if checkpoint.shared else checkpoint.usage.turns
        return None

    def touch(self, keys: Sequence[Key], plan: Plan, hinted: Collection[int]) -> None:
        """Notes that a plan is being followed: refreshes what it leans on, in every tier."""
        now, depth = self._around.clock.time(), plan.depth
        if plan.declined:
            (self.rates.read if plan.declined == "disk" else self.rates.upload).doubt()
        for tree in self._in_memory():
            for checkpoint in tree.use(keys, depth, hinted, now):
                self.saver.note(checkpoint)
        if self.disk and self.disk.tree.match(keys, depth):
            self.disk.touch(keys, depth, hinted, now)

    def outline(self, tenant: str) -> dict[Tier, Outline]:
        tag, now = tenant_tag(tenant), self._around.clock.time()
        return {
            tier: outline(tree, tag, now, self.disk.is_ours)
            if self.disk and tier == "disk"
            else outline(tree, tag, now)
            for tier, tree in self.index.trees.items()
        }

    def write_all(self) -> None:
        """Queues all that is in memory for the disk, most valuable first."""
        now, policy = self._around.clock.time(), self._around.policy
        checkpoints = sorted(
            (c for tree in self._in_memory() for c in tree.checkpoints.values()),
            key=lambda checkpoint: -staleness(checkpoint.usage.used, policy(checkpoint), now),
        )
        for checkpoint in checkpoints:
            self.saver.write_first(checkpoint)

    def _in_memory(self) -> list[Tree[Any]]:
        return [tree for tree in (self.index.device, self.index.host) if tree]

    def _size_host(self, options: TierOptions, capacity: Capacity) -> int:
        if capacity.shares_host_memory:
            self.summary.append("Host cache: off, since the device's memory is the host's")
            return 0
        gib = options.host_cache_gib
        size = psutil.virtual_memory().available // 4 if gib is None else int(gib * _GIB)
        pages = max(size // capacity.page_bytes, 0)
        sized = f"up to {_gib(pages * capacity.page_bytes)} GiB of pinned memory"
        self.summary.append(f"Host cache: {sized if pages else 'off'}")
        return pages

    def _open_disk(
        self, device: Device, namespace: bytes, options: TierOptions, stats: Stats
    ) -> Disk | None:
        if options.cache_dir is None or options.disk_cache_gib <= 0:
            self.summary.append("Disk cache: off")
            return None
        around = self._around
        folder = Folder(around.files, around.clock, str(options.cache_dir.expanduser().absolute()))
        try:
            around.files.make_folder(folder.path)
        except OSError as error:
            self.summary.append(f"Disk cache: off; cannot make {folder.path}: {error.strerror}")
            return None
        catalog, shelf = Catalog(folder, around.policy), folder.shelf(namespace)
        quota, max_age = int(options.disk_cache_gib * _GIB), options.cache_max_days * _DAY
        keeper = Keeper(catalog, shelf, quota, max_age, around.clock, stats)
        keeper.maintain(patience=0.0)
        if not keeper.is_current():  # Another process has the lock.
            keeper.refresh()
        self.summary.append(
            f"Disk cache: {_gib(catalog.bytes)} of {_gib(keeper.limit)} GiB used in "
            f"{folder.path}; it holds prompts and their state unencrypted"
        )
        return Disk(catalog.tree, keeper, shelf, device, self.rates, around.clock, around.executor)


def _gib(size: int) -> str:
    return f"{round(size / _GIB, 1 if size >= _GIB else 3):g}"
