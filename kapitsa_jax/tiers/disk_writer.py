"""Every change to the cache folder: writes, eviction, expiry and recovery."""

import collections
import contextlib
import dataclasses
import errno
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from kapitsa_jax.cache.keys import Key
from kapitsa_jax.cache.tree import exclusive_blocks
from kapitsa_jax.interface.stats import Stats
from kapitsa_jax.store import format
from kapitsa_jax.store.files import Buffer, Clock
from kapitsa_jax.store.folder import RESPONSES_SHARE, FolderRecord
from kapitsa_jax.store.folder_limits import DEFAULT_AGE, DEFAULT_SIZE, FolderLimits, in_force
from kapitsa_jax.store.format import Entry, Kind
from kapitsa_jax.store.namespace_directory import NamespaceDirectory
from kapitsa_jax.store.write_budget import WriteBudget
from kapitsa_jax.tiers.catalog import Catalog, Stored, entry_key

_LOCK_SECONDS = 2.0
_ERASE_SECONDS = 30.0  # To get the lock.
_WARNING_SECONDS = 600.0
_MARK_TRIES = 5
_JUMP_SECONDS = 1.0  # A smaller change between the two clocks is noise.
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Write:
    entry: Entry
    tokens: bytes
    blocks: Mapping[Key, Buffer]  # Those that were not on disk when the write was queued.
    snapshot: Sequence[Buffer]
    used: float
    final_depth: int  # Where the save that this write is part of will end.
    exempt: bool  # The write budget does not apply.


class DiskWriter:
    """Its methods run on one thread, and never raise OSError. Other threads use its fields."""

    def __init__(
        self,
        catalog: Catalog,
        directory: NamespaceDirectory,
        given: FolderLimits,
        clock: Clock,
        stats: Stats,
    ) -> None:
        self.pins: collections.Counter[Key] = collections.Counter()  # Last blocks being read.
        # Files that were found bad without the lock: their kind, their block and which page.
        self.suspects: collections.deque[tuple[Kind, Key, int]] = collections.deque()
        self._quota, self._max_age, daily_writes = in_force(given, FolderLimits())
        self.limit = int(self._quota)  # Less than the quota if the disk is nearly full.
        self.budget = WriteBudget(daily_writes)
        self.stats = stats
        self.stopping = False
        self._catalog = catalog
        self._folder = catalog.folder
        self._directory = directory
        self._given = self._remembered = given
        self._clock = clock
        self._clock_offset = clock.time() - clock.monotonic()
        self._seen: bytes | None = None  # The stamp that the catalog is up to date with.
        self._warned: float | None = None

    def is_current(self) -> bool:
        """Whether no other process has changed the folder. Any thread may call it."""
        try:
            return self._knows(self._folder.stamp())
        except OSError:
            return True

    def refresh(self) -> None:
        with contextlib.suppress(OSError):
            self._catch_up()
        self._publish()

    def maintain(self, patient: bool = False) -> None:
        """Removes what is damaged, what has expired and what no longer fits."""
        with contextlib.suppress(OSError), self._changing(_LOCK_SECONDS * patient):
            self._expire()
            self._trim()

    def touch(
        self, keys: Sequence[Key], depth: int, hinted: Collection[int], now: float, hit: bool
    ) -> None:
        for checkpoint in self._catalog.tree.use(keys, depth, hinted, now, hit):
            try:
                self._directory.touch(entry_key(checkpoint), now)
            except FileNotFoundError:
                self.suspects.append((Kind.ENTRY, checkpoint.key, 0))
            except OSError:
                pass  # It will only look older after a restart.

    def erase(self, tag: bytes) -> bool:
        """Removes a tenant's entries in every namespace. False if some may be left."""
        tree = self._catalog.tree
        try:
            with self._changing(_ERASE_SECONDS):
                for checkpoint in list(tree.tenants.get(tag, ())):
                    self._catalog.delete(checkpoint)
        except OSError:
            return False
        tree.forget_evictions(tag)
        return True

    def write(self, write: Write) -> bool:
        """Stores an entry with its new files, or counts it as skipped."""
        try:
            with self._changing(_LOCK_SECONDS) as marked:
                if not marked:
                    self._warn("its lock file cannot be written")
                    self._trim()
                elif self._write(write):
                    return True
        except OSError as error:
            if write.exempt or not self.stopping:  # Or else it was only a write in the background.
                self._warn(": ".join(filter(None, (error.filename, error.strerror or str(error)))))
            self.maintain()  # Removes the files of the failed write.
        self.stats.skipped_writes += 1
        return False

    def _write(self, write: Write) -> bool:
        self._trim()  # First, since it may remove blocks that the write would build on.
        entry, tree = write.entry, self._catalog.tree
        keys = [entry.block(index) for index in range(entry.depth)]
        stored = tree.match(keys, entry.depth)
        there = tree.checkpoints.get(keys[-1])
        if stored == entry.depth and (not entry.has_snapshot or (there and there.snapshot)):
            return True  # Another process was quicker.
        if not all(key in write.blocks for key in keys[stored:]):
            return False  # Earlier blocks have been evicted since it was queued.
        pages = len(write.snapshot)
        size = format.write_bytes(entry.depth, entry.depth - stored, pages, entry.page_bytes)
        if not write.exempt and size > self.budget.left(self._clock.time()):
            return False  # Another process has spent it.
        if not self._make_room_for(write, size, keys[stored - 1] if stored else None):
            self._warn("there is no room")
            return False
        self._spend(size, write.exempt)
        self._directory.create()
        for key in keys[stored:]:
            self._write_file(Kind.BLOCK, key, [write.blocks[key]])
        if entry.has_snapshot:
            self._write_file(Kind.SNAPSHOT, entry.key, write.snapshot)
        # The entry comes last, so that whoever sees it finds its files.
        self._write_file(Kind.ENTRY, entry.key, format.encode_entry(entry, write.tokens))
        self._directory.touch(entry.key, write.used)
        parent = self._catalog.add(self._directory, entry, write.used).parent
        if parent and not parent.snapshot:
            self._catalog.delete(parent)  # It only kept blocks, which the new entry now does.
        return True

    def _write_file(self, kind: Kind, key: Key, parts: Sequence[Buffer]) -> None:
        self._check_stopping()
        self._directory.write(kind, key, parts)
        self.stats.bytes_written += sum(map(len, parts))

    def _check_stopping(self) -> None:
        if self.stopping:
            raise OSError(errno.ETIMEDOUT, "the time to shut down has run out")

    def _recall(self, writable: bool) -> None:
        """Takes in the folder's record, and adds the limits that this process was given."""
        record = self._folder.record()
        known = record or FolderRecord(self._remembered.over(FolderLimits(age=self._evident_age())))
        limits = known.limits
        # The first release records no limit, so what a folder holds is a sign of it too.
        if self._catalog.bytes > max(limits.size or 0, DEFAULT_SIZE):
            limits = dataclasses.replace(limits, size=self._catalog.bytes)
        self._quota, self._max_age, daily_writes = in_force(self._given, limits)
        self._quota *= 1 - RESPONSES_SHARE * self._folder.has_responses()
        self._recall_budget(WriteBudget(daily_writes, known.spent, known.time))
        self._remembered = self._given.over(limits)
        if writable and record != self._record():
            with contextlib.suppress(OSError):  # A full disk must not prevent deleting.
                self._folder.remember(self._record())

    def _recall_budget(self, recorded: WriteBudget) -> None:
        """Takes the emptier of the folder's and ours: a lost record or a clock refills neither."""
        now, jump = self._clock.time(), 0.0
        if abs((offset := now - self._clock.monotonic()) - self._clock_offset) > _JUMP_SECONDS:
            jump, self._clock_offset = offset - self._clock_offset, offset
        own = WriteBudget(recorded.daily_bytes, self.budget.spent, self.budget.time + jump)
        self.budget = min(recorded.at(now), own.at(now), key=lambda budget: budget.left(now))

    def _evident_age(self) -> float | None:
        """How long entries were kept while the folder was in use, if over the default."""
        used = [checkpoint.usage.used for checkpoint in self._catalog.tree.checkpoints.values()]
        span = min(max(used), self._clock.time()) - min(used) if used else 0.0
        return span if span > DEFAULT_AGE else None

    def _spend(self, size: int, exempt: bool) -> None:
        """Comes before the write, so that a crash cannot hide it."""
        if not exempt:
            self.budget = self.budget.spend(size, self._clock.time())
            self._folder.remember(self._record())

    def _record(self) -> FolderRecord:
        return FolderRecord(self._remembered, self.budget.spent, self.budget.time)

    def _trim(self) -> None:
        before = self._catalog.bytes
        self._make_room(0, lambda checkpoint: True)
        if not (removed := (before - self._catalog.bytes) / 2**30):
            return
        if before > self._quota:
            text = "Removed %.3g GiB from the disk cache in %s, to fit its limit of %.3g GiB"
            _log.warning(text, removed, self._folder.path, self._quota / 2**30)
        else:
            self._warn(f"the disk is nearly full, and {removed:.3g} GiB were given back")

    def _make_room_for(self, write: Write, size: int, base: Key | None) -> bool:
        """`base` is the last of the write's blocks that is on disk."""
        entry, depth = write.entry, write.final_depth
        whole = format.write_bytes(depth, depth, entry.snapshot_pages, entry.page_bytes)
        if whole > self.limit:
            return False

        def may_go(checkpoint: Stored) -> bool:
            if any(block.key == base for block in exclusive_blocks(checkpoint)):
                return False
            # What was used since stays, but a date in the future only means a clock was set back.
            newer = write.used < checkpoint.usage.used <= self._clock.time() + 1
            return checkpoint.intermediate or checkpoint.usage.partial or not newer

        return self._make_room(size, may_go)

    def _measure(self) -> int:
        self.limit = self._folder.limit(int(self._quota), self._catalog.bytes)
        return self.limit

    def _make_room(self, needed: int, may_go: Callable[[Stored], bool]) -> bool:
        limit = self._measure()
        while self._catalog.bytes + needed > limit:
            victims = self._catalog.tree.victims(self._clock.time())
            victim = next((v for v in victims if may_go(v) and not self._is_pinned(v)), None)
            if victim is None:
                return False
            self._evict(victim)
        return True

    def _expire(self) -> None:
        oldest = self._clock.time() - self._max_age
        checkpoints = self._catalog.tree.checkpoints.values()
        for checkpoint in [c for c in checkpoints if c.usage.used < oldest]:
            if not self._is_pinned(checkpoint):
                self._evict(checkpoint, unless_after=oldest)

    def _evict(self, checkpoint: Stored, unless_after: float = 0.0) -> None:
        """Evicts an entry, unless it turns out that another process has used it since."""
        with contextlib.suppress(FileNotFoundError):
            used = checkpoint.block.page.directory.used(entry_key(checkpoint))
            if used > max(checkpoint.usage.used + 1e-3, unless_after):
                self._catalog.tree.touch(checkpoint, used)
                return
        self._catalog.delete(checkpoint)
        self.stats.disk_evictions += 1

    def _is_pinned(self, checkpoint: Stored) -> bool:
        pins = self.pins
        return bool(pins) and (
            checkpoint.key in pins
            or any(block.key in pins for block in exclusive_blocks(checkpoint))
        )

    @contextlib.contextmanager
    def _changing(self, patience: float) -> Iterator[bool]:
        """Locks and recovers the folder. Yields whether others will notice a change."""
        self._check_stopping()
        try:
            with self._folder.locked(patience):
                stamp = self._catch_up(locked=True)
                if not self._folder.is_clean(stamp, self._catalog.bytes):
                    self._catalog.untidy = True
                marked, before = self._folder.try_mark(), self._catalog.bytes
                if self._catalog.untidy:
                    self._catalog.sweep()
                self._recall(marked)
                while self.suspects:
                    kind, key, page = self.suspects[0]
                    if self._catalog.is_bad(kind, key, page):
                        self._catalog.drop(kind, key)
                    self.suspects.popleft()
                yield marked
                # Others would build on deleted blocks if neither stamp were written.
                tries = 1 if marked or self._catalog.bytes == before else _MARK_TRIES
                any(self._folder.try_mark(self._catalog.bytes) for _ in range(tries))
        except BlockingIOError:
            raise
        except OSError:
            self._catalog.untidy = True
            raise
        finally:
            self._publish()

    def _knows(self, stamp: bytes) -> bool:
        return stamp == self._seen or self._folder.is_ours(stamp)

    def _catch_up(self, locked: bool = False) -> bytes:
        stamp = self._folder.stamp()
        # A change that was cut short may have gone on after we last looked, under the same stamp.
        if locked and self._knows(stamp) and not self._folder.is_clean(stamp, self._catalog.bytes):
            self._catalog.untidy = True
        # Without a stamp, nothing tells whether the folder has changed.
        if not stamp or not self._knows(stamp) or self._catalog.untidy:
            self._seen = None
            self._catalog.refresh(self._clock.monotonic())
            self._seen = stamp
        return stamp

    def _publish(self) -> None:
        self.stats.disk_bytes = self._catalog.bytes
        self.stats.damaged_files = self._catalog.damaged

    def _warn(self, reason: str) -> None:
        now = self._clock.monotonic()
        if self._warned is None or now - self._warned > _WARNING_SECONDS:
            self._warned = now
            _log.warning("Skipping writes to the disk cache in %s: %s", self._folder.path, reason)
