"""Row-invariant matrix products, `x @ weight.T`.

K is walked from first to last in one float32 accumulator, so neither tile sizes nor the choice of
kernel move a bit. Only `project_parts` in a decode step splits K, at places that depend on the
weight's shape alone.

The kernels take any K and N that are multiples of `GROUP`. A tile may hang over an array's edge,
where it reads zeros and writes nothing.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import activations, matmul_portable, quantised, tiled
from pallas_kernels.backend import Backend, Op
from pallas_kernels.epilogues import GROUP, Epilogue, squared_relu
from pallas_kernels.matmul_narrow import (
    NARROW_ROWS,
    halved_tiles,
    narrow_kernel,
    narrow_tiles,
    split_of,
)
from pallas_kernels.matmul_wide import wide_kernel, wide_tiles
from pallas_kernels.matrices import GateAndUp, Joined, Matrix, is_packed
from pallas_kernels.metadata import Metadata
from pallas_kernels.operands import Split
from pallas_kernels.quantised import Quantised
from pallas_kernels.tiled import Tiled
from pallas_kernels.tiles import EXACT, fenced, map_tiles


def op(n: int, k: int, *, gated: bool = False) -> Op:
    """For a weight of [n, k]. A gated one holds both gate and up."""
    whole_tiles = n % (2 * GROUP if gated else GROUP) == 0 and k % GROUP == 0
    needs = {f"sizes that are multiples of {GROUP}": whole_tiles}
    return Op.of("matmul", f"{n} x {k}", mosaic=needs, portable=needs)


def prepare(weight: Matrix, backend: Backend) -> Matrix:
    """Lays a weight out for the kernels that will multiply it. It can no longer be rearranged."""

    def lay_out(part: Any) -> Any:
        taken = isinstance(part, Quantised) and backend.has_kernel(tiled.op(part))
        return tiled.tile(part) if taken else part

    return jax.tree.map(lay_out, weight, is_leaf=lambda part: isinstance(part, Quantised))


def project(x: jax.Array, weight: Matrix, meta: Metadata, dtype: Any = None) -> jax.Array:
    """[rows, k] and [n, k] give [rows, n], in the type of `x` unless told."""
    return _project(x, weight, meta, dtype or x.dtype, Epilogue.PLAIN)


def project_gated(x: jax.Array, weight: Matrix, meta: Metadata) -> jax.Array:
    """`silu(x @ gate.T) * (x @ up.T)`: [rows, k] and an interleaved [2n, k] give [rows, n]."""
    if isinstance(weight, GateAndUp):
        halves = (project(x, half, meta, jnp.float32) for half in (weight.gate, weight.up))
        return fenced(lambda gate, up: (jax.nn.silu(gate) * up).astype(x.dtype), meta, *halves)
    return _project(x, weight, meta, x.dtype, Epilogue.GATED)


def project_squared(x: jax.Array, weight: Matrix, meta: Metadata) -> jax.Array:
    """`relu(x @ weight.T) ** 2`: [rows, k] and [n, k] give [rows, n]."""
    return _project(x, weight, meta, x.dtype, Epilogue.SQUARED)


def project_parts(x: jax.Array, weight: Matrix, meta: Metadata) -> jax.Array:
    """[rows, k] and [n, k] give the [rows, parts, n] partial sums that `add_norm` takes."""
    if meta.prefill or not _has_kernel(weight, meta.backend):
        return project(x, weight, meta)[:, None]
    n = weight.shape[0]
    if len(x) > NARROW_ROWS:
        return _wide(x, weight, meta, jnp.float32, Epilogue.PLAIN, split_of(weight))
    tiles = narrow_tiles(len(x), weight, n, meta.backend, gated=False, split=True)
    out = narrow_kernel(x, [(weight, tiles)], meta, jnp.float32, Epilogue.PLAIN)
    return out.reshape(len(x), tiles.parts, n)


def project_tile(x: jax.Array, weight: Matrix, epilogue: Epilogue, fp8: bool = False) -> jax.Array:
    """One tile in XLA, in float32. With `fp8`, `x` is rounded for a weight that is in FP8."""
    if isinstance(weight, GateAndUp):
        return jax.nn.silu(_dot(x, weight.gate, fp8)) * _dot(x, weight.up, fp8)
    total = _dot(x, weight, fp8)
    if epilogue is Epilogue.GATED:
        group = math.gcd(weight.shape[0] // 2, GROUP)
        gate, up = jnp.unstack(total.reshape(len(x), -1, 2, group), axis=2)
        return (jax.nn.silu(gate) * up).reshape(len(x), -1)
    return squared_relu(total) if epilogue is Epilogue.SQUARED else total


def _dot(x: jax.Array, weight: Matrix, fp8: bool = False) -> jax.Array:
    if fp8 and activations.is_fp8(weight):
        values, scales = activations.round_tile(x)
        return lax.optimization_barrier(_dot(values, weight)) * scales
    if isinstance(weight, Quantised):
        # Tied to the tile, or XLA could unpack every layer's weight at the start of the step.
        x, weight = lax.optimization_barrier((x, weight))
        return quantised.dot(x, weight, _dense_dot)
    return _dense_dot(x, weight)


def _dense_dot(x: jax.Array, weight: jax.Array) -> jax.Array:
    if len(x) == 1 and x.shape[1] >= 1024 and x.dtype == jnp.float32:
        return jnp.sum(weight * x, axis=1)[None]  # On a CPU, twice as fast as XLA's own choice.
    # A CPU's library repacks its right operand on every call, so that is the small one.
    # After a transpose, XLA there would widen both from bfloat16, the whole weight included.
    spec, right = ("nk,km->nm", x.T) if x.dtype == jnp.float32 else ("nk,mk->nm", x)
    right = lax.optimization_barrier(right)
    product = jnp.einsum(spec, weight, right, precision=EXACT, preferred_element_type=jnp.float32)
    return lax.optimization_barrier(product).T


def projects_in_kernels(weight: Matrix, backend: Backend, gated: bool = False) -> bool:
    """Whether `project` leaves no product to XLA."""
    parts = weight.parts if isinstance(weight, Joined) else (weight,)
    return all(_has_kernel(part, backend, gated) for part in parts)


def _has_kernel(weight: Matrix, backend: Backend, gated: bool = False) -> bool:
    if is_packed(weight):  # `prepare` has chosen.
        return isinstance(weight, Tiled)
    return backend.has_kernel(op(*weight.shape, gated=gated))


def _project(
    x: jax.Array, weight: Matrix, meta: Metadata, dtype: Any, epilogue: Epilogue
) -> jax.Array:
    gated, backend = epilogue is Epilogue.GATED, meta.backend
    parts = weight.parts if isinstance(weight, Joined) else (weight,)
    kernels = projects_in_kernels(weight, backend, gated)
    if kernels and not meta.prefill and len(x) <= NARROW_ROWS:
        tiles = [
            (part, narrow_tiles(len(x), part, weight.shape[0], backend, gated=gated, split=False))
            for part in parts
        ]
        return narrow_kernel(x, tiles, meta, dtype, epilogue)
    if len(parts) > 1:
        return jnp.concatenate([_project(x, part, meta, dtype, epilogue) for part in parts], axis=1)
    if kernels and not gated and (halves := halved_tiles(len(x), weight, backend)):
        return narrow_kernel(x, [(weight, halves)], meta, dtype, epilogue, pieces=2)
    if kernels:
        return _wide(x, weight, meta, dtype, epilogue)
    fp8 = activations.wanted(meta)
    return map_tiles(lambda x: project_tile(x, weight, epilogue, fp8).astype(dtype), meta, x)


def _wide(
    x: jax.Array,
    weight: Matrix,
    meta: Metadata,
    dtype: Any,
    epilogue: Epilogue,
    split: Split | None = None,
) -> jax.Array:
    if len(x) % NARROW_ROWS:
        raise ValueError(f"{len(x)} rows are no whole number of tiles of {NARROW_ROWS}.")
    if not meta.backend.hopper:
        return matmul_portable.wide_kernel(x, weight, meta, dtype, epilogue, split=split)
    parts = split.parts if split else 1
    tiles = wide_tiles(len(x), weight, epilogue is Epilogue.GATED, meta.backend.cores, parts)
    fp8 = activations.wanted(meta) and activations.is_fp8(weight)
    given = activations.round_kernel(x, meta) if fp8 else x
    return wide_kernel(given, weight, meta, dtype, epilogue, tiles, split=split)
