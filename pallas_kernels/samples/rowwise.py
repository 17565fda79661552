"""Samples of the ops that take each row alone. Nearly all of a step's rows are live.

Inputs are drawn on the device, since a weight may take gigabytes. A row has the same values in a
step of any height.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import GRID, experts, matmul, norm, rotary, router, sampling
from pallas_kernels.matrices import Matrix
from pallas_kernels.metadata import DecodeMetadata, PrefillMetadata
from pallas_kernels.quantised import Kind, Quantised
from pallas_kernels.samples.stateful import BF16, extent, ints
from pallas_kernels.sampling_settings import FEW, Field, Rows, Tables

type Step = DecodeMetadata | PrefillMetadata
_EPS = 1e-6
# Each under its own jit, so that it is traced once for steps of all heights.
_prepare = jax.jit(matmul.prepare, static_argnums=1)
_prepare_experts = jax.jit(experts.prepare, static_argnums=1)


@functools.partial(jax.jit, static_argnums=1)
def _bits(seed: int, shape: tuple[int, ...]) -> jax.Array:
    """A hash of each element's index. It compiles far quicker than `jax.random`."""
    x = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape) + (jnp.uint32(seed + 1) << 27)
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        x *= np.uint32(multiplier)
        x ^= x >> 15
    return x


def _integers(seed: int, shape: tuple[int, ...], low: int, high: int) -> jax.Array:
    """From `low` to `high`, inclusive."""
    return (_bits(seed, shape) % (high - low + 1)).astype(jnp.int32) + low


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _noise(seed: int, shape: tuple[int, ...], dtype: Any = BF16, scale: float = 1.0) -> jax.Array:
    """Uniform, with a standard deviation of about `scale`."""
    values = _integers(seed, shape, -4096, 4096).astype(jnp.float32) * (scale / 2365)
    return lax.optimization_barrier(values.astype(dtype))


def _filled(meta: Step) -> tuple[Step, int, int]:
    """The step with its last chunk or its last three rows dead, its height, and its live rows."""
    height = extent(meta)[0]
    live = height - (GRID if meta.prefill else 3)
    return meta.replace(live=ints(live)), height, live


@functools.partial(jax.jit, static_argnums=(1, 3, 4))
def _rows(seed: int, height: int, live: int, shape: tuple[int, ...], dtype: Any = BF16) -> Any:
    alive = lax.broadcasted_iota(jnp.int32, (height, *shape), 0) < live
    drawn = _noise(seed, (height, *shape), dtype)
    return lax.optimization_barrier(jnp.where(alive, drawn, jnp.nan))


def _quantised(seed: int, like: Quantised) -> Quantised:
    """Scales have few bits, so that the kernels lose nothing by rounding them to bfloat16."""
    scheme, k = like.scheme, like.shape[-1]
    codes = [_bits(seed + i, plane.shape) for i, plane in enumerate(like.codes)]
    if scheme.kind is Kind.FLOAT and scheme.bits == 8:  # Clears the last bit of each NaN.
        codes[0] ^= ((codes[0] & 0x7F7F7F7F) + 0x01010101) >> 7 & 0x01010101
    # The outermost multipliers bring the weights to their usual size.
    outermost = ["factors"]
    if like.factors is None:
        outermost = ["scales" if like.super_scales is None else "super_scales"]
        outermost += ["offsets" if like.super_offsets is None else "super_offsets"]
    arrays = {}
    for i, name in enumerate(("scales", "offsets", "factors", "super_scales", "super_offsets")):
        if (array := getattr(like, name)) is not None:
            size = 2.0 ** -(scheme.bits + 6) if name in outermost else 1
            arrays[name] = (_integers(seed + 3 + i, array.shape, 1, 7) * size).astype(array.dtype)
    if like.zeros is not None:
        zeros = _integers(seed + 8, like.zeros.shape, 0, 2**scheme.bits - 1)
        arrays["zeros"] = zeros.astype(like.zeros.dtype)
    if like.group_index is not None:
        index = np.random.default_rng(seed).permutation(k).astype(np.int32) // scheme.group
        arrays["group_index"] = jnp.broadcast_to(index, like.group_index.shape)
    return like.replace(codes=tuple(codes), **arrays)


def _weights(like: Any) -> Any:
    """Matrices with the shapes and formats of `like`, before they are laid out for a kernel."""
    shapes, structure = jax.tree.flatten(like)
    return _draw_weights(tuple(shapes), structure)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw_weights(shapes: tuple[Any, ...], structure: Any) -> Any:
    like = jax.tree.unflatten(structure, shapes)
    parts, tree = jax.tree.flatten(like, is_leaf=lambda node: isinstance(node, Quantised))
    drawn = (
        _quantised(seed, part)
        if isinstance(part, Quantised)
        else _noise(seed, part.shape, part.dtype, part.shape[-1] ** -0.5)
        for seed, part in enumerate(parts, 8)
    )
    return lax.optimization_barrier(jax.tree.unflatten(tree, drawn))


def _total(parts: jax.Array) -> jax.Array:
    """Adds [rows, parts, width] first to last, as `add_norm` does."""
    return functools.reduce(operator.add, jnp.unstack(parts.astype(jnp.float32), axis=1))


def project(meta: Step, like: Matrix, how: str) -> jax.Array:
    """`how` is "plain", "float32", "gated", "squared" or "parts"."""
    meta, height, live = _filled(meta)
    x, weight = (
        _rows(0, height, live, like.shape[-1:]),
        _prepare(_weights(like), meta.backend),
    )
    functions: dict[str, Any] = {
        "plain": matmul.project,
        "float32": functools.partial(matmul.project, dtype=jnp.float32),
        "gated": matmul.project_gated,
        "squared": matmul.project_squared,
        "parts": lambda *given: _total(matmul.project_parts(*given)),
    }
    return functions[how](x, weight, meta)[:live]


def add_norm(meta: Step, width: int) -> Any:
    meta, height, live = _filled(meta)
    count, dtype = (1, BF16) if meta.prefill else (4, jnp.float32)
    residual, parts = (
        _rows(0, height, live, (width,)),
        _rows(1, height, live, (count, width), dtype),
    )
    added, normed = norm.add_norm(residual, parts, _noise(2, (width,), jnp.float32), meta, _EPS)
    return added[:live], normed[:live]


def gated_norm(meta: Step, heads: int, size: int, gate_head: int, columns: int) -> jax.Array:
    meta, height, live = _filled(meta)
    x, projected = _rows(0, height, live, (heads, size)), _rows(1, height, live, (columns,))
    scale = _noise(2, (size,), jnp.float32)
    return norm.gated_norm(x, projected, gate_head, scale, meta, _EPS)[:live]


def grouped_norm(meta: Step, groups: int, size: int, gate: int, columns: int) -> jax.Array:
    meta, height, live = _filled(meta)
    x = _rows(0, height, live, (groups * size,), BF16 if meta.prefill else jnp.float32)
    projected, scale = _rows(1, height, live, (columns,)), _noise(2, (groups, size), jnp.float32)
    return norm.grouped_norm(x, projected, gate, scale, meta, _EPS)[:live]


def rotate(meta: Step, heads: int, size: int, columns: int, normed: bool) -> jax.Array:
    meta, height, live = _filled(meta)
    cos, sin = (_noise(seed, (height, size // 2), jnp.float32, 0.5) for seed in (0, 1))
    scales = (_noise(2, (heads, size), jnp.float32), _EPS) if normed else None
    return rotary.rotate(_rows(3, height, live, (columns,)), cos, sin, heads, meta, scales)[:live]


def route(meta: Step, width: int, routing: router.Routing) -> Any:
    """Logits are exact in any order, and the bias only bars experts, so no choice is close."""
    meta, height, live = _filled(meta)
    x = _integers(0, (height, width), -1, 1).astype(BF16)
    weight = (_integers(1, (routing.columns, width), -3, 3) / 128).astype(BF16)
    bias = jnp.where(_integers(2, (routing.columns,), 0, 3) == 0, -1.0, 0.0)
    x, weight, bias = lax.optimization_barrier((x, weight, bias))
    routes = router.route(x, weight, bias, meta, routing)
    return routes.experts.T[:live], routes.weights.T[:live]


def sample(meta: Step, vocab_size: int) -> Any:
    """Rows of every kind that the kernels serve. Logits are coarse, so that many tie."""
    meta, height, live = _filled(meta)
    shape, slots = (height, vocab_size), (3, vocab_size)
    logits = (_integers(0, shape, -24, 24) + _integers(1, shape, -24, 24)) / 4
    choices: dict[Field, Any] = {
        Field.SLOT: (0, 1, 2),
        Field.POSITION: range(1, 8),
        Field.FORCED: (-1,),
        Field.ADJUSTED: (3, 0, 1, 2, 0),
        Field.SEED_LOW: range(-5, 6),
        Field.TOP_K: (20, FEW, 3, 20),
        Field.TEMPERATURE: (0.6, 1, 1.5, 0, 0.6, 1, 2),
        Field.TOP_P: (0.953, 1, 0.617),
        Field.MIN_P: (0, 0, 0, 0, 0.3),
        Field.PRESENCE: (1.5,),
        Field.FREQUENCY: (0.25, 0),
        Field.REPETITION: (1, 1, 2),
    }
    settings = np.zeros((height, len(Field)), np.int32)
    for name, values in choices.items():
        column = np.array(values, np.float32 if name >= Field.TEMPERATURE else np.int32)
        settings[:, name] = np.resize(column.view(np.int32), height)
    words = (height, -(-vocab_size // 32))
    drafted = logits.argmax(axis=1)[:, None] + jnp.array([0, vocab_size])
    rows = Rows(jnp.asarray(settings), _bits(3, words) | _bits(4, words), drafted)
    tables = Tables(jnp.maximum(_integers(5, slots, -5, 5), 0), _integers(6, slots, -4, 4) / 4)
    logits, rows, tables = lax.optimization_barrier((logits, rows, tables))
    ids, logprobs = sampling.sample(logits, rows, tables, meta, 0, lean=True)
    return ids[:live], logprobs[:live], sampling.likeliest(logits, 3, meta)[:live]


def mix(meta: Step, like: experts.Weights, per_token: int) -> jax.Array:
    """Every other row takes the same experts, which thus fill several tiles."""
    meta, height, live = _filled(meta)
    count, _, width = like.up.shape
    first = _integers(1, (height,), 0, count - 1) * (jnp.arange(height) % 2)
    chosen = (first + jnp.arange(per_token)[:, None]) % count
    shares = _noise(2, (height, per_token), jnp.float32, 0.1).T + 0.3
    routes = lax.optimization_barrier(router.Routes(chosen, shares))
    weights = _prepare_experts(_weights(like), meta.backend)
    return _total(experts.mix(_rows(0, height, live, (width,)), routes, weights, meta))[:live]
