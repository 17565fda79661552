"""The page table on the device, against plain lists."""

import jax
import jax.numpy as jnp
import numpy as np

from kapitsa_jax.interface.device import Row
from kapitsa_jax.runner.page_table import PATCH_ENTRIES, PageTable, patch


def test_it_follows_lists_that_grow_and_are_replaced():
    random, lists = np.random.default_rng(0), [[], [], []]
    table = PageTable(jnp.zeros((3, 40 * PATCH_ENTRIES), jnp.int32), jax.jit(patch))
    for _ in range(40):
        slots = random.permutation(3)[:2].tolist()
        for slot in slots:
            del lists[slot][random.choice([0, 5, 10**6, 10**6]) :]
            lists[slot] += random.integers(1, 10**6, random.choice([0, 1, PATCH_ENTRIES])).tolist()
        found = np.asarray(table.covering([Row(slot, 0, lists[slot]) for slot in slots]))
        assert [
            row[: len(pages)].tolist() for row, pages in zip(found, lists, strict=True)
        ] == lists
