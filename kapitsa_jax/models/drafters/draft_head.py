"""A 4-bit copy of the target's head, which drafts read in a quarter of the time.

It only names a few candidates. Their own rows of the real head decide among them, so a draft is
nearly always the one that the real head would give.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from kapitsa_jax.models.formats.quantise import quantise
from pallas_kernels import matmul, sampling
from pallas_kernels.backend import Backend
from pallas_kernels.matrices import Matrix, is_packed
from pallas_kernels.metadata import Metadata
from pallas_kernels.tiled import Tiled

CANDIDATES = 4


def compress(backend: Backend, head: jax.Array) -> Matrix:
    return matmul.prepare(quantise(head, "int4"), backend)


def shapes(backend: Backend, head: Any) -> Tiled | None:
    """None where there is to be no copy. Only Hopper runs a kernel that no start has checked."""
    if not backend.hopper or backend.shards > 1 or is_packed(head):
        return None
    return _shapes(backend, head.shape, head.dtype)


@functools.cache
def _shapes(backend: Backend, shape: tuple[int, ...], dtype: jnp.dtype) -> Tiled | None:
    copy = jax.eval_shape(functools.partial(compress, backend), jax.ShapeDtypeStruct(shape, dtype))
    return copy if isinstance(copy, Tiled) else None


def choose(
    copy: Matrix, head: jax.Array, vocab_size: int, hidden: jax.Array, meta: Metadata
) -> jax.Array:
    """int32[rows]: the likeliest token after each row of `hidden`."""
    rough = matmul.project(hidden, copy, meta, jnp.float32)[:, :vocab_size]
    ids = sampling.likeliest(rough, CANDIDATES, meta)
    rows = head.at[ids].get(mode="clip").astype(jnp.float32)
    exact = jnp.sum(rows * hidden[:, None].astype(jnp.float32), axis=2)
    return jnp.take_along_axis(ids, exact.argmax(axis=1, keepdims=True), axis=1)[:, 0]
