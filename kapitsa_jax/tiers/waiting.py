"""What a queued request may wait for, and how long. A write to a lower tier is never a reason."""

import math

from kapitsa_jax.cache.index import ResumePlan
from kapitsa_jax.cache.nodes import Checkpoint
from kapitsa_jax.store.files import Clock
from kapitsa_jax.tiers.block_table import Lookup
from kapitsa_jax.tiers.loader import Timeouts
from kapitsa_jax.tiers.stack import TierStack

# What the bucket may cost a request, as shares of the time that recomputing would take.
_WAIT_SHARE = 0.1  # Waiting for a lookup.
_READ_SHARE = 1.5  # Reading from it.
_MOST_LOOKUP_SECONDS = 1.0  # To hear what the bucket has, or what other processes wrote to disk.
_FASTEST_FETCH = 2e9  # Bytes a second. If a read would not pay even then, nothing is looked up.
_MOST_DEFERRAL_SECONDS = 10.0
_RETRY_SECONDS = 0.2  # Before a deferred request is considered again.


class WaitPolicy:
    def __init__(self, tiers: TierStack, clock: Clock) -> None:
        self._tiers = tiers
        self._index = tiers.index
        self._rates = tiers.rates
        self._clock = clock

    def start_lookups(self, lookup: Lookup, resident: int) -> None:
        """Asks whether other processes or replicas have saved more of a prompt, if that can pay."""
        index, disk, remote = self._index, self._tiers.disk, self._tiers.remote
        if remote:
            remote.forget_old()
        if index.reading == "never" or resident == lookup.limit:
            return
        if disk and self._disk_may_pay(self._at_stake(resident, lookup.limit)):
            disk.look()
        # A lookup puts hashes of the prompt into the bucket's log, where guesses can be tested.
        if remote is None or lookup.request.background or lookup.request.memory_only:
            return
        local = (tree for tier, tree in index.trees.items() if tier != "remote")
        keys, limit = lookup.prefix.keys, lookup.limit
        floor = max(next(index.depths(tree, keys, limit), 0) for tree in local)
        pages = limit - floor + index.snapshot_pages
        quickest = min(self._rates.fetch.seconds(pages), pages * index.page_bytes / _FASTEST_FETCH)
        if floor < limit and quickest < self._at_stake(floor, limit):
            remote.look(lookup.prefix, floor, limit)

    def awaits_lookups(self, lookup: Lookup, plan: ResumePlan) -> bool:
        """Whether an answer that is on its way may give a prompt a quicker start than its plan."""
        disk, remote, limit = self._tiers.disk, self._tiers.remote, lookup.limit
        if plan.depth == limit:
            return False
        at_stake = self._at_stake(plan.depth, limit)
        waited = self._clock.monotonic() - lookup.arrived
        looking = disk and disk.looking and self._disk_may_pay(at_stake)
        if looking and waited < min(at_stake, _MOST_LOOKUP_SECONDS):
            return True
        always = self._index.reading == "always"
        patience = math.inf if always else min(_WAIT_SHARE * at_stake, _MOST_LOOKUP_SECONDS)
        return remote is not None and remote.will_answer(lookup.prefix.keys[limit - 1], patience)

    def timeouts(self, plan: ResumePlan, pages: int) -> Timeouts:
        if (remote := self._tiers.remote) is None:
            return Timeouts()
        at_stake = self._at_stake(plan.base, plan.depth)
        silence = _WAIT_SHARE * at_stake + remote.usual_silence(pages)
        return Timeouts(self._clock.monotonic() + _READ_SHARE * at_stake, silence)

    def defers(self, lookup: Lookup, plan: ResumePlan, pages: int, running: int) -> bool:
        """Whether a request should leave the device to conversations that are about to go on.

        When more conversations are live than fit, each one let in evicts another that must be
        recomputed, which stalls all that run. So a request that has to bring its own state waits
        as long as it would stall them together, and conversations that are resident pass it.
        """
        device, now = self._tiers.device, self._clock.monotonic()
        resumed = device.tree.find(lookup.prefix.keys, plan.depth)
        own = resumed and resumed.checkpoint and not resumed.checkpoint.children
        if own or lookup.reuse is not None:
            return False
        waited = 0.0 if lookup.deferred_since is None else now - lookup.deferred_since
        for victim, freed in device.next_victims(pages):
            patience = min(self._recompute_seconds(victim, freed) * running, _MOST_DEFERRAL_SECONDS)
            if waited < patience and self._expected_in(victim) < patience:
                lookup.deferred_since = now - waited
                lookup.deferred_until = now + min(_RETRY_SECONDS, patience - waited)
                return True
        return False

    def _disk_may_pay(self, at_stake: float) -> bool:
        """Whatever the disk has of a prompt, resuming from there reads a snapshot."""
        index = self._index
        return self._rates.read.seconds(index.snapshot_pages * index.page_bytes) < at_stake

    def _expected_in(self, checkpoint: Checkpoint[int]) -> float:
        if checkpoint.key in self._tiers.awaited:
            return 0.0
        if checkpoint.intermediate:
            return math.inf
        idle = max(self._clock.time() - checkpoint.usage.used, 0.0)
        # Only by evidence.
        return self._tiers.returns.wait(idle, checkpoint.usage.turns > 0, least=math.inf)

    def _recompute_seconds(self, victim: Checkpoint[int], freed: int) -> float:
        """What evicting a checkpoint costs the device when its conversation comes back."""
        index, blocks = self._index, freed - len(victim.snapshot)
        seconds = self._rates.prefill_seconds(victim.depth - blocks, victim.depth) or 0.0
        quick_disk = self._rates.read.seconds(freed * index.page_bytes) < seconds
        saved = [index.host, index.disk if quick_disk or index.reading == "always" else None]
        return 0.0 if any(tree and tree.has(victim) for tree in saved) else seconds

    def _at_stake(self, start: int, end: int) -> float:
        """The seconds that a read of the blocks between two depths would save, at most."""
        seconds = self._rates.prefill_seconds(start, end)
        return math.inf if seconds is None or self._index.reading == "always" else seconds
