"""Readies a plain decode step for attention: stores its keys and values, and pads its queries.

XLA takes two launches for that, and the attention kernel could not start until both had ended.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import GRID, gpu
from pallas_kernels.attention_heads import Heads
from pallas_kernels.gpu import Ref, block
from pallas_kernels.metadata import DecodeMetadata, Metadata, VerifyMetadata


def suits(meta: Metadata, pool: jax.Array, heads: Heads) -> bool:
    """Only Hopper's kernels overlap."""
    plain = isinstance(meta, DecodeMetadata) and not isinstance(meta, VerifyMetadata)
    return plain and meta.backend.hopper and pool.dtype == jnp.bfloat16 and heads.size >= gpu.LANES


def prepare(
    rotated: jax.Array,
    projected: jax.Array,
    pool: jax.Array,
    plane: jax.Array,
    counts: jax.Array,
    meta: DecodeMetadata,
    heads: Heads,
) -> tuple[jax.Array, jax.Array]:
    """Gives the live rows' queries, [rows, kv, group rounded up to 8, size], and the pool.

    It reads all of attention's metadata, which is therefore ready when it lets attention start.
    """
    size, layout = heads.size, gpu.flat_layout(heads.size)
    group = heads.group + -heads.group % 8

    def attention_inputs(
        given: tuple[Ref, ...], rotated: Ref, projected: Ref, pool: Ref, queries: Ref
    ) -> None:
        counts, slots, positions, pages, plane = given
        gpu.await_previous_kernel(meta.backend)
        row, head = lax.axis_index("row"), lax.axis_index("head")

        def load(source: Ref, index: jax.Array) -> jax.Array:
            return plgpu.load(source.at[row, block(index, size)], layout=layout, optimized=False)

        count, slot, position = counts[row], slots[row], positions[row]
        own = [load(rotated, head * heads.group + member) for member in range(heads.group)]
        key = load(rotated, heads.query + head)
        value = load(projected, heads.query + heads.kv + head)

        @pl.when(count > 0)
        def _() -> None:
            page, keys = pages[slot, gpu.div(position, GRID)], plane[0] + head
            padding = [gpu.filled((size,), 0, layout).astype(key.dtype)] * (group - len(own))
            for member, query in enumerate(own + padding):
                queries[row, head, member] = query
            pool[page, keys, gpu.rem(position, GRID)] = key
            pool[page, keys + heads.kv, gpu.rem(position, GRID)] = value

    held, given = jax.new_ref(pool), (counts, meta.slot, meta.position, meta.pages, plane)
    out = jax.ShapeDtypeStruct((len(rotated), heads.kv, group, size), rotated.dtype)
    grid = {"row": len(rotated), "head": heads.kv}
    queries = gpu.launch(attention_inputs, meta.backend, out, grid)(given, rotated, projected, held)
    return queries, jax.freeze(held)
