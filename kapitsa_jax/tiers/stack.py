"""Opens the tiers, and moves state through them as a whole."""

import collections
import math
from collections.abc import Collection, Sequence
from typing import Any, Literal

from kapitsa_jax import host_memory
from kapitsa_jax.cache.eviction import staleness
from kapitsa_jax.cache.index import Index, ResumePlan, Tier
from kapitsa_jax.cache.keys import Key, Prefix, blocks_for
from kapitsa_jax.cache.outline import Outline, outline
from kapitsa_jax.cache.pool import Pool
from kapitsa_jax.cache.rates import Rates
from kapitsa_jax.cache.return_times import ReturnTimes
from kapitsa_jax.cache.tree import Tree
from kapitsa_jax.interface.device import Capacity, Device, HostPage
from kapitsa_jax.interface.options import TierOptions
from kapitsa_jax.interface.requests import Request
from kapitsa_jax.interface.stats import Stats
from kapitsa_jax.store.folder import Folder
from kapitsa_jax.store.objects import Objects
from kapitsa_jax.tiers.catalog import Catalog
from kapitsa_jax.tiers.device_tier import DeviceTier
from kapitsa_jax.tiers.disk import Disk, PageRef
from kapitsa_jax.tiers.disk_writer import DiskWriter
from kapitsa_jax.tiers.environment import Environment
from kapitsa_jax.tiers.host_tier import HostTier
from kapitsa_jax.tiers.loader import Loader, PageLoad, Timeouts
from kapitsa_jax.tiers.remote import Remote
from kapitsa_jax.tiers.saver import Saver

_GIB = 1 << 30
_POLL_SECONDS = 0.0002


class TierStack:
    def __init__(
        self, device: Device, namespace: bytes, options: TierOptions, env: Environment, stats: Stats
    ) -> None:
        capacity, clock = device.capacity, env.clock
        self._device, self._env, self._clock, self._stats = device, env, clock, stats
        self.summary: list[str] = []  # Lines for start-up.
        self.rates = Rates(capacity.step_tokens, capacity.page_bytes)
        # Checkpoints in memory that queued requests will resume at, with the number of those.
        self.awaited: collections.Counter[Key] = collections.Counter()
        self.returns = ReturnTimes()
        self._policy = env.policy(self.returns)
        self.host = self._open_host(options, capacity)
        self.disk = self._open_disk(device, namespace, options)
        self.remote = self._open_remote(device, namespace, options)
        pool = Pool(capacity.pages)
        self.index = Index(
            device=Tree(self._policy, lambda block: pool.give([block.page])),
            host=self.host.tree if self.host else None,
            disk=self.disk.tree if self.disk else None,
            rates=self.rates,
            page_bytes=capacity.page_bytes,
            snapshot_pages=capacity.snapshot_pages,
            reading=options.reading,
            remote=self.remote.tree if self.remote else None,
        )
        self.saver = Saver(device, self.index, self.host, self.disk, self.remote, clock, stats)
        self.loader = Loader(device, self.disk, self.remote, self.rates, clock, stats)
        self.device = DeviceTier(pool, self.index.device, self.awaited, self.saver, clock, stats)

    @property
    def saving(self) -> bool:
        """Whether a copy down, or other work on the folder, is under way or due."""
        return self.saver.busy or self.saver.due_in() == 0.0 or bool(self.disk and self.disk.busy)

    def poll(self, gives_way: bool = False) -> None:
        self.loader.poll()
        if self.disk:
            self.disk.poll()
        if self.remote:
            self.remote.poll()
        if gives_way and not self.saver.is_behind:
            self.saver.poll(starts=False)
        elif self.host or self.disk or self.remote:
            # Where the host has room, not even the longest prompt evicts what has no copy.
            longest = blocks_for(self._device.capacity.max_context)
            self.device.copy_ahead(min(longest, self.host.limit // 2) if self.host else 0)
            self.saver.poll()

    def load(
        self, prefix: Prefix, plan: ResumePlan, targets: Sequence[int], timeouts: Timeouts
    ) -> PageLoad:
        """Starts bringing up a plan's blocks, then its snapshot; backwards if it has a head."""
        host, keys, last = self.index.host, prefix.keys, prefix.keys[plan.depth - 1]
        sources: list[HostPage | PageRef] = []
        if host:
            sources += [host.blocks[key].page for key in keys[plan.on_device : plan.on_host]]
        sources += [PageRef(key) for key in keys[plan.on_host : plan.on_disk]]
        sources += [PageRef(key, None, prefix.root) for key in keys[plan.on_disk : plan.depth]]
        if plan.source in ("disk", "remote"):
            root = prefix.root if plan.source == "remote" else b""
            sources += [PageRef(last, page, root) for page in range(self.index.snapshot_pages)]
        elif host and self.index.snapshot_pages:
            sources += host.checkpoints[last].snapshot
        return self.loader.start(sources, targets, timeouts, backwards=bool(plan.head))

    def reserve(self, keys: Sequence[Key], limit: int) -> Key | None:
        """Keeps the deepest checkpoint in memory for a queued request, until `unreserve`."""
        found = [
            (tree, c) for tree in self._in_memory() if (c := next(tree.along(keys, limit), None))
        ]
        if not found:
            return None
        tree, deepest = max(found, key=lambda pair: pair[1].depth)
        tree.touch(deepest, self._clock.time())
        self.awaited[deepest.key] += 1
        return deepest.key

    def unreserve(self, key: Key) -> None:
        self.awaited[key] -= 1
        if not self.awaited[key]:
            del self.awaited[key]

    def touch(
        self, request: Request, keys: Sequence[Key], plan: ResumePlan, hinted: Collection[int]
    ) -> None:
        """Notes that a plan is being followed: refreshes what it relies on, in every tier."""
        now, depth = self._clock.time(), plan.depth
        if plan.declined:
            meters = {"disk": self.rates.read, "remote": self.rates.fetch}
            meters.get(plan.declined, self.rates.upload).decay()
        for tree in self._in_memory():
            for checkpoint in tree.use(keys, depth, hinted, now, hit=not request.background):
                if not request.memory_only:  # Its prompt holds all that the checkpoint does.
                    checkpoint.usage.memory_only = False
                    self.saver.queue(checkpoint)
        if self.disk and self.disk.tree.match(keys, depth):
            self.disk.touch(keys, depth, hinted, now, hit=not request.background)

    def outline(self, prompt: Prefix) -> dict[Tier, Outline]:
        now = self._clock.time()
        return {
            tier: outline(tree, prompt, now, self.disk.is_ours)
            if self.disk and tier == "disk"
            else outline(tree, prompt, now)
            for tier, tree in self.index.trees.items()
        }

    def flush(self, deadline: float) -> None:
        """Writes all that is in memory to the disk and the bucket, most valuable first."""
        if self.disk:
            self.disk.maintain(patient=True)  # So that what is damaged or gone is written again.
            while self.disk.busy and self._clock.monotonic() < deadline:
                self._clock.sleep(_POLL_SECONDS)
                self.disk.poll()
        if self.disk or self.remote:
            now = self._clock.time()
            checkpoints = [c for tree in self._in_memory() for c in tree.checkpoints.values()]
            self.saver.flush(sorted(checkpoints, key=lambda c: staleness(self._policy, c, now)))
            self.settle(deadline)

    def drop(self, tier: Literal["device", "host"]) -> None:
        self.settle()
        if tier == "device":
            self.saver.spill(list(self.device.tree.checkpoints.values()))
            self.settle()
            self.device.clear()
        elif self.host:
            self.saver.flush(list(self.host.tree.checkpoints.values()), force=True)
            self.settle()
            self.host.clear()

    def settle(self, deadline: float = math.inf) -> None:
        """Blocks until no copy down is under way or due."""
        while self._clock.monotonic() < deadline:
            self.poll()
            if not self.saving:
                return
            self._clock.sleep(_POLL_SECONDS)

    def close(self) -> None:
        for tier in (self.disk, self.remote):
            if tier:
                tier.close()
        self.saver.stop()
        if self.host:
            self.host.clear()
        self._device.release_host_pages()

    def _in_memory(self) -> list[Tree[Any]]:
        return [tree for tree in (self.index.device, self.index.host) if tree]

    def _open_host(self, options: TierOptions, capacity: Capacity) -> HostTier | None:
        if capacity.shares_host_memory:
            self.summary.append("Host cache: off, since the device's memory is the host's")
            return None
        available, gib = host_memory.available_bytes(), options.host_cache_gib
        asked = available // 4 if gib is None else int(gib * _GIB)
        size = min(asked, available * 9 // 10)  # Pinned memory cannot be swapped out.
        if (pages := size // capacity.page_bytes) <= 0:
            self.summary.append("Host cache: off")
            return None
        self.summary.append(
            f"Host cache: up to {_gib(pages * capacity.page_bytes)} GiB of pinned memory"
            + (f", since only {_gib(available)} GiB of RAM is available" if size < asked else "")
        )
        return HostTier(pages, self.awaited, self._policy, self._clock, self._stats)

    def _open_disk(self, device: Device, namespace: bytes, options: TierOptions) -> Disk | None:
        if options.folder is None:
            self.summary.append("Disk cache: off")
            return None
        env = self._env
        folder = Folder(env.files, env.clock, options.folder)
        try:
            env.files.make_folder(folder.path)
        except OSError as error:
            self.summary.append(f"Disk cache: off; cannot make {folder.path}: {error.strerror}")
            return None
        catalog, directory = Catalog(folder, self._policy), folder.directory(namespace)
        writer = DiskWriter(catalog, directory, options.limits, env.clock, self._stats)
        writer.maintain()
        if not writer.is_current():  # Another process has the lock.
            writer.refresh()
        self.summary.append(
            f"Disk cache: {_gib(catalog.bytes)} of {_gib(writer.limit)} GiB used in {folder.path}, "
            f"writing up to {writer.budget.daily_bytes / 1e9:g} GB a day; "
            "it holds prompts and their state unencrypted"
        )
        return Disk(catalog.tree, writer, directory, device, self.rates, env.clock, env.executor)

    def _open_remote(self, device: Device, namespace: bytes, options: TierOptions) -> Remote | None:
        if options.remote_cache is None:
            return None
        env = self._env
        objects = Objects(env.bucket(options.remote_cache), namespace)
        self.summary.append(
            f"Shared cache: {options.remote_cache}, with replicas of namespace {objects.namespace}"
        )
        return Remote(objects, device, self.rates, env.clock, env.executor, self._stats)


def _gib(size: float) -> str:
    return f"{round(size / _GIB, 1 if size >= _GIB else 3):g}"
