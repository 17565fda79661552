"""Moves one row of the fixed state to and from pages of the pool, bit for bit.

A snapshot is the bytes of the leaves in pytree order, then zeros up to a whole page. It has no
logs: saving flushes them, and restoring leaves them empty.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from kapitsa_jax.models import logs
from kapitsa_jax.models.config import Config
from kapitsa_jax.models.step import State
from pallas_kernels.backend import Backend


def size_of(tree: Any) -> int:
    """The bytes in a pytree of arrays or shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def page_bytes(state: State) -> int:
    return size_of(state.pool) // state.pool.shape[0]


def snapshot_bytes(config: Config, state: State) -> int:
    each = zip(jax.tree.leaves(state.fixed), logs.plain_shapes(config), strict=True)
    return sum(math.prod(shape) * leaf.dtype.itemsize for leaf, shape in each)


def snapshot_pages(config: Config, state: State) -> int:
    return -(-snapshot_bytes(config, state) // page_bytes(state))


def save(config: Config, backend: Backend, state: State, row: jax.Array, pages: jax.Array) -> State:
    word, fixed = _word(state), logs.flush(config, backend, state.fixed, row)
    flat = jnp.concatenate(
        [lax.bitcast_convert_type(x, word).reshape(-1) for x in logs.plain_row(config, fixed, row)]
    )
    shape = (len(pages), *state.pool.shape[1:])
    padded = jnp.pad(flat, (0, math.prod(shape) - len(flat))).reshape(shape)
    data = lax.bitcast_convert_type(padded, state.pool.dtype)
    return state.replace(pool=state.pool.at[pages].set(data, unique_indices=True), fixed=fixed)


def restore(config: Config, state: State, row: jax.Array, pages: jax.Array) -> State:
    word = _word(state)
    flat = lax.bitcast_convert_type(state.pool[pages], word).reshape(-1)
    leaves, tree = jax.tree.flatten(state.fixed)
    restored, start = [], 0
    for leaf, plain in zip(leaves, logs.plain_shapes(config), strict=True):
        words = leaf.dtype.itemsize // word.itemsize
        shape = plain + ((words,) if words > 1 else ())
        part = flat[start : start + math.prod(shape)].reshape(shape)
        log = [(0, whole - own) for whole, own in zip(leaf.shape[1:], plain, strict=True)]
        restored.append(leaf.at[row].set(jnp.pad(lax.bitcast_convert_type(part, leaf.dtype), log)))
        start += math.prod(shape)
    return state.replace(fixed=jax.tree.unflatten(tree, restored))


def _word(state: State) -> jnp.dtype:
    return jnp.dtype(f"uint{8 * state.pool.dtype.itemsize}")
