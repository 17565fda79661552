"""Reductions over rows as long as the vocabulary, for the sampler and the drafters.

Every sum is a sum of integers, so its order cannot matter. Nothing sorts a whole row.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_BLOCK = 128
_GROUP = 16
_WORST = np.uint32(0xFFFFFFFF)  # Past every rank.

# For each row, the rank and the id of the last token that is kept.
type Cut = tuple[jax.Array, jax.Array]


def exact_sum(x: jax.Array, size: int | None = None) -> jax.Array:
    """Sums rows of values from 0 to 1 in fixed point, in limbs that cannot overflow.

    With `size`, it gives the bits that it would if zeros made the rows that long.
    """
    bits = 32 - (size or x.shape[1]).bit_length()
    total = jnp.zeros((len(x), 1), jnp.float32)
    for limb in (1, 2, 3):
        x *= 2.0**bits
        digits = jnp.floor(x)
        x -= digits
        counted = digits.astype(jnp.uint32).sum(axis=1, keepdims=True)
        total += counted.astype(jnp.float32) * 2.0 ** (-bits * limb)
    return lax.optimization_barrier(total)


def top_cut(rank: jax.Array, weight: jax.Array, wanted: jax.Array) -> Cut:
    """The fewest tokens, taken in order of rank and then id, whose weights reach `wanted`.

    All are uint32. A row that wants 0 keeps every token.
    """
    edge = _edge(rank, weight, wanted)
    missing = wanted - jnp.where(rank < edge, weight, 0).sum(axis=1, keepdims=True)
    last = _reach(jnp.where(rank == edge, weight, 0), missing)
    return jnp.where(wanted > 0, edge, _WORST), last


def no_cut(rows: int) -> Cut:
    return jnp.full((rows, 1), _WORST), jnp.zeros((rows, 1), jnp.int32)


def within(rank: jax.Array, cut: Cut) -> jax.Array:
    edge, last = cut
    return (rank < edge) | ((rank == edge) & (jnp.arange(rank.shape[1]) <= last))


def first_ids(rank: jax.Array, count: int) -> jax.Array:
    """The first `count` ids in order of rank and then id, for a small `count`.

    They lie in the `count` groups whose best ranks come first, which are found in the same way.
    """
    rows, size = rank.shape
    if size <= count * _GROUP:
        return _first(rank, jnp.broadcast_to(jnp.arange(size), rank.shape), count)
    rank = jnp.pad(rank, ((0, 0), (0, -size % _GROUP)), constant_values=_WORST)
    groups = first_ids(lax.optimization_barrier(rank.reshape(rows, -1, _GROUP).min(axis=2)), count)
    ids = (groups[..., None] * _GROUP + jnp.arange(_GROUP)).reshape(rows, -1)
    return _first(jnp.take_along_axis(rank, ids, axis=1, mode="clip"), ids, count)


def _first(rank: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    """Counts what comes before each id. The barriers keep each stage from being computed again.

    Both reductions have two results. XLA gives a plain one to Triton, in tiles that are so large
    that they take minutes to compile.
    """
    rank, ids = lax.optimization_barrier((rank, ids))
    own, other = rank[:, :, None], rank[:, None]
    before = [other < own, (other == own) & (ids[:, None] < ids[:, :, None])]
    better, tied = _sums([each.astype(jnp.uint32) for each in before], 2)
    place = lax.optimization_barrier(better + tied)
    index = jnp.argmax(place[:, None] == jnp.arange(count, dtype=jnp.uint32)[:, None], axis=2)
    return lax.optimization_barrier(jnp.take_along_axis(ids, index, axis=1, mode="clip"))


def _sums(terms: list[jax.Array], axis: int) -> list[jax.Array]:
    """Of uint32 arrays, in one reduction."""
    zeros = [np.uint32(0)] * len(terms)
    return lax.reduce(terms, zeros, lambda a, b: jax.tree.map(lax.add, a, b), [axis])


def _edge(rank: jax.Array, weight: jax.Array, wanted: jax.Array) -> jax.Array:
    """The last rank before which the weight still falls short, found digit by digit."""
    # One row is a CPU's tile. On a GPU a few rows wait for launches, and many for arithmetic.
    bits = 1 if len(rank) == 1 else 4 if len(rank) <= 8 else 2

    def refine(turn: jax.Array, edge: jax.Array) -> jax.Array:
        unit = jnp.uint32(1) << (32 - bits * (turn + 1)).astype(jnp.uint32)
        # One reduction with many results reads the row once.
        terms = [jnp.where(rank < edge + digit * unit, weight, 0) for digit in range(1, 1 << bits)]
        short = jnp.stack(_sums(terms, 1), axis=1) < wanted
        return edge + short.sum(axis=1, keepdims=True, dtype=jnp.uint32) * unit

    return lax.fori_loop(0, 32 // bits, refine, jnp.zeros_like(wanted), unroll=bits > 1)


def _reach(weight: jax.Array, wanted: jax.Array) -> jax.Array:
    """The first id at which the running sum of weights reaches `wanted`: its block, then it."""
    blocks = _blocks(weight, 0)
    sums = blocks.sum(axis=2)
    short = jnp.cumsum(sums, axis=1) < wanted
    block = short.sum(axis=1, keepdims=True)
    missing = wanted - jnp.where(short, sums, 0).sum(axis=1, keepdims=True)
    inside = jnp.take_along_axis(blocks, block[..., None], axis=1, mode="clip")[:, 0]
    return block * _BLOCK + (jnp.cumsum(inside, axis=1) < missing).sum(axis=1, keepdims=True)


def top_k_ids(logits: jax.Array, count: int) -> jax.Array:
    """The n likeliest ids, best first. They lie in the n blocks with the largest maxima."""

    def largest(values: jax.Array) -> jax.Array:
        return jnp.argsort(values, axis=1, stable=True, descending=True)[:, :count]

    blocks = _blocks(logits, -jnp.inf)
    best = jnp.sort(largest(blocks.max(axis=2)), axis=1)
    index = largest(jnp.take_along_axis(blocks, best[..., None], axis=1).reshape(len(logits), -1))
    return jnp.take_along_axis(best, index // _BLOCK, axis=1) * _BLOCK + index % _BLOCK


def _blocks(x: jax.Array, padding: float) -> jax.Array:
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % _BLOCK)), constant_values=padding)
    return padded.reshape(len(x), -1, _BLOCK)
