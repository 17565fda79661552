"""Times opening the disk cache's index, a lookup in it, and the scheduler's decode step.

The folder holds real files with tiny pages: conversations of 100K tokens, each with a checkpoint
every 4,096. It needs 12 KiB of disk a block. The page cache is warm and all work is on one thread,
so the times are that thread's CPU time, which other programs disturb least.
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kapitsa_jax.cache.eviction import ComputePerByte
from kapitsa_jax.cache.index import Index
from kapitsa_jax.cache.keys import BLOCK_BYTES, BLOCK_TOKENS, hash_prefix, root_key, snapshot_key
from kapitsa_jax.cache.placement import STRIDE
from kapitsa_jax.cache.rates import Rates
from kapitsa_jax.cache.return_times import ReturnTimes
from kapitsa_jax.cache.tree import Tree
from kapitsa_jax.engine.core import Engine
from kapitsa_jax.interface.device import Capacity, Result
from kapitsa_jax.interface.options import TierOptions
from kapitsa_jax.interface.requests import Request, Token, Tokens
from kapitsa_jax.store import format
from kapitsa_jax.store.files import LocalFiles
from kapitsa_jax.store.folder import Folder
from kapitsa_jax.store.format import Entry, Kind
from kapitsa_jax.tiers.catalog import Catalog

NAMESPACE = b"timing"
ROOT = root_key(NAMESPACE, "")
DEPTH = 1600
CAPACITY = Capacity(
    pages=300_000,
    page_bytes=64,
    snapshot_pages=25,
    slots=64,
    max_context=262_144,
    vocab_size=250_000,
    step_tokens=8192,
    step_spans=8,
    step_checkpoints=4,
    transfer_pages=32,
    shares_host_memory=True,
)


class Instant:
    """A device whose steps take no time. It is its own `Step`."""

    capacity = CAPACITY

    def assign(self, *_: Any) -> None:
        pass

    def prefill(self, items: Sequence[Any]) -> "Instant":
        picked, silent = Result(Token(0, 0.0)), Result(None)
        step = Instant()
        step.given = [picked if item.sample else silent for item in items]
        return step

    decode = prefill

    def ready(self) -> bool:
        return True

    def results(self) -> list[Result]:
        return self.given


def conversation(number: int, length: int = DEPTH * BLOCK_TOKENS + 1) -> Tokens:
    return np.random.default_rng(number).integers(0, CAPACITY.vocab_size, length, np.int32)


def fill(folder: Folder, blocks: int) -> None:
    directory, page = folder.directory(NAMESPACE), np.zeros(CAPACITY.page_bytes, np.uint8)
    directory.create()
    for number in range(-(-blocks // DEPTH)):
        prefix = hash_prefix(ROOT, conversation(number))
        for key in prefix.keys:
            directory.write(Kind.BLOCK, key, [page])
        for depth in range(STRIDE, DEPTH + 1, STRIDE):
            key, chain = snapshot_key(prefix.keys[depth - 1]), b"".join(prefix.keys[:depth])
            entry = Entry(key, ROOT, chain, len(page), CAPACITY.snapshot_pages, has_snapshot=True)
            directory.write(Kind.SNAPSHOT, key, [page] * CAPACITY.snapshot_pages)
            tokens = prefix.tokens[: depth * BLOCK_BYTES]
            directory.write(Kind.ENTRY, key, format.encode_entry(entry, tokens))
    os.sync()


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.thread_time()
        kept = work()  # So that freeing it is not timed.
        seconds.append(time.thread_time() - start)
        del kept
    return statistics.median(seconds)


def time_index(blocks: int, path: str) -> None:
    folder = Folder(LocalFiles(), time, path)
    fill(folder, blocks)
    tiers, device = TierOptions(cache_dir=Path(path)), Instant()
    openings = []
    for _ in range(3):
        openings.append(median_seconds(lambda: Engine(device, NAMESPACE, tiers), 1))
        gc.collect()  # So that this tree is no burden on the next.
    opening = statistics.median(openings)
    catalog = Catalog(folder, ComputePerByte(ReturnTimes()))
    catalog.refresh(time.monotonic())
    rates = Rates(CAPACITY.step_tokens, 2 << 20)
    rates.add_prefill(8192, 0, 0.0, 0.15)
    index = Index(Tree(ComputePerByte(ReturnTimes())), None, catalog.tree, rates, 2 << 20, 25)
    prompt = conversation(0)
    keys = hash_prefix(ROOT, prompt).keys
    assert index.plan(keys, DEPTH, DEPTH).depth == DEPTH
    hashing = median_seconds(lambda: hash_prefix(ROOT, prompt), 101)
    planning = median_seconds(lambda: index.plan(keys, DEPTH, DEPTH), 101)
    print(
        f"{len(catalog.tree.blocks):,} blocks: opened in {opening:.2f} s; {len(prompt):,} tokens "
        f"hashed in {hashing * 1e3:.2f} ms and looked up in {planning * 1e3:.2f} ms"
    )


def time_step(batch: int, context: int) -> None:
    engine = Engine(Instant(), NAMESPACE, TierOptions())
    for number in range(batch):
        engine.submit(Request(number, conversation(number, context), 10**6))
    while len(engine.step()) < batch:
        pass
    seconds = median_seconds(engine.step, 1001)
    print(f"Decode step, batch {batch}, {context:,} tokens each: {seconds * 1e6:.0f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--folder", type=Path, help="Where to make the temporary folder.")
    arguments = parser.parse_args()
    for batch, context in ((1, 1024), (64, 1024), (64, 250_000)):
        time_step(batch, context)
    for blocks in arguments.blocks:
        with tempfile.TemporaryDirectory(prefix="kapitsa-index-", dir=arguments.folder) as path:
            time_index(blocks, path)


if __name__ == "__main__":
    main()
