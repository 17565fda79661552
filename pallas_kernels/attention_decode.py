"""The kernels of paged attention in decode, and for runs of drafts."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import GRID, arch, attention_inputs, gpu, kv_loaders
from pallas_kernels.attention_heads import Heads
from pallas_kernels.gpu import WGMMA, Ref, block
from pallas_kernels.metadata import DecodeMetadata, VerifyMetadata, run_lengths

# Split-KV: in decode, page i goes to split i % SPLITS, and the splits are merged first to last.
SPLITS = 16
RUN_COLUMNS = 32  # Queries of a run of drafts that share one pass over the keys.
_MANY_ROWS = 32


def attend(
    rotated: jax.Array,
    projected: jax.Array,
    pool: jax.Array,
    plane: jax.Array,
    meta: DecodeMetadata,
    heads: Heads,
) -> jax.Array:
    tokens = max(RUN_COLUMNS // heads.group, 1) if isinstance(meta, VerifyMetadata) else 1
    counts, places = _teams(meta, tokens)
    queries = rotated[:, : heads.query * heads.size].reshape(len(rotated), heads.kv, -1, heads.size)
    queries = jnp.concatenate([jnp.roll(queries, -token, 0) for token in range(tokens)], axis=2)
    queries = jnp.pad(queries, ((0, 0), (0, 0), (0, -tokens * heads.group % 8), (0, 0)))
    sums, weights = _decode_kernel(queries, pool, plane, counts, meta, heads)
    return _combine_kernel(sums, weights, projected, places, meta, heads)


def store_and_attend(
    rotated: jax.Array,
    projected: jax.Array,
    pool: jax.Array,
    plane: jax.Array,
    meta: DecodeMetadata,
    heads: Heads,
) -> tuple[jax.Array, jax.Array]:
    """As `attention.attend`, for a step that `attention_inputs.suits`."""
    counts = run_lengths(meta)
    queries, pool = attention_inputs.prepare(rotated, projected, pool, plane, counts, meta, heads)
    sums, weights = _decode_kernel(queries, pool, plane, counts, meta, heads, early=True)
    return _combine_kernel(sums, weights, projected, None, meta, heads), pool


def _teams(meta: DecodeMetadata, most: int) -> tuple[jax.Array, jax.Array | None]:
    """Cuts runs into teams: rows that share one pass over the keys.

    Gives the size of the team that starts at each row, or 0, and each row's place in its team.
    """
    lengths = run_lengths(meta)
    if not isinstance(meta, VerifyMetadata):
        return lengths, None
    row = jnp.arange(len(lengths))
    start = lax.cummax(jnp.where(lengths > 0, row, 0))
    place, left = (row - start) % most, start + lengths[start] - row
    return jnp.where(place == 0, jnp.clip(left, 0, most), 0), place


def _decode_kernel(
    queries: jax.Array,
    pool: jax.Array,
    plane: jax.Array,
    counts: jax.Array,
    meta: DecodeMetadata,
    heads: Heads,
    early: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Each split's output and its log-sum-exp in base 2, for a group of heads.

    Keys are the tensor cores' left operand, so the few query heads need padding only to 8. A
    thread block takes the `counts` rows from its own on: a column for each of their `queries`.
    With `early`, the metadata may be read while the kernel before still runs.
    """
    (rows, _, group, size), backend = queries.shape, meta.backend
    width = size if backend.hopper else 64  # Of the pieces in which the sums leave.

    def attention(
        counts: Ref,
        slots: Ref,
        positions: Ref,
        pages: Ref,
        plane: Ref,
        queries: Ref,
        pool: Ref,
        sums: Ref,
        weights: Ref,
        qs: Ref,
        ps: Ref,
        sum_out: Ref,
        weight_out: Ref,
        own: Ref,
        **buffers: Any,
    ) -> None:
        if not early:
            gpu.await_previous_kernel(backend)
        row, head, split = (lax.axis_index(axis) for axis in ("row", "head", "split"))
        count, slot, keys = counts[row], slots[row], plane[0] + head
        position = positions[row] + jnp.maximum(count - 1, 0)  # Of the last row.
        turns = gpu.div(gpu.div(position, GRID) + SPLITS - split, SPLITS)
        if early:
            gpu.await_previous_kernel(backend)

        def load(turn: jax.Array, sides: Sequence[int]) -> None:
            @pl.when(turn < turns)
            def _() -> None:
                page, stage = pages[slot, turn * SPLITS + split], gpu.rem(turn, loader.stages)
                for side in sides:
                    loader.copy(pool.at[page, keys + side * heads.kv], side, stage)

        loader = kv_loaders.loader(backend, load, **buffers)

        def kv_step(turn: jax.Array, carry: Any) -> Any:
            running_max, denominator, acc = carry
            stage = gpu.rem(turn, loader.stages)
            newest = position - (turn * SPLITS + split) * GRID

            def clean(values: Ref) -> None:
                @pl.when(newest < GRID - 1)
                def _() -> None:  # The rest of the last page is stale, and 0 times NaN is NaN.
                    held = plgpu.load(values, layout=WGMMA)
                    values[...] = jnp.where(gpu.iota(held.shape, 0) <= newest, held, 0)

            with loader.keys(turn, stage, clean) as page:
                score = arch.product(backend, page, qs.transpose((1, 0))) * heads.log2_scale
            ahead = gpu.iota(score.shape, 0) - (newest - count + 1)  # Of the first row.
            score = jnp.where(ahead * heads.group <= gpu.iota(score.shape, 1), score, -jnp.inf)
            new_max = jnp.maximum(running_max, score.max(axis=0))
            rescale = jnp.exp2(running_max - new_max)
            weight = jnp.exp2(score - gpu.per_column(new_max, score))
            gpu.write_transposed(ps, weight)
            arch.commit(backend)
            denominator = denominator * gpu.per_column(rescale, denominator) + weight
            acc *= gpu.per_column(rescale, acc)
            with loader.values(turn, stage, clean) as page:
                acc += arch.product(backend, page.transpose((1, 0)), ps.transpose((1, 0)))
            return new_max, denominator, acc

        @pl.when((count > 0) & (turns > 0))
        def _() -> None:
            kv_loaders.copy_in(backend, queries.at[row, head], qs, own)
            loader.start()
            arch.await_copies_in(backend, own)
            start = (
                gpu.filled((group,), -math.inf, WGMMA.reduce(0)),
                gpu.filled((GRID, group), 0, WGMMA),
                gpu.filled((size, group), 0, WGMMA),
            )
            running_max, denominator, acc = lax.fori_loop(0, turns, kv_step, start)
            denominator = denominator.sum(axis=0)
            acc *= gpu.per_column(1.0 / denominator, acc)
            here = row, head, split

            def log_sum() -> jax.Array:
                return running_max + jnp.log(denominator) * math.log2(math.e)

            if backend.hopper:
                gpu.write_transposed(sum_out, acc)
                weight_out[...] = log_sum()
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(sum_out, sums.at[here])
                plgpu.copy_smem_to_gmem(weight_out, weights.at[here])
                plgpu.wait_smem_to_gmem(0)
                return
            gpu.write_unaligned(weights.at[here], log_sum())
            for left in range(0, size, width):
                gpu.write_transposed(sum_out, acc[left : left + width])
                kv_loaders.copy_out(backend, sum_out, sums.at[*here, :, left : left + width])

    # With one stage more blocks fit on a core, and hide each other's start, if there are enough.
    stages = 1 if rows >= _MANY_ROWS and not isinstance(meta, VerifyMetadata) else 2
    scratch = kv_loaders.scratch(backend, size, pool.dtype, stages) | {
        "qs": gpu.operand((group, size)),
        "ps": gpu.operand((group, GRID)),
        "sum_out": gpu.operand((group, width), jnp.float32),
        "weight_out": gpu.plain((group,)) if backend.hopper else None,
        "own": arch.copy_barrier(backend),
    }
    out = (
        jax.ShapeDtypeStruct((rows, heads.kv, SPLITS, group, size), jnp.float32),
        jax.ShapeDtypeStruct((rows, heads.kv, SPLITS, group), jnp.float32),
    )
    grid = {"row": rows, "head": heads.kv, "split": SPLITS}
    return gpu.launch(attention, backend, out, grid, scratch)(
        counts, meta.slot, meta.position, meta.pages, plane, queries, pool
    )


def _combine_kernel(
    sums: jax.Array,
    weights: jax.Array,
    projected: jax.Array,
    places: jax.Array | None,
    meta: DecodeMetadata,
    heads: Heads,
) -> jax.Array:
    size = heads.size
    # A head of 64 has fewer columns than a warpgroup has threads, so each warp computes all of it.
    narrow = size < gpu.LANES
    layout = gpu.row_layout(vector=size // 32).reduce(0) if narrow else gpu.flat_layout(size)

    def combine(rows: Any, sums: Ref, weights: Ref, projected: Ref, out: Ref) -> None:
        positions, *places = rows
        gpu.await_previous_kernel(meta.backend)
        row, head = lax.axis_index("row"), lax.axis_index("head")
        place = places[0][row] if places else 0
        leader, kv = row - place, gpu.div(head, heads.group)
        member = place * heads.group + gpu.rem(head, heads.group)
        used = [split * GRID <= positions[row] for split in range(SPLITS)]
        lse = [
            jnp.where(used[split], weights[leader, kv, split, member], -jnp.inf)
            for split in range(SPLITS)
        ]
        running_max = lse[0]
        for log in lse[1:]:
            running_max = jnp.maximum(running_max, log)
        denominator, acc = jnp.float32(0), gpu.filled((size,), 0, layout)
        for split in range(SPLITS):
            weight = jnp.exp2(lse[split] - running_max)
            part = gpu.read(sums.at[leader, kv, split, member], layout)
            acc += gpu.zero_unless(used[split], part) * weight
            denominator += weight
        acc *= 1.0 / denominator
        if heads.gated:
            gate = gpu.read(projected.at[row, block(heads.gate + head, size)], layout)
            acc *= gpu.sigmoid(gate)
        if narrow:
            gpu.write_unaligned(out.at[row, block(head, size)], acc.astype(out.dtype))
        else:
            out[row, block(head, size)] = acc.astype(out.dtype)

    out = jax.ShapeDtypeStruct((len(sums), heads.query * size), projected.dtype)
    return gpu.launch(combine, meta.backend, out, {"row": len(sums), "head": heads.query})(
        [meta.position] if places is None else [meta.position, places], sums, weights, projected
    )
