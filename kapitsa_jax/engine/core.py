"""The engine: requests in, tokens out, over any `Device`. One thread makes all calls."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Literal

import numpy as np

from kapitsa_jax import interrupts
from kapitsa_jax.cache.eviction import ComputePerByte, Policy
from kapitsa_jax.cache.index import Reading, Tier
from kapitsa_jax.cache.outline import Outline
from kapitsa_jax.cache.return_times import ReturnTimes
from kapitsa_jax.engine.batcher import Batcher
from kapitsa_jax.engine.grammar import Compiler, Constraints
from kapitsa_jax.engine.scheduler import Scheduler
from kapitsa_jax.engine.sequence import StateLocation
from kapitsa_jax.errors import RequestError
from kapitsa_jax.interface.checks import check_request
from kapitsa_jax.interface.device import Device
from kapitsa_jax.interface.options import TierOptions
from kapitsa_jax.interface.requests import Output, Request, Tokens, new_id
from kapitsa_jax.interface.stats import Stats
from kapitsa_jax.store.files import Clock, FileSystem, LocalFiles
from kapitsa_jax.store.objects import Bucket
from kapitsa_jax.store.s3 import S3Bucket
from kapitsa_jax.tiers.environment import Environment
from kapitsa_jax.tiers.manager import CacheManager

_POLL_SECONDS = 0.0002  # While a request waits for a read or a mask.
# Starting a copy down takes a millisecond, which is free while the device computes. So an idle
# engine starts none for this long after a request has come or ended, as another often follows.
_GRACE_SECONDS = 0.005


class Engine:
    def __init__(
        self,
        device: Device,
        namespace: bytes,
        tiers: TierOptions,
        *,
        clock: Clock = time,
        files: FileSystem | None = None,
        executor: Callable[[int], Executor] = ThreadPoolExecutor,
        policy: Callable[[ReturnTimes], Policy] = ComputePerByte,
        bucket: Callable[[str], Bucket] = S3Bucket,
    ) -> None:
        self.device = device
        self.capacity = device.capacity
        self._tiers = tiers
        self._clock = clock
        self._stats = Stats()
        self._grace_until = -math.inf
        self._env = Environment(clock, files or LocalFiles(), executor, policy, bucket)
        self._constraints = Constraints(self.capacity.vocab_size)
        self._open(namespace)

    def _open(self, namespace: bytes) -> None:
        self.namespace = namespace
        self._cache = CacheManager(self.device, namespace, self._tiers, self._env, self._stats)
        self._scheduler = Scheduler(self.device, self._cache, self._clock, self._stats)
        self._batcher = Batcher(self._scheduler, self.device, self._cache, self._clock, self._stats)
        self.closed = False
        self.summary = self._cache.summary  # Lines for start-up, on the lower tiers.

    @property
    def busy(self) -> bool:
        """Whether some request is unfinished."""
        return bool(self._scheduler.sequences or self._constraints.compiling)

    @property
    def stats(self) -> Stats:
        """The live counters; `dataclasses.replace` makes a copy to compare with later."""
        stats = self._stats
        self._cache.update_gauges()
        stats.running = len(self._scheduler.running)
        stats.waiting = len(self._scheduler.waiting)
        return stats

    @property
    def reading(self) -> Reading:
        """When lower tiers are read: if "measured" rates say it pays, "always" or "never"."""
        return self._cache.reading

    @reading.setter
    def reading(self, reading: Reading) -> None:
        self._cache.reading = reading

    def outline(self, salt: str, prompt: Tokens | None = None) -> dict[Tier, Outline]:
        """What each tier holds of the salt's tenant. Marks the path of a request's `identity`."""
        return self._cache.outline(salt, np.empty(0, np.int32) if prompt is None else prompt)

    @property
    def drafts(self) -> int | None:
        """Tokens to draft a cycle, as far as the drafter and the load allow. None: adaptive."""
        return self._batcher.speculator.forced

    @drafts.setter
    def drafts(self, drafts: int | None) -> None:
        self._batcher.speculator.forced = drafts

    def use_grammars(self, compiler: Compiler) -> None:
        """Lets requests have a grammar. The compiler needs a tokenizer, which an engine lacks."""
        self._constraints.compiler = compiler

    def submit(self, request: Request) -> None:
        """Checks and queues a request, or raises RequestError."""
        check_request(request, self.capacity)
        self.enqueue(request)

    def enqueue(self, request: Request) -> None:
        """Queues a request that has passed `check_request` where it was built."""
        if self.closed:
            raise RequestError("the engine has shut down")
        if request.id in self._scheduler.sequences or request.id in self._constraints.compiling:
            raise RequestError(f"request {request.id} is already running")
        if request.grammar is None:
            self._scheduler.add(request)
        else:
            self._constraints.add(request, request.grammar)
        self._stats.requests += 1
        self._grace_until = self._clock.monotonic() + _GRACE_SECONDS

    def cancel(self, request_id: int) -> None:
        """Ends a request without further output. The prefill already done stays cached."""
        if sequence := self._scheduler.sequences.get(request_id):
            self._batcher.cancel(sequence)
        self._constraints.remove(request_id)

    def pause(self, request_id: int) -> None:
        """Pauses a running request as memory pressure would. Later steps resume it."""
        sequence = self._scheduler.sequences.get(request_id)
        if sequence and (sequence.allocation or sequence.suspension):
            self._scheduler.pause(sequence)

    def suspend(self, request_id: int) -> None:
        """Takes a running request's slot as a newcomer would. Later steps resume it."""
        sequence = self._scheduler.sequences.get(request_id)
        if sequence and sequence.allocation and not sequence.is_loading:
            self._batcher.suspend(sequence)

    def locate(self, request_id: int) -> StateLocation | None:
        """Where a request's state is on the device; None unless it is running there."""
        sequence = self._scheduler.sequences.get(request_id)
        allocation = sequence.allocation if sequence else None
        if allocation is None or allocation.table.load:
            return None
        return StateLocation(allocation.slot, allocation.position, tuple(allocation.table.pages))

    def step(self) -> list[Output]:
        """Moves copies on, launches a step, then reads the one before. Waits only for that."""
        interrupts.deliver()  # Between steps, an exception leaves the engine whole.
        if self.closed:
            return []
        in_grace = self._clock.monotonic() < self._grace_until
        self._cache.poll(gives_way=in_grace and not self._scheduler.running)
        outputs = self._constraints.failures()
        for failure in outputs:
            self.cancel(failure.request)
        for request, constraint in self._constraints.take_compiled():
            self._scheduler.add(request, constraint)
        outputs += self._batcher.step()
        for output in outputs:
            if output.is_last:
                self._constraints.remove(output.request)
                self._grace_until = self._clock.monotonic() + _GRACE_SECONDS
        if not self.busy:
            self._check_idle()
        return outputs

    def timeout(self) -> float | None:
        """How long the caller may sleep before the next `step`; None if nothing is to be done."""
        if self.closed:
            return None
        if self._batcher.has_work:
            return 0.0
        return _POLL_SECONDS if self.busy else self._cache.timeout()

    def run(self, requests: Iterable[Request]) -> dict[int, list[Output]]:
        """Submits requests and steps until none is left. Gives the outputs by request id."""
        outputs: dict[int, list[Output]] = {}
        for request in requests:
            self.submit(request)
            outputs[request.id] = []
        while self.busy:
            for output in self.step():
                outputs.setdefault(output.request, []).append(output)
            if self.busy and (pause := self.timeout()):
                self._clock.sleep(pause)
        return outputs

    def export(self, prompt: Tokens, memory_only: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Prefills a prompt on an idle engine. Gives its pages and its last checkpoint's."""
        self.submit(request := Request(new_id(), prompt, 0, memory_only=memory_only))
        try:
            while not (held := self.locate(request.id)) or held.position < len(prompt):
                self.step()
                self._clock.sleep(self.timeout() or 0)
            return self._cache.export(prompt, held.pages)
        finally:
            self.cancel(request.id)

    def holds(self, prompt: Tokens) -> bool:
        """Whether the device can resume at the end of a prompt's whole blocks."""
        return self._cache.holds(prompt)

    def adopt(
        self, prompt: Tokens, blocks: np.ndarray, snapshot: np.ndarray, memory_only: bool = False
    ) -> None:
        """Caches what `export` gave in this namespace, for a prompt of whole blocks."""
        self._cache.adopt(prompt, blocks, snapshot, memory_only)

    def trim(self, checkpoints: int) -> None:
        """Evicts from the device until about so many checkpoints are left."""
        self._cache.trim(checkpoints)

    def flush(self) -> None:
        """Blocks until all that is worth keeping has been written, whatever the write budget."""
        self._cache.flush()

    def drop(self, tier: Literal["device", "host"]) -> None:
        """Blocks until a tier's contents are copied down, then evicts all that no request holds."""
        self._cache.drop(tier)

    def clear(self) -> None:
        """Evicts all that no request holds from the device and the host, and saves none of it."""
        self._cache.clear()

    def erase(self, tenant: str) -> Future[bool]:
        """Removes a tenant from every tier but the bucket. Cancel its requests first.

        Later steps give the result: whether its files are gone too.
        """
        assert all(sequence.tenant != tenant for sequence in self._scheduler.sequences.values())
        self._batcher.erase_images(tenant)
        return self._cache.erase(tenant)

    def close(self, save: bool = True) -> None:
        """Cancels what is running, and saves, most valuable first, within `shutdown_seconds`."""
        if self.closed:
            return
        self.closed = True
        deadline = self._clock.monotonic() + (self._tiers.shutdown_seconds if save else 0)
        for request_id in list(self._scheduler.sequences):
            self.cancel(request_id)
        self._constraints.clear()
        self._cache.close(deadline)

    def reopen(self, namespace: bytes) -> None:
        """After `close`, serves again with nothing in memory, as the device's weights changed."""
        assert self.closed
        settings = self.reading, self.drafts
        self._open(namespace)
        self.reading, self.drafts = settings

    def _check_idle(self) -> None:
        leaked = {**self._cache.leaks(), "slots": self.capacity.slots - self._scheduler.free_slots}
        if any(leaked.values()):
            raise AssertionError(f"the idle engine cannot account for {leaked}")
