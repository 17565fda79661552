"""The chunked scan of Gated DeltaNet over packed sequences.

Chunks lie on each sequence's own grid and are computed alike wherever they stand in the step. With
g the running sum of the log decays in a chunk and S the state before it:

    mask[i, j] = exp(g[i] - g[j]) for j <= i
    solve      = inverse(1 + beta[i] * (k @ k.T) * mask, below the diagonal) * beta[j]
    update     = solve @ (v - exp(g) * (k @ S.T))
    out        = exp(g) * (q @ S.T) + ((q @ k.T) * mask) @ update
    S          = exp(g[-1]) * S + (exp(g[-1] - g) * update).T @ k

The inverse doubles its diagonal blocks, from 2 to GRID, which is as stable as substitution and
runs on the tensor cores. Padding has beta = 0 and no decay, so it leaves the state as it is.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import GRID, arch, gdn, gdn_log, gpu, recurrent
from pallas_kernels.gdn import Heads, Weights
from pallas_kernels.gpu import WGMMA, Ref, block
from pallas_kernels.metadata import PrefillMetadata
from pallas_kernels.tiles import EXACT

_LEVELS = (2, 4, 8, 16, 32)


def scan(
    mixed: jax.Array,
    projected: jax.Array,
    weights: Weights,
    rec: jax.Array,
    meta: PrefillMetadata,
    heads: Heads,
) -> tuple[jax.Array, jax.Array]:
    """mixed: q, k and v as [rows, mixed, size]. Returns [rows, value, size] and the new `rec`."""
    if not meta.backend.has_kernel(gdn.op(heads)):
        columns = projected[:, heads.b :][:, : 2 * heads.value]
        beta, g = recurrent.chunk_gates(lambda ba: gdn.gates(ba, weights), columns, meta)
        return _scan_xla(mixed, beta, g, rec, meta, heads)
    rows = len(mixed)
    mixed = mixed.reshape(rows, -1)
    solved = _solve_kernel(mixed, projected, weights, meta, heads)
    out, rec = _scan_kernel(mixed, *solved, rec, meta, heads)
    return out.reshape(rows, heads.value, heads.size), rec


def _scan_xla(
    mixed: jax.Array,
    beta: jax.Array,
    g: jax.Array,
    rec: jax.Array,
    meta: PrefillMetadata,
    heads: Heads,
) -> tuple[jax.Array, jax.Array]:
    row, column = jnp.arange(GRID)[:, None], jnp.arange(GRID)

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(a, b, precision=EXACT)

    def chunk(held: jax.Array, mixed: jax.Array, beta: jax.Array, g: jax.Array) -> Any:
        q, k, v = (x.swapaxes(0, 1) for x in gdn.split(mixed.astype(jnp.float32), heads))
        beta, g = beta.T[..., None], g.T[..., None]
        decay_mask = jnp.exp(jnp.where(column <= row, g - g.mT, -jnp.inf))
        lower = jnp.where(column < row, beta * dot(k, k.mT) * decay_mask, 0)
        inverse = jnp.eye(GRID) - jnp.where(row ^ column == 1, lower, 0)
        for level in _LEVELS:
            corner = (row ^ column) // level == 1
            inverse -= jnp.where(corner, dot(dot(inverse, lower), inverse), 0)
        update = dot(inverse, beta * (v - jnp.exp(g) * dot(k, held.mT)))
        out = jnp.exp(g) * dot(q, held.mT) + dot(dot(q, k.mT) * decay_mask, update)
        held = jnp.exp(g[:, -1:]) * held + dot((jnp.exp(g[:, -1:] - g) * update).mT, k)
        return held, out.swapaxes(0, 1).astype(mixed.dtype)

    return recurrent.scan_chunks(chunk, rec, meta, mixed, beta, g)


def _solve_kernel(
    mixed: jax.Array, projected: jax.Array, weights: Weights, meta: PrefillMetadata, heads: Heads
) -> tuple[jax.Array, jax.Array]:
    """All that does not depend on the state, for every chunk and head at once.

    Returns `solve` and `(q @ k.T) * mask` as [chunks, value, 2 * GRID, GRID], and exp(g) and
    exp(g[-1] - g) as f32[chunks, value, 2 * GRID].
    """
    backend, chunks, size, square = meta.backend, len(meta.slot), heads.size, (GRID, GRID)

    def gdn_solve(
        live: Ref,
        lengths: Ref,
        mixed: Ref,
        projected: Ref,
        rates: Ref,
        biases: Ref,
        squares: Ref,
        decays: Ref,
        qk: Ref,
        halves: Ref,
        staged: Ref,
        own: Ref,
        decay_out: Ref,
        full: Ref,
    ) -> None:
        gpu.await_previous_kernel(backend)
        chunk, head = lax.axis_index("chunk"), lax.axis_index("head")

        @pl.when(chunk * GRID < live[0])
        def _() -> None:
            for i in (0, 1):
                key = i * heads.key + gpu.div(head, heads.group)
                source = mixed.at[block(chunk, GRID), block(key, size)]
                arch.copy_in(backend, source, qk.at[block(i, GRID)], full)
            row, column = gpu.iota(square, 0), gpu.iota(square, 1)
            b, a = (
                gpu.read(projected.at[block(chunk, GRID), first + head], WGMMA.reduce(1))
                for first in (heads.b, heads.b + heads.value)
            )
            real = (
                plgpu.broadcasted_iota(jnp.int32, (GRID,), 0, layout=WGMMA.reduce(1))
                < lengths[chunk]
            )
            own[0] = beta = jnp.where(real, gpu.sigmoid(b), 0.0)
            own[2] = jnp.where(real, rates[head] * gpu.softplus(a + biases[head]), 0.0)
            log_decays = gpu.per_column(gpu.read(own.at[2], WGMMA.reduce(0)), row)
            own[1] = g = jnp.where(column <= row, log_decays, 0.0).sum(axis=1)
            decay_out[:GRID] = jnp.exp(g)
            decay_out[GRID:] = jnp.exp(own[1, GRID - 1] - g)
            arch.await_copies_in(backend, full)
            both = arch.product(backend, qk, qk.at[GRID:].transpose((1, 0)))
            qs, ks = both[:GRID], both[GRID:]
            gap = gpu.per_row(g, qs) - gpu.per_column(gpu.read(own.at[1], WGMMA.reduce(0)), qs)
            decay_mask = jnp.exp(jnp.where(column <= row, gap, -jnp.inf))
            staged[GRID:] = (qs * decay_mask).astype(staged.dtype)

            # Entries are at most 1, so float16 is safe, and has three more bits than bfloat16.
            lower = jnp.where(column < row, gpu.per_row(beta, ks) * ks * decay_mask, 0.0)
            halves[0] = lower.astype(jnp.float16)
            apart = row ^ column
            inverse = jnp.where(apart == 0, 1.0, jnp.where(apart == 1, -lower, 0.0))
            for level in _LEVELS:
                narrow = inverse.astype(jnp.float16)
                halves[1] = narrow
                arch.commit(backend)
                left = arch.product(backend, narrow, halves.at[0]).astype(jnp.float16)
                corner = (apart & -level) == level
                inverse = jnp.where(corner, -arch.product(backend, left, halves.at[1]), inverse)
            inverse *= gpu.per_column(gpu.read(own.at[0], WGMMA.reduce(0)), inverse)
            staged[:GRID] = inverse.astype(staged.dtype)
            arch.commit(backend)
            arch.copy_out(backend, staged, squares.at[chunk, head])
            arch.copy_out(backend, decay_out, decays.at[chunk, head])
            arch.await_copies_out(backend)

    scratch = {
        "qk": gpu.operand((2 * GRID, size)),
        "halves": gpu.operand((2, *square), jnp.float16),
        "staged": gpu.operand((2 * GRID, GRID)),
        "own": gpu.plain((3, GRID)),  # Each token's beta, g and log decay.
        "decay_out": gpu.plain((2 * GRID,)),
        "full": arch.copy_barrier(backend, num_arrivals=2),
    }
    out = (
        jax.ShapeDtypeStruct((chunks, heads.value, 2 * GRID, GRID), mixed.dtype),
        jax.ShapeDtypeStruct((chunks, heads.value, 2 * GRID), jnp.float32),
    )
    grid = {"chunk": chunks, "head": heads.value}
    kernel = gpu.launch(gdn_solve, backend, out, grid, scratch)
    return kernel(meta.live, meta.length, mixed, projected, weights.rate, weights.bias)


def _scan_kernel(
    mixed: jax.Array,
    squares: jax.Array,
    decays: jax.Array,
    rec: jax.Array,
    meta: PrefillMetadata,
    heads: Heads,
) -> tuple[jax.Array, jax.Array]:
    """A thread block carries 64 rows of one head's state through every chunk, in registers.

    Everything is transposed, so that the state and what follows from it are left operands.
    """
    backend, size, height = meta.backend, heads.size, 64
    pieces, stages = size // height, recurrent.scan_stages(backend)

    def gdn_scan(
        live: Ref,
        spans: tuple[Ref, Ref, Ref, Ref],
        mixed: Ref,
        squares: Ref,
        decays: Ref,
        rec: Ref,
        out: Ref,
        qk: Ref,
        vs: Ref,
        solved: Ref,
        factors: Ref,
        staged: Ref,
        full: Ref,
        empty: Ref,
    ) -> None:
        gpu.await_previous_kernel(backend)
        head, piece = lax.axis_index("head"), lax.axis_index("piece")
        chunks, warpgroup = gpu.div(live[0], GRID), lax.axis_index("warpgroup")

        def copies(chunk: jax.Array, stage: jax.Array) -> Iterable[tuple[Ref, Ref]]:
            key = gpu.div(head, heads.group)
            tokens = mixed.at[block(chunk, GRID)]
            return (
                (tokens.at[:, block(key, size)], qk.at[stage, :GRID]),
                (tokens.at[:, block(heads.key + key, size)], qk.at[stage, GRID:]),
                (
                    tokens.at[:, block((2 * heads.key + head) * pieces + piece, height)],
                    vs.at[stage],
                ),
                (squares.at[chunk, head], solved.at[stage]),
                (decays.at[chunk, head], factors.at[stage]),
            )

        def write_state(slot: jax.Array, held: jax.Array) -> None:
            rec[slot, head, block(piece, height)] = held
            if gdn_log.has_log(rec):
                pl.when(piece == 0)(lambda: gdn_log.set_length(gdn_log.log_of(rec, slot, head), 0))

        def advance(
            chunk: jax.Array, stage: jax.Array, held: jax.Array, await_inputs: Callable[[], None]
        ) -> jax.Array:
            dtype = qk.dtype
            solve, within = (solved.at[stage, block(i, GRID)].transpose((1, 0)) for i in (0, 1))
            narrow = held.astype(dtype)
            await_inputs()
            both = arch.product(backend, narrow, qk.at[stage].transpose((1, 0)))
            o, known = both[:, :GRID], both[:, GRID:]
            since, until = (
                gpu.per_column(gpu.read(factors.at[stage, block(i, GRID)], WGMMA.reduce(0)), o)
                for i in (0, 1)
            )
            values = vs.at[stage].transpose((1, 0))
            update = arch.product(backend, values, solve, (-known * since).astype(dtype), solve)
            o = arch.accumulate(backend, o * since, update.astype(dtype), within)

            def emit() -> None:
                mine = staged.at[gpu.rem(chunk, 2)]
                arch.await_copies_out(backend, but=1, read_only=True)
                gpu.write_transposed(mine, o)
                arch.commit(backend)
                arch.copy_out(
                    backend, mine, out.at[block(chunk, GRID), block(head * pieces + piece, height)]
                )

            decay, keys = factors[stage, GRID - 1], qk.at[stage, GRID:]
            added = arch.product(backend, (update * until).astype(dtype), keys, meanwhile=emit)
            return held * decay + added

        recurrent.scan_pipeline(
            backend,
            spans,
            chunks,
            warpgroup,
            (full, empty),
            (height, size),
            copies=copies,
            read_state=lambda slot: gpu.read(rec.at[slot, head, block(piece, height)], WGMMA),
            advance=advance,
            write_state=write_state,
        )

    scratch = {
        "qk": gpu.operand((stages, 2 * GRID, size)),
        "vs": gpu.operand((stages, GRID, height)),
        "solved": gpu.operand((stages, 2 * GRID, GRID)),
        "factors": gpu.plain((stages, 2 * GRID)),
        "staged": gpu.operand((2, GRID, height)),
        "full": arch.copy_barrier(backend, num_arrivals=5, num_barriers=stages),
        "empty": arch.copy_barrier(backend, num_barriers=stages),
    }
    state = jax.new_ref(rec)
    out = gpu.launch(
        gdn_scan,
        backend,
        jax.ShapeDtypeStruct((len(mixed), heads.value * size), mixed.dtype),
        {"head": heads.value, "piece": pieces},
        scratch,
        warpgroups=recurrent.scan_warpgroups(backend),
    )(
        meta.live,
        (meta.slot, meta.position, meta.first, meta.save_slot),
        mixed,
        squares,
        decays,
        state,
    )
    return out, jax.freeze(state)
