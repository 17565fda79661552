"""What the cache folder holds, over all namespaces, as a prefix tree."""

import dataclasses

from kapitsa_jax.cache.eviction import Policy
from kapitsa_jax.cache.keys import Key, Prefix, snapshot_key
from kapitsa_jax.cache.nodes import Block, Checkpoint, CheckpointUsage
from kapitsa_jax.cache.tree import Tree, dependents
from kapitsa_jax.store import format
from kapitsa_jax.store.files import aligned, is_lost
from kapitsa_jax.store.folder import Folder
from kapitsa_jax.store.format import Damaged, Entry, Kind
from kapitsa_jax.store.namespace_directory import NamespaceDirectory

_READ_TRIES, _READ_SECONDS = 5, 60.0  # An entry is given up only after both.
_MOST_UNREADABLE = 1 / 16  # Of the entries. If more fail, the fault is not theirs.


@dataclasses.dataclass(frozen=True, slots=True)
class PageLocation:
    """The disk's handle on a page: where its file is, and how large a page is there."""

    directory: NamespaceDirectory
    page_bytes: int


type Stored = Checkpoint[PageLocation]


def entry_key(checkpoint: Stored) -> Key:
    return snapshot_key(checkpoint.key) if checkpoint.snapshot else checkpoint.key


class Catalog:
    """Belongs to one thread. What removes files needs the folder's lock."""

    def __init__(self, folder: Folder, policy: Policy) -> None:
        self.folder = folder
        self.tree: Tree[PageLocation] = Tree(policy, self._pruned)
        self.bytes = 0
        self.damaged = 0  # Damaged files found so far.
        self.untidy = True  # There may be files that no entry needs.
        self._entries: dict[tuple[NamespaceDirectory, Key], Stored] = {}
        self._refused: set[tuple[NamespaceDirectory, Key]] = set()
        # Entries that the last refresh could not read: since when, and how many times in a row.
        self._failing: dict[tuple[NamespaceDirectory, Key], tuple[float, int]] = {}
        self._given_up: set[tuple[NamespaceDirectory, Key]] = set()  # Of those; each counts once.
        # Files whose entries have gone.
        self._orphans: list[tuple[NamespaceDirectory, Kind, Key]] = []

    def refresh(self, now: float) -> None:
        """Takes in what other processes added and removed. `now` is monotonic.

        If an entry cannot be read now, it raises OSError last, so that nothing is swept as stray.
        If only a few stay so, they are left to the sweep, or they would block every write for good.
        """
        found = [(s, key) for s in self.folder.directories() for key in sorted(s.keys(Kind.ENTRY))]
        there = set(found)
        self._refused &= there
        # Additions come first, so that blocks which change hands stay in the tree meanwhile.
        gone = [name for name in self._entries if name not in there]
        errors = []
        earlier, self._failing = self._failing, {}
        few = len(earlier) <= max(_MOST_UNREADABLE * len(found), 1)
        for name in found:
            if name not in self._entries and name not in self._refused:
                try:
                    self._read(*name)
                except OSError as error:
                    since, tries = earlier.get(name, (now, 0))
                    self._failing[name] = since, tries + 1
                    if few and tries >= _READ_TRIES and now - since >= _READ_SECONDS:
                        self.damaged += name not in self._given_up
                        self._given_up.add(name)
                        self.untidy = True
                    else:
                        errors.append(error)
        self._given_up &= self._failing.keys()
        for name in gone:
            if name in self._entries:
                self._forget(self._entries[name])
        self._orphans.clear()  # Whoever removed their entries removed them, or a sweep will.
        if errors:
            raise errors[0]

    def add(self, directory: NamespaceDirectory, entry: Entry, used: float) -> Stored:
        """Records an entry whose files are all there."""
        location = PageLocation(directory, entry.page_bytes)
        block = self._add_blocks(location, entry)
        partial = entry.snapshot_pages > 0 and not entry.has_snapshot
        usage = CheckpointUsage(used=used, turns=entry.turns, anchor=entry.anchor, partial=partial)
        snapshot = (location,) * (entry.snapshot_pages * entry.has_snapshot)
        if replaced := block.checkpoint:  # It kept only blocks; now there is a snapshot too.
            self.tree.hold(block)
            self._forget(replaced)
            self.untidy = True
        checkpoint = self.tree.add_checkpoint(block, snapshot, usage)
        if replaced:
            self.tree.release(block)
        self._entries[directory, entry.key] = checkpoint
        self._refused.discard((directory, entry.key))
        self.bytes += _own_bytes(checkpoint)
        return checkpoint

    def delete(self, checkpoint: Stored) -> None:
        """Removes an entry, then the files that only it needed."""
        checkpoint.block.page.directory.remove(Kind.ENTRY, entry_key(checkpoint))
        self._forget(checkpoint)
        while self._orphans:
            directory, kind, key = self._orphans.pop()
            if not self._needs(directory, kind, key):  # A failed refresh may have left it here.
                directory.remove(kind, key)

    def is_bad(self, kind: Kind, block_key: Key, page: int) -> bool:
        """Reads a suspect file again, since another process may have evicted and rewritten it."""
        if (block := self.tree.blocks.get(block_key)) is None:
            return False
        directory, checkpoint = block.page.directory, block.checkpoint
        buffer = aligned(block.page.page_bytes)
        try:
            if kind == Kind.BLOCK:
                directory.read_page(kind, block_key, 0, 1, buffer)
            elif kind == Kind.ENTRY and checkpoint:
                directory.used(entry_key(checkpoint))
            elif checkpoint and checkpoint.snapshot:
                count = len(checkpoint.snapshot)
                directory.read_page(kind, entry_key(checkpoint), page, count, buffer)
        except Damaged:
            return True
        except OSError as error:
            return is_lost(error)
        return False

    def drop(self, kind: Kind, block_key: Key) -> None:
        """Removes a bad block, or the snapshot or entry that ends at it, with all that needs it."""
        block = self.tree.blocks.get(block_key)
        if block is None:
            return
        if kind == Kind.BLOCK:
            doomed = dependents(block)
        else:
            doomed = [block.checkpoint] if block.checkpoint else []
        self.damaged += bool(doomed)
        for checkpoint in reversed(doomed):
            self.delete(checkpoint)

    def sweep(self) -> None:
        """Recovers from a crash: afterwards the files are exactly those that entries need."""
        for directory in self.folder.directories():
            self._sweep(directory)
        self._refused.clear()
        self.untidy = False

    def _sweep(self, directory: NamespaceDirectory) -> None:
        found = {kind: set(directory.sweep(kind)) for kind in Kind}
        blocks = [
            key for key, block in self.tree.blocks.items() if block.page.directory is directory
        ]
        for key in blocks:
            if key not in found[Kind.BLOCK]:
                self.drop(Kind.BLOCK, key)
        for (owner, key), checkpoint in list(self._entries.items()):
            if owner is directory and checkpoint.snapshot and key not in found[Kind.SNAPSHOT]:
                self.drop(Kind.SNAPSHOT, checkpoint.key)
        for kind, keys in found.items():
            for key in sorted(key for key in keys if not self._needs(directory, kind, key)):
                directory.remove(kind, key)
        if not any(found.values()):
            directory.remove_if_empty()

    def _needs(self, directory: NamespaceDirectory, kind: Kind, key: Key) -> bool:
        if kind == Kind.BLOCK:
            return key in self.tree.blocks and self.tree.blocks[key].page.directory is directory
        checkpoint = self._entries.get((directory, key))
        return checkpoint is not None and (kind == Kind.ENTRY or bool(checkpoint.snapshot))

    def _read(self, directory: NamespaceDirectory, key: Key) -> None:
        try:
            entry, used = directory.read_entry(key)
            if self._fits(directory, entry):
                self.add(directory, entry, used)
                return
        except FileNotFoundError:
            return  # Another process has just evicted it.
        except (Damaged, OSError) as error:
            if isinstance(error, OSError) and not is_lost(error):
                raise
            self.damaged += 1
        self._refuse(directory, key)

    def _refuse(self, directory: NamespaceDirectory, key: Key) -> None:
        """The next sweep removes the entry."""
        self._refused.add((directory, key))
        self.untidy = True

    def _fits(self, directory: NamespaceDirectory, entry: Entry) -> bool:
        """Whether an entry adds anything. Raises Damaged if it contradicts itself or the tree."""
        last = entry.block(entry.depth - 1)
        if entry.key != (snapshot_key(last) if entry.has_snapshot else last):
            raise Damaged("its name does not follow from its blocks")
        known = self._last_known(entry)
        new = {entry.block(i) for i in range(known.depth if known else 0, entry.depth)}
        if known and (
            known.page != PageLocation(directory, entry.page_bytes) or not _is_at(known, entry)
        ):
            raise Damaged("its blocks belong elsewhere")
        repeats = len(new) != entry.depth - (known.depth if known else 0)
        if repeats or not self.tree.blocks.keys().isdisjoint(new):
            raise Damaged("its blocks repeat")
        taken = known.checkpoint if known and not new else None
        return taken is None or (entry.has_snapshot and not taken.snapshot)

    def _last_known(self, entry: Entry) -> Block[PageLocation] | None:
        for index in reversed(range(entry.depth)):
            if block := self.tree.blocks.get(entry.block(index)):
                return block
        return None

    def _add_blocks(self, location: PageLocation, entry: Entry) -> Block[PageLocation]:
        block = self._last_known(entry)
        start = block.depth if block else 0
        keys = [b""] * start + [entry.block(index) for index in range(start, entry.depth)]
        prefix = Prefix(entry.root, keys, b"")  # Tokens are needed only to write an entry.
        for _ in range(start, entry.depth):
            block = self.tree.add_block(block, prefix, location)
        self.bytes += (entry.depth - start) * format.pages_file_bytes(1, location.page_bytes)
        assert block is not None
        return block

    def _forget(self, checkpoint: Stored) -> None:
        directory, key = checkpoint.block.page.directory, entry_key(checkpoint)
        del self._entries[directory, key]
        if checkpoint.snapshot:
            self._orphans.append((directory, Kind.SNAPSHOT, key))
        self.bytes -= _own_bytes(checkpoint)
        self.tree.remove(checkpoint)

    def _pruned(self, block: Block[PageLocation]) -> None:
        self.bytes -= format.pages_file_bytes(1, block.page.page_bytes)
        self._orphans.append((block.page.directory, Kind.BLOCK, block.key))


def _is_at(block: Block[PageLocation], entry: Entry) -> bool:
    return block.depth <= entry.depth and entry.block(block.depth - 1) == block.key


def _own_bytes(checkpoint: Stored) -> int:
    page_bytes = checkpoint.block.page.page_bytes
    return format.write_bytes(checkpoint.depth, 0, len(checkpoint.snapshot), page_bytes)
