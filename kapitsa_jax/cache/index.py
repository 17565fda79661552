"""The lookup over all tiers: where a prompt resumes, and what must be read for that."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

from kapitsa_jax.cache.keys import Key
from kapitsa_jax.cache.rates import Rates
from kapitsa_jax.cache.tree import Tree

type Tier = Literal["device", "host", "disk", "remote"]
type Reading = Literal["measured", "always", "never"]

# A read leaves the device free for others, so it wins a near tie.
_READ_DISCOUNT = 0.95


@dataclasses.dataclass(frozen=True)
class ResumePlan:
    """In depths: blocks up to `on_device` are there, and so on down; the rest are remote."""

    depth: int  # Where the request resumes.
    base: int  # Where it would resume without reading.
    on_device: int
    on_host: int
    on_disk: int
    source: Tier  # The tier of the snapshot; without snapshots, of the last block.
    declined: Tier | None = None  # A tier that had more, but was thought too slow.
    # If set, blocks after `base` are computed while the rest are read, and this says when.
    head: Literal["always", "when idle"] | None = None

    @classmethod
    def resident(cls, depth: int) -> Self:
        return cls(depth, depth, depth, depth, depth, "device")


@dataclasses.dataclass
class Index:
    device: Tree[Any]
    host: Tree[Any] | None
    disk: Tree[Any] | None
    rates: Rates
    page_bytes: int
    snapshot_pages: int
    reading: Reading = "measured"
    remote: Tree[Any] | None = None

    @property
    def trees(self) -> dict[Tier, Tree[Any]]:
        """Of the tiers that are on, from the top."""
        trees: dict[Tier, Tree[Any] | None] = {
            "device": self.device,
            "host": self.host,
            "disk": self.disk,
            "remote": self.remote,
        }
        return {tier: tree for tier, tree in trees.items() if tree}

    def match(self, keys: Sequence[Key], limit: int) -> int:
        """The depth at which a prompt leaves every cached path."""
        return max(tree.match(keys, limit) for tree in self.trees.values())

    def resident(self, keys: Sequence[Key], limit: int) -> ResumePlan:
        """The best plan that reads nothing."""
        return ResumePlan.resident(next(self.depths(self.device, keys, limit), 0))

    def plan(self, keys: Sequence[Key], limit: int, read_limit: int) -> ResumePlan:
        """The quickest way to a state within `limit`, reading no file beyond `read_limit`."""
        if self.reading == "never":
            return self.resident(keys, limit)
        plans = self.plans(keys, limit, read_limit)
        deepest = max(plans, key=lambda plan: plan.depth)
        if self.reading == "always" or self.rates.token_seconds(0) is None:
            return deepest
        best = max(plans, key=self._seconds_saved)
        if best.depth < deepest.depth:
            return dataclasses.replace(best, declined=deepest.source)
        return best

    def plans(self, keys: Sequence[Key], limit: int, read_limit: int) -> list[ResumePlan]:
        """All that are worth considering, from the top tier down."""
        resident = self.resident(keys, limit)
        return [resident, *self._reads(keys, limit, read_limit, resident.depth)]

    def depths(self, tree: Tree[Any], keys: Sequence[Key], limit: int) -> Iterator[int]:
        """The depths worth considering at which one tier can resume a prompt, deepest first."""
        if not self.snapshot_pages:
            return iter([tree.match(keys, limit)])
        return (checkpoint.depth for checkpoint in tree.along(keys, limit) if checkpoint.snapshot)

    def _reads(
        self, keys: Sequence[Key], limit: int, read_limit: int, base: int
    ) -> Iterator[ResumePlan]:
        on_device = self.device.match(keys, limit)
        on_host = max(on_device, self.host.match(keys, limit) if self.host else 0)
        stored = min(limit, read_limit)
        on_disk = max(on_host, self.disk.match(keys, stored) if self.disk else 0)
        lower: list[tuple[Tier, Tree[Any] | None, int]] = [
            ("host", self.host, limit),
            ("disk", self.disk, stored),
            ("remote", self.remote, stored),
        ]
        for tier, tree, within in lower:
            for depth in self.depths(tree, keys, within) if tree else ():
                if depth <= base:
                    break
                # The disk's thread may have added to its tree since it was matched.
                ends = (on_device, on_host, depth if tier == "disk" else on_disk)
                device, host, disk = (min(end, depth) for end in ends)
                yield ResumePlan(depth, base, device, host, disk, tier)

    def read_seconds(self, plan: ResumePlan) -> float:
        pages = {
            "host": plan.on_host - plan.on_device,
            "disk": plan.on_disk - plan.on_host,
            "remote": plan.depth - plan.on_disk,
        }
        if plan.source != "device":
            pages[plan.source] += self.snapshot_pages
        # Uploads of what was read overlap the reading.
        return max(
            self.rates.upload.seconds(sum(pages.values()) * self.page_bytes),
            self.rates.read.seconds(pages["disk"] * self.page_bytes),
            self.rates.fetch.seconds(pages["remote"]),
        )

    def _seconds_saved(self, plan: ResumePlan) -> float:
        reading = self.read_seconds(plan)
        return (self.rates.prefill_seconds(plan.base, plan.depth) or 0.0) - _READ_DISCOUNT * reading
