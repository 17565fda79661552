"""Each slot's pages, on the device. The table is large, so only its changes are sent."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from kapitsa_jax.interface.device import DraftRun, ForcedRun, Row, Span

PATCH_ENTRIES = 1024


def patch(table: jax.Array, entries: jax.Array) -> jax.Array:
    """Each entry is a slot, a block and its page. Slots out of range are skipped."""
    return table.at[entries[:, 0], entries[:, 1]].set(entries[:, 2], mode="drop")


class PageTable:
    def __init__(self, blank: jax.Array, program: Callable[..., jax.Array]) -> None:
        self._table, self._patch = blank, program
        self._pages: list[list[int]] = [[] for _ in range(len(blank))]

    def covering(self, users: Sequence[Span | Row | DraftRun | ForcedRun]) -> jax.Array:
        """The table with these users' pages in it. It changes in place, after the steps so far."""
        changes: tuple[list[int], list[int], list[int]] = ([], [], [])
        slots, blocks, targets = changes
        for user in users:
            known, pages = self._pages[user.slot], list(user.pages)
            if known != pages:
                same = len(known) if pages[: len(known)] == known else 0
                slots += [user.slot] * (len(pages) - same)
                blocks += range(same, len(pages))
                targets += pages[same:]
                self._pages[user.slot] = pages
        for start in range(0, len(slots), PATCH_ENTRIES):
            some = [column[start : start + PATCH_ENTRIES] for column in changes]
            entries = np.full((PATCH_ENTRIES, 3), len(self._pages), np.int32)
            entries.T[:, : len(some[0])] = some
            self._table = self._patch(self._table, entries)
        return self._table
