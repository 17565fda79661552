"""Copies up: from the lower tiers to the device, as a pipeline that the step loop polls."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from concurrent.futures import Future

from kapitsa_jax.cache.keys import Key
from kapitsa_jax.cache.rates import Rates
from kapitsa_jax.interface.device import Capacity, Device, HostPage
from kapitsa_jax.interface.stats import Stats
from kapitsa_jax.store.files import Clock
from kapitsa_jax.tiers.disk import Disk, PageRef
from kapitsa_jax.tiers.remote import Remote

_MAX_STAGED = 4
_READ_AHEAD_BYTES = 512 << 20  # Keeps the disk busy through a long prefill step.
_DISK_SECONDS = 30.0  # A read that takes longer is given up, and its request recomputes.
_JOB_BYTES = 4 << 20  # Small pages are read several to a job.

type _Reads = list[tuple[int, Future[list[HostPage]]]]  # Each with its page count.


@dataclasses.dataclass(eq=False)
class _Chunk:
    """One transfer's worth of pages, all from one tier."""

    targets: Sequence[int]
    wanted: Sequence[PageRef]
    data: list[HostPage]
    reads: _Reads | None = None
    asked: float = math.inf  # When the reads began.
    staged: Future[object] | None = None

    @property
    def is_remote(self) -> bool:
        return bool(self.wanted and self.wanted[0].root)


@dataclasses.dataclass(frozen=True)
class Timeouts:
    """When a load stops waiting for the shared tier, so that its request recomputes."""

    deadline: float = math.inf
    silence: float = math.inf  # Seconds in which no read ends, its own or another load's.


@dataclasses.dataclass(eq=False)
class PageLoad:
    chunks: collections.deque[_Chunk]
    pinned: Key | None
    timeouts: Timeouts
    size: int  # Pages that it will have brought when it is done.
    placed: int = 0  # Pages that have arrived. They arrive in order.
    failed: bool = False  # The page after those could not be read.

    @property
    def done(self) -> bool:
        return not self.chunks

    @property
    def unread(self) -> int:
        """Its last pages, from the first that is not in memory yet. Only for stored pages."""
        read = self.placed
        for chunk in self.chunks:
            if chunk.staged:
                read += len(chunk.targets)
                continue
            if chunk.reads is None:
                break
            for count, future in chunk.reads:
                if not future.done():
                    return self.size - read
                read += count
        return self.size - read


def pages_between_polls(capacity: Capacity) -> int:
    """How many a load can read between two polls, and keep its pace."""
    # A staging buffer is free again only after the step that its `place` is queued behind.
    staged = _MAX_STAGED // 2 * capacity.transfer_pages
    return max(min(staged, _READ_AHEAD_BYTES // 4 // capacity.page_bytes), 1)


class Loader:
    def __init__(
        self,
        device: Device,
        disk: Disk | None,
        remote: Remote | None,
        rates: Rates,
        clock: Clock,
        stats: Stats,
    ) -> None:
        self._device = device
        self._disk = disk
        self._remote = remote
        self._rates = rates
        self._clock = clock
        self._stats = stats
        self._page_bytes = device.capacity.page_bytes
        self._loads: list[PageLoad] = []
        self._staged = 0
        self._reading = 0  # Pages read or being read, and not yet placed.
        self._abandoned: list[Future[object]] = []  # They hold device memory until they end.

    @property
    def busy(self) -> bool:
        return bool(self._loads or self._abandoned)

    def start(
        self,
        sources: Sequence[HostPage | PageRef],
        targets: Sequence[int],
        timeouts: Timeouts,
        backwards: bool,
    ) -> PageLoad:
        """Starts filling `targets`, which the caller keeps until it is done or abandoned."""
        chunks: collections.deque[_Chunk] = collections.deque()
        pairs = list(zip(sources, targets, strict=True))[:: -1 if backwards else 1]
        for _, run in itertools.groupby(pairs, lambda pair: getattr(pair[0], "root", None)):
            for batch in itertools.batched(run, self._device.capacity.transfer_pages):
                wanted = [source for source, _ in batch if isinstance(source, PageRef)]
                data = [source for source, _ in batch if not isinstance(source, PageRef)]
                chunks.append(_Chunk([target for _, target in batch], wanted, data))
        on_disk = (
            each for each in reversed(sources) if isinstance(each, PageRef) and not each.root
        )
        last = next((each.key for each in on_disk), None)
        load = PageLoad(chunks, last, timeouts, len(targets))
        if self._disk and last:
            self._disk.pin(last)
        self._loads.append(load)
        self._advance(load)
        return load

    def abandon(self, load: PageLoad) -> None:
        """Nothing more is placed after this."""
        if load in self._loads:
            self._discard(load, keep=0)
            self._retire(load)

    def shorten(self, load: PageLoad, pages: int) -> None:
        """Gives up a load's last pages, which have been `unread` since the last poll."""
        size = load.size - pages
        while load.size > size:
            chunk = load.chunks[-1]
            assert not chunk.staged
            if (kept := len(chunk.targets) - (load.size - size)) <= 0:
                self._discard(load, keep=len(load.chunks) - 1)
                continue
            if chunk.reads is not None:
                self._reading -= load.size - size
                chunk.reads = _first_reads(chunk.reads, kept)
            chunk.targets, chunk.wanted, load.size = chunk.targets[:kept], chunk.wanted[:kept], size

    def poll(self) -> None:
        if self._abandoned:
            self._abandoned = [future for future in self._abandoned if not future.done()]
        for load in list(self._loads):
            self._place(load)
            self._advance(load)
            if load.done:
                self._retire(load)

    def _place(self, load: PageLoad) -> None:
        while load.chunks and (staged := load.chunks[0].staged) and staged.done():
            chunk = load.chunks.popleft()
            self._device.place(staged.result(), chunk.targets)
            load.placed += len(chunk.targets)
            self._staged -= 1
            self._reading -= len(chunk.wanted)

    def _advance(self, load: PageLoad) -> None:
        for chunk in load.chunks:
            if chunk.wanted and chunk.reads is None:
                if self._reading * self._page_bytes >= _READ_AHEAD_BYTES:
                    break
                self._read(chunk)
        # In order only: a later chunk must never hold the room that an earlier one needs.
        for index, chunk in enumerate(load.chunks):
            if chunk.staged:
                continue
            if self._staged + len(self._abandoned) >= _MAX_STAGED:
                return
            if not self._collect(chunk) and not self._gives_up(load, chunk):
                return
            if len(chunk.data) < len(chunk.targets):
                self._fail(load, index)
                return
            self._stage(chunk)

    def _read(self, chunk: _Chunk) -> None:
        size = 1 if chunk.is_remote else max(_JOB_BYTES // self._page_bytes, 1)
        tier, jobs = self._tier(chunk), itertools.batched(chunk.wanted, size)
        chunk.reads = [(len(job), tier.read(job)) for job in jobs]
        chunk.asked = self._clock.monotonic()
        self._reading += len(chunk.wanted)

    def _tier(self, chunk: _Chunk) -> Disk | Remote:
        tier = self._remote if chunk.is_remote else self._disk
        assert tier is not None
        return tier

    def _gives_up(self, load: PageLoad, chunk: _Chunk) -> bool:
        if not (self._remote and chunk.is_remote):
            return self._clock.monotonic() > chunk.asked + _DISK_SECONDS
        heard = max(chunk.asked, self._remote.last_read)
        if self._clock.monotonic() < min(heard + load.timeouts.silence, load.timeouts.deadline):
            return False
        self._remote.give_up()
        return True

    def _collect(self, chunk: _Chunk) -> bool:
        """Whether the chunk's data is in memory, as far as it is sound."""
        if chunk.reads is None:
            return not chunk.wanted
        if not all(future.done() for _, future in chunk.reads):
            return False
        for count, future in chunk.reads:
            pages = future.result()[:count]
            chunk.data += pages
            self._stats.bytes_read += 0 if chunk.is_remote else len(pages) * self._page_bytes
            if len(pages) < count:
                break
        chunk.reads = []
        return True

    def _stage(self, chunk: _Chunk) -> None:
        size, start = len(chunk.data) * self._page_bytes, self._clock.monotonic()
        chunk.staged = self._device.stage(chunk.data)
        chunk.staged.add_done_callback(
            lambda _: self._rates.upload.add(size, start, self._clock.monotonic())
        )
        self._staged += 1

    def _fail(self, load: PageLoad, index: int) -> None:
        """Ends a load with the sound pages of one of its chunks."""
        chunk = load.chunks[index]
        self._tier(chunk).report(chunk.wanted[len(chunk.data)])
        load.failed = True
        self._discard(load, keep=index + bool(chunk.data))
        if chunk.data:
            load.size -= len(chunk.targets) - len(chunk.data)
            chunk.targets = chunk.targets[: len(chunk.data)]
            self._stage(chunk)

    def _discard(self, load: PageLoad, keep: int) -> None:
        while len(load.chunks) > keep:
            chunk = load.chunks.pop()
            load.size -= len(chunk.targets)
            if chunk.reads is not None:
                self._reading -= len(chunk.wanted)
                for _, future in chunk.reads:
                    future.cancel()
            if chunk.staged:
                self._staged -= 1
                self._abandoned.append(chunk.staged)

    def _retire(self, load: PageLoad) -> None:
        self._loads.remove(load)
        if self._disk and load.pinned:
            self._disk.unpin(load.pinned)


def _first_reads(reads: _Reads, pages: int) -> _Reads:
    """Those of the first so many pages. The others are cancelled."""
    kept = []
    for count, future in reads:
        if pages > 0:
            kept.append((min(count, pages), future))
        else:
            future.cancel()
        pages -= count
    return kept
