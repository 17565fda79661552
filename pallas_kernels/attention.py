"""Causal attention over paged keys and values.

The pool is [pages, planes, GRID, size]. A layer owns `2 * kv_heads` planes from `plane` on: its
keys, then its values. Keys are walked in blocks at absolute positions, and a masked key adds
exactly nothing, whatever its row of the pool holds. A pool of bytes is an FP8 cache. Even a step's
own keys and values are read from the pool, so every token attends to what was stored.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import (
    GRID,
    attention_decode,
    attention_inputs,
    attention_prefill,
    fp8_cache,
    gpu,
)
from pallas_kernels.attention_heads import Heads
from pallas_kernels.backend import Op
from pallas_kernels.metadata import (
    DecodeMetadata,
    PrefillMetadata,
    token_positions,
)
from pallas_kernels.tiles import EXACT, map_all_tiles, scan_tiles

_FALLBACK_CHUNKS, _FALLBACK_ROWS = 4, 8  # As many as the smallest steps have.


def op(heads: Heads) -> Op:
    needs, most = gpu.needs_head_size(heads.size), attention_decode.RUN_COLUMNS
    fits = {f"at most {most} query heads for each key head": heads.group <= most}
    return Op.of("attention", f"heads of {heads.size}", mosaic=needs, portable=needs | fits)


def attend(
    rotated: jax.Array,
    projected: jax.Array,
    pool: jax.Array,
    plane: jax.Array,
    meta: DecodeMetadata | PrefillMetadata,
    heads: Heads,
) -> tuple[jax.Array, jax.Array]:
    """Writes the step's keys and values to the pool, then attends.

    rotated: [rows, (query + kv) * size]. projected: [rows, any]. plane: int32[1].
    Returns [rows, query * size] and the pool.
    """
    if meta.backend.has_kernel(op(heads)) and attention_inputs.suits(meta, pool, heads):
        assert isinstance(meta, DecodeMetadata)
        return attention_decode.store_and_attend(rotated, projected, pool, plane, meta, heads)
    keys = rotated[:, heads.query * heads.size :]
    values = projected[:, (heads.query + heads.kv) * heads.size : heads.gate * heads.size]
    pool = write_rows(pool, jnp.concatenate([keys, values], axis=1), plane, meta)
    if not meta.backend.has_kernel(op(heads)):
        return _attend_xla(rotated, projected, pool, plane, meta, heads), pool
    if isinstance(meta, PrefillMetadata):
        return attention_prefill.attend(rotated, projected, pool, plane, meta, heads), pool
    return attention_decode.attend(rotated, projected, pool, plane, meta, heads), pool


def write_rows(
    pool: jax.Array, new: jax.Array, plane: jax.Array | int, meta: DecodeMetadata | PrefillMetadata
) -> jax.Array:
    """Stores [rows, some planes * size] at each live row's position, from `plane` on."""
    rows, (pages, planes, _, size) = len(new), pool.shape
    if pool.dtype == fp8_cache.DTYPE:
        new = fp8_cache.encode(new.reshape(rows, -1, size)).reshape(new.shape)
    new = lax.bitcast_convert_type(new, pool.dtype)
    position = token_positions(meta)
    page = meta.pages[jnp.repeat(meta.slot, rows // len(meta.slot)), position // GRID]
    page = jnp.where(jnp.arange(rows) < meta.live, page, pages)
    tile = page[:, None] * planes + plane + jnp.arange(new.shape[1] // size)
    index = tile * GRID + position[:, None] % GRID
    flat = pool.reshape(-1, size).at[index.reshape(-1)]
    return flat.set(new.reshape(-1, size), mode="drop", unique_indices=True).reshape(pool.shape)


def read_rows(stored: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The values in [..., size] rows that were taken from the pool."""
    if stored.dtype == fp8_cache.DTYPE:
        return fp8_cache.decode(stored).astype(dtype)
    return lax.bitcast_convert_type(stored, dtype)


def _attend_xla(
    rotated: jax.Array,
    projected: jax.Array,
    pool: jax.Array,
    plane: jax.Array,
    meta: DecodeMetadata | PrefillMetadata,
    heads: Heads,
) -> jax.Array:
    height, width = GRID if meta.prefill else 1, heads.query * heads.size
    span, dtype = meta.backend.key_pages * GRID, rotated.dtype

    def dot(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(spec, a, b, precision=EXACT, preferred_element_type=jnp.float32)

    def tile(slot: jax.Array, first: jax.Array, rotated: jax.Array, projected: jax.Array) -> Any:
        q = rotated[:, :width].reshape(height, heads.kv, heads.group, heads.size)
        q = q.transpose(1, 0, 2, 3).reshape(heads.kv, -1, heads.size)
        position = jnp.repeat(first + jnp.arange(height), heads.group)

        def kv_step(j: jax.Array, carry: Any, masked: bool = False) -> Any:
            running_max, denominator, acc = carry
            numbers = jnp.minimum(j * span + jnp.arange(0, span, GRID), position[-1]) // GRID
            pages, keys = meta.pages[slot, numbers], plane + jnp.arange(heads.kv)[:, None]
            k, v = (
                read_rows(pool[pages, planes], dtype).reshape(heads.kv, span, -1)
                for planes in (keys, keys + heads.kv)
            )
            score = dot("hqd,hkd->hqk", q, k)
            if masked:
                key = j * span + jnp.arange(span)
                v = jnp.where(key[:, None] <= position[-1], v, 0)
                score = jnp.where(key <= position[:, None], score, -jnp.inf)
            new_max = jnp.maximum(running_max, score.max(-1, keepdims=True))
            rescale, weight = (
                jnp.exp((x - new_max) * heads.size**-0.5) for x in (running_max, score)
            )
            denominator = denominator * rescale + weight.sum(-1, keepdims=True)
            return (
                new_max,
                denominator,
                acc * rescale + dot("hqk,hkd->hqd", weight.astype(dtype), v),
            )

        zeros = jnp.zeros((*q.shape[:2], 1), jnp.float32)
        start = (zeros - jnp.inf, zeros, jnp.zeros(q.shape, jnp.float32))
        last = position[-1] // span
        _max, denominator, acc = kv_step(last, lax.fori_loop(0, last, kv_step, start), masked=True)
        out = (
            (acc / denominator).reshape(heads.kv, height, -1).transpose(1, 0, 2).reshape(height, -1)
        )
        if heads.gated:
            gate = projected[:, heads.gate * heads.size :][:, :width]
            out *= jax.nn.sigmoid(gate.astype(jnp.float32))
        return out.astype(dtype)

    def turn(_: None, i: jax.Array, *rows: jax.Array) -> tuple[None, jax.Array]:
        return None, tile(meta.slot[i], meta.position[i], *rows)

    if not meta.backend.gpu_kernels:
        return scan_tiles(turn, None, meta.live, height, rotated, projected)[1]
    # The loop over keys must ask the host whether it goes on, so tiles share each iteration.
    count = len(meta.slot)
    live = jnp.arange(count) * height < meta.live
    places = (jnp.where(live, column, 0) for column in (meta.slot, meta.position))
    rows = (x.reshape(count, height, -1) for x in (rotated, projected))
    together = _FALLBACK_CHUNKS if meta.prefill else _FALLBACK_ROWS
    return map_all_tiles(jax.vmap(tile), together, *places, *rows).reshape(len(rotated), -1)
