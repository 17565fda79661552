"""Decides which sequences run, and which wait."""

import bisect
import itertools
import operator

from kapitsa_jax.cache.index import ResumePlan
from kapitsa_jax.cache.keys import BLOCK_TOKENS, common_depth, salt_tenant
from kapitsa_jax.engine.admission import Admission
from kapitsa_jax.engine.fairness import Shares
from kapitsa_jax.engine.grammar import Constraint
from kapitsa_jax.engine.reply_limits import ReplyLimits
from kapitsa_jax.engine.sequence import Allocation, Sequence, resume_limit
from kapitsa_jax.interface.device import Device
from kapitsa_jax.interface.requests import Request
from kapitsa_jax.interface.stats import Stats
from kapitsa_jax.store.files import Clock
from kapitsa_jax.tiers.manager import CacheManager

# A sequence that has waited this long may take another's slot. The shares are reviewed as often.
_PATIENCE_SECONDS = 0.25
_MOST_TAKING_TURNS = 16

_RANK = operator.attrgetter("rank")


class Scheduler:
    def __init__(self, device: Device, cache: CacheManager, clock: Clock, stats: Stats) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.waiting: list[Sequence] = []  # Both lists are sorted by rank.
        self.running: list[Sequence] = []
        self.may_admit = False  # Something has changed that may let a waiting sequence in.
        self._capacity = device.capacity
        self._cache = cache
        self._clock = clock
        self._stats = stats
        self._admission = Admission(device, cache)
        self._arrivals = itertools.count()
        self._on_hold = False  # A waiting sequence waits for a lookup, or for some time to pass.
        self._order: list[Sequence] | None = None  # The order of admission; None after any change.
        self._review_at = 0.0

    @property
    def free_slots(self) -> int:
        return self._admission.slots.free

    @property
    def admission_is_due(self) -> bool:
        return bool(self.waiting) and (self.may_admit or self._on_hold or self._review_is_due())

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        length = len(request.prompt)
        unscored = length if request.score_from is None else request.score_from
        sequence = self.sequences[request.id] = Sequence(
            request=request,
            rank=(request.background, next(self._arrivals)),
            tenant=salt_tenant(request.salt),
            group=request.id if request.group is None else request.group,
            lookup=self._cache.begin(request, resume_limit(length, unscored)),
            length=length,
            max_tokens=min(request.max_tokens, self._capacity.max_context - length),
            unscored=unscored,
            limits=ReplyLimits(request, self._capacity.vocab_size),
            constraint=constraint,
        )
        self._enqueue(sequence)

    def pause(self, sequence: Sequence) -> None:
        """Takes a sequence's slot and pages. It will replay what it has generated."""
        self._stats.pauses += 1
        if sequence.suspension:
            self._admission.release(sequence)
            self.may_admit = True
        else:
            self.requeue(sequence)

    def suspend(self, sequence: Sequence) -> bool:
        """Takes only a sequence's slot, so that it can go on where it was. False without room."""
        if sequence.is_deferred:
            return False
        # Background work must not keep pages, since it cannot go on while real work waits for them.
        if sequence.request.background or not self._admission.suspend(sequence):
            return False
        self._stats.suspensions += 1
        self.running.remove(sequence)
        self._enqueue(sequence)
        return True

    def make_room(self) -> None:
        """Frees pages by pausing one sequence: a suspended one if there is any."""
        self.pause((self._suspended() or [Shares(self.running).heaviest()])[-1])

    def background_victim(self) -> Sequence | None:
        """The next background sequence that must give way to real work."""
        if self._has_real_work() and self.running and self.running[-1].request.background:
            return self.running[-1]
        return None

    def requeue(self, sequence: Sequence) -> None:
        self._admission.release(sequence)
        self.running.remove(sequence)
        self._enqueue(sequence)

    def finish(self, sequence: Sequence) -> None:
        (self.running if sequence.allocation else self.waiting).remove(sequence)
        self._admission.release(sequence)
        self._cache.end(sequence.lookup)
        sequence.finished = True
        del self.sequences[sequence.request.id]
        self.may_admit, self._order = True, None

    def finish_loads(self) -> None:
        for sequence in list(self.running):
            allocation = sequence.allocation
            if allocation is None or allocation.table.load is None:
                continue
            if head := allocation.table.head:
                if head.has_met:
                    self.may_admit = True
                    self._admission.join_ends(allocation)
            elif allocation.table.load.done:
                self.may_admit = True
                if not self._admission.finish_load(sequence, allocation):
                    self.requeue(sequence)
        self._pace_heads()

    def admit(self) -> None:
        """Starts the waiting sequences that can run, in a fair order."""
        real_work = self._has_real_work()
        self.may_admit = self._on_hold = False
        now = self._clock.monotonic()
        if review := self._review_is_due():
            self._review_at = now + _PATIENCE_SECONDS
        elif not self.free_slots:
            return
        shares, blocked = Shares(self.running) if review else None, False
        if self._order is None:
            self._order = Shares(self.running).order(self.waiting)
        for sequence in self._order:
            if not (self.free_slots or shares) or (real_work and sequence.request.background):
                break
            overdue = now - sequence.since >= _PATIENCE_SECONDS and not sequence.request.background
            claim = shares if overdue else None
            # Later requests must not starve one that lacks pages. Suspended ones need none.
            if blocked and not sequence.suspension:
                continue
            if not (self.free_slots or (claim and self._victim(sequence, claim, now))):
                continue
            if self._is_ready(sequence, now):
                blocked |= not self._start(sequence, claim, now)
                shares = shares and Shares(self.running)
        self._pace_heads()

    def _pace_heads(self) -> None:
        """Says how much of its prefix each loading sequence may compute in this step."""
        for sequence in self.running:
            if (allocation := sequence.allocation) and (head := allocation.table.head):
                idle = all(each.is_loading for each in self.running)
                allocation.head_blocks = head.next_blocks(idle, bool(sequence.in_flight))

    def _has_real_work(self) -> bool:
        return not all(s.request.background for s in self.waiting[:1] + self.running[:1])

    def _enqueue(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=_RANK)
        sequence.since = self._clock.monotonic()
        self.may_admit, self._order = True, None

    def _review_is_due(self) -> bool:
        return self._clock.monotonic() >= self._review_at

    def _is_ready(self, sequence: Sequence, now: float) -> bool:
        """Whether a waiting sequence can start now, rather than wait for cached state."""
        if sequence.in_flight or _is_following(sequence):
            return False
        if sequence.suspension:
            return True
        lookup, running = sequence.lookup, len(self.running)
        if not (running and now < lookup.deferred_until):
            plan = self._cache.plan(lookup, sequence.blocks)
            if self._follow(sequence, plan):
                return False
            if not self._cache.should_wait(lookup, plan, sequence.blocks, running):
                return True
        self._on_hold = True
        return False

    def _start(self, sequence: Sequence, claim: Shares | None, now: float) -> bool:
        """Gives a sequence a slot and pages. With `claim`, it may preempt larger shares."""
        victim = self._victim(sequence, claim, now) if claim and not self.free_slots else None
        if victim and victim.is_deferred:
            self._review_at = now  # Looks again at each step, until its row has been sampled.
            return False
        if claim and victim and not self.suspend(victim) and claim.over_share(sequence):
            self.pause(victim)
        if not self.free_slots:
            return False
        if sequence.suspension:
            self._admission.resume(sequence)
        # Taking or freeing pages changes what is cached, so each try has its own plan.
        while not sequence.allocation:
            if self._admit(sequence):
                break
            if not (claim and (victim := Shares(self.running).over_share(sequence))):
                return False
            self.pause([victim, *(s for s in self._suspended() if s.group == victim.group)][-1])
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=_RANK)
        sequence.since, self._order = now, None
        return True

    def _admit(self, sequence: Sequence) -> bool:
        plan = self._cache.plan(sequence.lookup, sequence.blocks)
        both_ends = None if self.running else self._cache.plan_both_ends(sequence.lookup, plan)
        return any(self._admission.admit(sequence, each) for each in (both_ends, plan) if each)

    def _victim(self, sequence: Sequence, shares: Shares, now: float) -> Sequence | None:
        if victim := shares.over_share(sequence):
            return victim
        victim = shares.out_of_turn(sequence, now)
        # Suspended sequences hold pages, so their number is limited.
        if victim and (sequence.suspension or self._admission.suspended < _MOST_TAKING_TURNS):
            return victim
        return None

    def _suspended(self) -> list[Sequence]:
        return [sequence for sequence in self.waiting if sequence.suspension]

    def _follow(self, sequence: Sequence, plan: ResumePlan) -> bool:
        """Has a sequence wait for a running one that is about to reach their common prefix."""
        lookup = sequence.lookup
        best: tuple[Allocation, int] | None = None
        for leader in self.running:
            allocation = leader.allocation
            if allocation is None or allocation.position >= leader.length:
                continue
            depth = min(common_depth(lookup.prefix, leader.lookup.prefix), lookup.limit)
            # If the leader is still loading, waiting for it saves reading the same pages twice.
            known = best[1] if best else plan.base if allocation.table.load else plan.depth
            if depth > known and depth * BLOCK_TOKENS > allocation.position:
                best = (allocation, depth)
        if best and (best[1] > best[0].table.plan.depth or best[0].table.head):
            best[0].table.checkpoints[best[1]] = True
        sequence.follows = best
        return best is not None


def _is_following(sequence: Sequence) -> bool:
    if sequence.follows is None:
        return False
    allocation, depth = sequence.follows
    return 0 <= allocation.position < depth * BLOCK_TOKENS
