"""Moves one row of the fixed state to and from pages of the pool, bit for bit.

A snapshot is the bytes of the leaves in pytree order, then zeros up to a whole page.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from kapitsa_jax.models.step import State


def size_of(tree: Any) -> int:
    """The bytes in a pytree of arrays or shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def page_bytes(state: State) -> int:
    return size_of(state.pool) // state.pool.shape[0]


def snapshot_bytes(state: State) -> int:
    return sum(size_of(leaf) // leaf.shape[0] for leaf in jax.tree.leaves(state.fixed))


def snapshot_pages(state: State) -> int:
    return -(-snapshot_bytes(state) // page_bytes(state))


def save(state: State, row: jax.Array, pages: jax.Array) -> State:
    word = _word(state)
    flat = jnp.concatenate(
        [lax.bitcast_convert_type(x[row], word).reshape(-1) for x in jax.tree.leaves(state.fixed)]
    )
    shape = (len(pages), *state.pool.shape[1:])
    padded = jnp.pad(flat, (0, math.prod(shape) - len(flat))).reshape(shape)
    data = lax.bitcast_convert_type(padded, state.pool.dtype)
    return state.replace(pool=state.pool.at[pages].set(data, unique_indices=True))


def restore(state: State, row: jax.Array, pages: jax.Array) -> State:
    word = _word(state)
    flat = lax.bitcast_convert_type(state.pool[pages], word).reshape(-1)
    leaves, tree = jax.tree.flatten(state.fixed)
    restored, start = [], 0
    for leaf in leaves:
        words = leaf.dtype.itemsize // word.itemsize
        shape = leaf.shape[1:] + ((words,) if words > 1 else ())
        part = flat[start : start + math.prod(shape)].reshape(shape)
        restored.append(leaf.at[row].set(lax.bitcast_convert_type(part, leaf.dtype)))
        start += math.prod(shape)
    return state.replace(fixed=jax.tree.unflatten(tree, restored))


def _word(state: State) -> jnp.dtype:
    return jnp.dtype(f"uint{8 * state.pool.dtype.itemsize}")
