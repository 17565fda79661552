"""Brings cached pages into host memory, for a copy down."""

import itertools
from collections.abc import Generator, Sequence
from concurrent.futures import Future

from kapitsa_jax.cache.keys import Key
from kapitsa_jax.cache.tree import Tree
from kapitsa_jax.interface.device import Device, HostPage
from kapitsa_jax.tiers.disk import PageRef
from kapitsa_jax.tiers.host_tier import HostTier

_MAX_DOWNLOADS = 2

type Task[T] = Generator[None, None, T]  # It yields while it waits, and the step loop polls it.


class Downloader:
    """Pins nothing: it looks each page up as it gets to it, and gives up if one is gone."""

    def __init__(self, device: Device, tree: Tree[int], host: HostTier | None) -> None:
        self._device = device
        self._tree = tree
        self._host = host
        self._downloads: list[Future[list[HostPage]]] = []

    def checkpoint(self, blocks: Sequence[Key], end: Key | None) -> Task[list[HostPage] | None]:
        """Blocks, then the snapshot that follows the block `end`."""
        pages = range(self._device.capacity.snapshot_pages)
        snapshot = [PageRef(end, page) for page in pages] if end else []
        return self.pages([*map(PageRef, blocks), *snapshot])

    def pages(self, wanted: Sequence[PageRef]) -> Task[list[HostPage] | None]:
        """None if one has been evicted, or if there is no host memory for them."""
        host = self._host
        found = [_page(host.tree, item) if host else None for item in wanted]
        missing = [item for item, page in zip(wanted, found, strict=True) if page is None]
        futures = []
        for batch in itertools.batched(missing, self._device.capacity.transfer_pages):
            while not self._may_download():
                yield
            pages = [_page(self._tree, item) for item in batch]
            if None in pages:
                return None
            futures.append(self._device.download([page for page in pages if page is not None]))
            self._downloads.append(futures[-1])
        downloaded: list[HostPage] = []
        try:
            for future in futures:
                downloaded += yield from wait_for(future)
        except MemoryError as error:
            if host:
                host.shrink(error)
            return None
        finally:
            self._may_download()  # Lets go of the finished ones' pages.
        rest = iter(downloaded)
        return [next(rest) if page is None else page for page in found]

    def forget(self) -> None:
        self._downloads.clear()

    def _may_download(self) -> bool:
        self._downloads = [future for future in self._downloads if not future.done()]
        return len(self._downloads) < _MAX_DOWNLOADS


def wait_for[T](future: Future[T]) -> Task[T]:
    while not future.done():
        yield
    return future.result()


def _page[P](tree: Tree[P], wanted: PageRef) -> P | None:
    key, snapshot_page = wanted.key, wanted.snapshot_page
    if snapshot_page is None:
        return tree.blocks[key].page if key in tree.blocks else None
    return tree.checkpoints[key].snapshot[snapshot_page] if key in tree.checkpoints else None
