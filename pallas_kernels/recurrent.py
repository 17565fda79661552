"""What the recurrent layers share: their state, and how a step's rows take it up and leave it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from pallas_kernels import GRID, hopper
from pallas_kernels.tiles import pinned, scan_tiles
from pallas_kernels.work import Chunks, Rows, Runs, accepted_drafts, run_lengths

TAPS = 4  # Of the causal convolution.


class State(struct.PyTreeNode):
    # [rows, TAPS, tiles, size]. Position p's input is at p % TAPS, so that a step overwrites
    # only what it does not read.
    conv: jax.Array
    rec: jax.Array  # f32[rows, heads, size (of values), size (of keys)]


# Takes one slot's `rec`, the TAPS inputs of the convolution, oldest first, and the token's
# projection. Gives the new `rec` and the token's output.
type Token = Callable[[jax.Array, list[jax.Array], jax.Array], tuple[jax.Array, jax.Array]]


def step_rows(
    token: Token, projected: jax.Array, state: State, work: Rows
) -> tuple[jax.Array, State]:
    """The XLA form of a decode step. The state takes in the first row of each run."""
    first = run_lengths(work) > 0
    return _walk(token, projected, state, work, fresh=first, kept=first)


def commit_rows(token: Token, projected: jax.Array, state: State, work: Runs) -> State:
    """The XLA form of a commit."""
    kept = accepted_drafts(work)
    return _walk(token, projected, state, work, fresh=jnp.ones_like(kept), kept=kept)[1]


def _walk(
    token: Token, projected: jax.Array, state: State, work: Rows, fresh: jax.Array, kept: jax.Array
) -> tuple[jax.Array, State]:
    """A row starts from its slot if `fresh`, else from the row before, and is stored if `kept`."""

    def advance(held: State, projected: jax.Array, position: jax.Array) -> tuple[State, jax.Array]:
        x = projected[: held.conv[0].size].reshape(held.conv.shape[1:])
        window = [held.conv[(position + age) % TAPS] for age in range(1, TAPS)] + [x]
        rec, out = token(held.rec, window, projected)
        ring = jnp.where((jnp.arange(TAPS) == position % TAPS)[:, None, None], x, held.conv)
        return State(ring, rec), out.reshape(1, -1)

    def row(carry: Any, i: jax.Array, projected: jax.Array) -> tuple[Any, jax.Array]:
        state, before = carry
        held = jax.tree.map(lambda leaf: leaf[work.slot[i]], state)
        if before is not None:
            held = jax.tree.map(lambda own, other: jnp.where(fresh[i], own, other), held, before)
        # Read out first, or XLA would copy every slot's state to update this one.
        held = lax.optimization_barrier(held)
        held, out = lax.optimization_barrier(advance(held, projected[0], work.position[i]))
        slot = jnp.where(kept[i], work.slot[i], len(state.rec))
        state = jax.tree.map(lambda leaf, new: leaf.at[slot].set(new, mode="drop"), state, held)
        return (state, None if before is None else held), out

    blank = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), state)
    start = (state, blank if isinstance(work, Runs) else None)
    (state, _), out = scan_tiles(row, start, work.live, 1, projected)
    return out, state


def scan_chunks(
    chunk: Callable[..., tuple[jax.Array, jax.Array]], rec: jax.Array, work: Chunks, *arrays: Any
) -> tuple[jax.Array, jax.Array]:
    """The XLA form of a scan, given `chunk(matrices, *tiles) -> (matrices, output)`."""

    def turn(carry: Any, i: jax.Array, *tiles: Any) -> Any:
        rec, held = carry
        saved = jnp.where(work.position[i] > 0, rec[work.slot[i]], 0)
        held, out = chunk(jnp.where(work.first[i] > 0, saved, held), *tiles)
        held = lax.optimization_barrier(held)
        rec = rec.at[jnp.where(work.sink[i] >= 0, work.sink[i], len(rec))].set(held, mode="drop")
        return (rec, held), out

    start = (rec, jnp.zeros(rec.shape[1:], rec.dtype))
    (rec, _), out = scan_tiles(turn, start, work.live, GRID, *arrays)
    return out, rec


def chunk_gates(
    gates: Callable[[jax.Array], tuple[jax.Array, jax.Array]], columns: jax.Array, work: Chunks
) -> tuple[jax.Array, jax.Array]:
    """Each token's write strength, and the running sum of the log decays in its chunk.

    `gates` gives strength and log decay from `columns`, each f32[rows, heads]; padding gets 0 for
    both. The sum is made by doubling, a fixed tree for each token.
    """
    real = (jnp.arange(GRID) < work.length[:, None]).reshape(-1, 1)

    def per_token(columns: jax.Array, real: jax.Array) -> Any:
        return [jnp.where(real, gate, 0) for gate in gates(columns)]

    def running_sum(log_decay: jax.Array) -> jax.Array:
        total = log_decay.reshape(-1, GRID, log_decay.shape[1])
        for shift in (1, 2, 4, 8, 16, 32):
            total += jnp.pad(total[:, :-shift], ((0, 0), (shift, 0), (0, 0)))
            if shift == 4:  # Fused whole, each token would redo all the sums below it.
                total = lax.optimization_barrier(total)
        return total.reshape(log_decay.shape)

    strength, log_decay = pinned(per_token, work, columns, real)
    return strength, pinned(running_sum, work, log_decay)


def by_head(strength: jax.Array, g: jax.Array) -> jax.Array:
    """The results of `chunk_gates` as a kernel reads them: f32[chunks, heads, 2, GRID]."""
    return jnp.stack([strength, g]).reshape(2, -1, GRID, g.shape[1]).transpose(1, 3, 0, 2)


def fade(held: jax.Array, decay: jax.Array) -> jax.Array:
    """In a kernel, the first half of a token's update. It has the same bits in every kernel."""
    # The barrier leaves the compiler one product to fuse with the sum in `write`, not a choice.
    return lax.optimization_barrier(held * decay)


def write(held: jax.Array, value: jax.Array, key: jax.Array) -> jax.Array:
    """The second half: adds the outer product of `value` and `key`."""
    return held + hopper.per_row(value, held) * hopper.per_column(key, held)
