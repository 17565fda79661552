"""Small inputs for the ops that have state. A sample runs one op and gives its live results.

Each takes the metadata of a step, and the op's shapes. A step has the same live rows at any
height. Whatever the op must not read is NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import (
    GRID,
    attention,
    convolution,
    fp8_cache,
    full_attention,
    gdn,
    gdn_log,
    gdn_scan,
    gdn_step,
    mamba,
    mamba_scan,
    mamba_step,
    ring,
)
from pallas_kernels.backend import Backend
from pallas_kernels.metadata import (
    DecodeMetadata,
    ForcedMetadata,
    Metadata,
    PrefillMetadata,
    VerifyMetadata,
)
from pallas_kernels.recurrent import TAPS, RecurrentState

BF16 = jnp.bfloat16
_PAGES = np.random.default_rng(0).permutation(60).reshape(3, 20)
_MOST_DRAWN = 4 * GRID  # No step has more live rows.


def normal(seed: int, *shape: int, dtype: Any = BF16, scale: float = 1.0) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape) * scale, dtype)


def _taps(*shape: int) -> jax.Array:
    return convolution.exact_taps(normal(1, *shape, dtype=jnp.float32, scale=0.5), BF16)


def ints(*values: int) -> jax.Array:
    return jnp.array(values, jnp.int32)


def _padded(size: int, *values: int, dead: int = 0) -> jax.Array:
    return ints(*values, *[dead] * (size - len(values)))


def _with_dead_rows(x: jax.Array, height: int) -> jax.Array:
    padding = [(0, height - len(x))] + [(0, 0)] * (x.ndim - 1)
    return x if len(x) == height else jnp.pad(x, padding, constant_values=jnp.nan)


def activations(seed: int, height: int, live: int, *shape: int, dtype: Any = BF16) -> jax.Array:
    drawn = normal(seed, min(height, _MOST_DRAWN), *shape, dtype=dtype)
    return _with_dead_rows(drawn.at[live:].set(jnp.nan), height)


def chunks(backend: Backend, height: int = 4 * GRID) -> PrefillMetadata:
    """A fresh span with a checkpoint inside, a resumed two-token span, and dead chunks."""
    count = height // GRID
    return PrefillMetadata(
        live=ints(3 * GRID),
        backend=backend,
        slot=_padded(count, 1, 1, 0),
        position=_padded(count, 0, 64, 192),
        pages=jnp.asarray(_PAGES, jnp.int32),
        length=_padded(count, 64, 40, 2),
        first=_padded(count, 1, 0, 1),
        save_slot=_padded(count, 3, 1, 0, dead=-1),
    )


def rows(backend: Backend, height: int = 8) -> DecodeMetadata:
    """Rows at the start of a page, within the first page, and past one round of the splits."""
    return DecodeMetadata(
        live=ints(3),
        backend=backend,
        slot=_padded(height, 2, 0, 1),
        position=_padded(height, 128, 5, 1150),
        pages=jnp.asarray(_PAGES, jnp.int32),
    )


def runs(backend: Backend, height: int = 24) -> VerifyMetadata:
    """Three runs; the last ends with the live rows."""
    return VerifyMetadata(
        live=ints(20),
        backend=backend,
        slot=_padded(height, *[2] * 3, 0, *[1] * 16),
        position=_padded(height, 126, 127, 128, 5, *range(1140, 1156)),
        pages=jnp.asarray(_PAGES, jnp.int32),
        count=_padded(height, 3, 0, 0, 1, 16),
    )


def forced(backend: Backend, height: int = 24) -> ForcedMetadata:
    return ForcedMetadata(**vars(runs(backend, height)))


def cut(meta: VerifyMetadata) -> VerifyMetadata:
    """Accepts 1, 0 and 9 drafts, or all that is forced."""
    if isinstance(meta, ForcedMetadata):
        return meta
    return meta.replace(count=_padded(len(meta.slot), 2, 0, 0, 1, 10))


def sequences(backend: Backend, count: int = 3) -> ring.RingMetadata:
    """A ring that has wrapped, one that ends inside its second page, and dead sequences."""
    slot, end = _padded(count, 2, 0, dead=1), _padded(count, 470, 70, dead=9)
    return ring.RingMetadata(ints(2), backend, slot=slot, end=end)


def extent(meta: DecodeMetadata | PrefillMetadata) -> tuple[int, int]:
    """The rows of one of the steps above, and how many are live."""
    if isinstance(meta, PrefillMetadata):
        return len(meta.slot) * GRID, 3 * GRID
    return len(meta.slot), 20 if isinstance(meta, VerifyMetadata) else 3


def attend(
    meta: DecodeMetadata | PrefillMetadata, heads: attention.Heads, fp8: bool = False
) -> jax.Array:
    """With `fp8`, over the pages of an FP8 cache."""
    height, live = extent(meta)
    # Only what lies before each span or row is valid.
    valid = np.zeros((_PAGES.size, GRID), bool)
    for slot, length in ({0: 192} if meta.prefill else {2: 128, 0: 5, 1: 1150}).items():
        position = np.arange(length)
        valid[_PAGES[slot, position // GRID], position % GRID] = True
    pool = normal(0, _PAGES.size, 1 + 2 * heads.kv, GRID, heads.size)
    pool = jnp.where(valid[:, None, :, None], pool, jnp.nan)
    if fp8:  # Magnitudes at which rows differ in their scales.
        magnitudes = jnp.asarray(np.resize([0.01, 0.3, 1], (GRID, 1)), BF16)
        pool = fp8_cache.encode(lax.optimization_barrier(pool) * magnitudes)
    else:
        pool = lax.bitcast_convert_type(pool, meta.backend.storage(jnp.dtype(BF16)))
    rotated = activations(1, height, live, (heads.query + heads.kv) * heads.size)
    projected = activations(2, height, live, (heads.gate + heads.query) * heads.size)
    return attention.attend(rotated, projected, pool, ints(1), meta, heads)[0][:live]


def ring_attend(
    meta: ring.RingMetadata, heads: attention.Heads, height: int, mask: dict[str, Any]
) -> jax.Array:
    """`mask` has the keywords of `ring.mask_spec`."""
    held = normal(0, 3, 4 * heads.kv, 3 * GRID, heads.size)
    held = held.at[0, :, 70:].set(jnp.nan).at[1].set(jnp.nan)
    count = len(meta.slot)
    rotated = activations(1, count, 2, height, (heads.query + heads.kv) * heads.size)
    projected = activations(2, count, 2, height, (heads.gate + heads.query) * heads.size)
    out = ring.attend(rotated, projected, held, ring.mask_spec(heads.kv, **mask), meta, heads)
    return out[:2].reshape(-1, heads.size)


def attend_fully(meta: Metadata, heads: int, size: int) -> jax.Array:
    """Keys past the count are finite to the end of their block, and NaN after it."""
    backend, kv = meta.backend, normal(1, 512, 2 * heads, size).at[256:].set(jnp.nan)
    kv = lax.bitcast_convert_type(kv, backend.storage(jnp.dtype(BF16)))
    return full_attention.attend(normal(0, 256, heads, size), kv, ints(150), size**-0.5, backend)


def _state(
    meta: DecodeMetadata | PrefillMetadata, tiles: tuple[int, int], *matrix: int, scale: float
) -> RecurrentState:
    """Four slots, of which those that the step resumes are valid."""
    state = RecurrentState(
        conv=normal(4, 4, TAPS, *tiles), rec=normal(5, 4, *matrix, dtype=jnp.float32, scale=scale)
    )
    return jax.tree.map(lambda leaf: leaf.at[1 if meta.prefill else 3 :].set(jnp.nan), state)


def gdn_inputs(
    meta: DecodeMetadata | PrefillMetadata, heads: gdn.Heads, columns: int
) -> tuple[jax.Array, gdn.Weights, RecurrentState]:
    """`columns` are those of the layer's projection."""
    weights = gdn.Weights(
        taps=_taps(TAPS, heads.mixed, heads.size),
        rate=-jnp.asarray(np.geomspace(0.002, 4, heads.value), jnp.float32),
        bias=normal(2, heads.value, dtype=jnp.float32),
        scale=normal(3, heads.size, dtype=jnp.float32),
    )
    state = _state(meta, (heads.mixed, heads.size), heads.value, heads.size, heads.size, scale=0.1)
    # A shared offset makes the keys alike, which is the hard case for the inverse.
    return activations(0, *extent(meta), columns) + normal(6, columns), weights, state


def with_logs(rec: jax.Array, heads: gdn.Heads, backend: Backend) -> jax.Array:
    """Logs of which the first is full. A back end that keeps none gets their updates taken in."""
    shape = (len(rec), heads.value, gdn_log.CAPACITY)
    keys, deltas = (normal(i, *shape, heads.size, dtype=jnp.float32, scale=0.1) for i in (8, 9))
    decays = jnp.asarray(np.random.default_rng(10).uniform(0.5, 1, shape), jnp.float32)
    lengths = np.array([gdn_log.CAPACITY, 2, 0, np.nan], np.float32)[:, None, None]
    used = np.arange(gdn_log.CAPACITY) < lengths
    if not backend.has_kernel(gdn.op(heads)):
        for i in range(gdn_log.CAPACITY):
            added = deltas[:, :, i, :, None] * keys[:, :, i, None]
            rec = jnp.where(used[..., i, None, None], rec * decays[..., i, None, None] + added, rec)
        return rec
    header = jnp.full((*shape[:2], 1, heads.size), jnp.nan).at[..., 0].set(lengths)
    header = header.at[..., 0, 1 : 1 + gdn_log.CAPACITY].set(jnp.where(used, decays, jnp.nan))
    vectors = (jnp.where(used[..., None], each, jnp.nan) for each in (keys, deltas))
    return jnp.concatenate([rec, header, *vectors], axis=2)


def with_stale_logs(rec: jax.Array, heads: gdn.Heads, backend: Backend) -> jax.Array:
    """Logs that earlier sequences left, which a prefill must empty."""
    extra = gdn_log.ROWS * backend.has_kernel(gdn.op(heads))
    return jnp.pad(rec, ((0, 0), (0, 0), (0, extra), (0, 0)), constant_values=1)


def flushed(rec: jax.Array, slots: tuple[int, ...], backend: Backend) -> jax.Array:
    """Those slots' matrices, as snapshots would have them."""
    for slot in slots if gdn_log.has_log(rec) else ():
        rec = gdn_log.flush(rec, jnp.int32(slot), backend)
    return rec[ints(*slots), :, : rec.shape[-1]]


def convolve(meta: PrefillMetadata, heads: gdn.Heads, columns: int) -> Any:
    projected, weights, state = gdn_inputs(meta, heads, columns)
    mixed, conv = convolution.convolve(projected, weights.taps, state.conv, meta, heads.key)
    return mixed[: 3 * GRID], conv[ints(0, 1, 3)]


def scan(meta: PrefillMetadata, heads: gdn.Heads, columns: int) -> Any:
    projected, weights, state = gdn_inputs(meta, heads, columns)
    # Normed on the host, since XLA's sums could follow the height of the step.
    x = np.random.default_rng(7).normal(size=(1 + 3 * GRID, heads.mixed, heads.size))
    x = x[0] + x[1:]
    x[:, : 2 * heads.key] /= np.linalg.norm(x[:, : 2 * heads.key], axis=2, keepdims=True)
    mixed = _with_dead_rows(jnp.asarray(x, BF16), len(projected))
    rec = with_stale_logs(state.rec, heads, meta.backend)
    out, rec = gdn_scan.scan(mixed, projected, weights, rec, meta, heads)
    return out[: 3 * GRID], flushed(rec, (0, 1, 3), meta.backend)


def recur(meta: DecodeMetadata, heads: gdn.Heads, columns: int) -> Any:
    """A decode step, and the commit of one that verifies."""
    projected, weights, state = gdn_inputs(meta, heads, columns)
    state = state.replace(rec=with_logs(state.rec, heads, meta.backend))
    projected, state, ahead = gdn_step.look_ahead(projected, state, meta)
    if ahead:  # In place of the projection, a kernel that changes nothing: that log is empty.
        state = state.replace(rec=gdn_log.flush(state.rec, jnp.int32(2), meta.backend))
    out, state = gdn_step.step(projected, weights, state, meta, heads, 1e-6, ahead)
    if isinstance(meta, VerifyMetadata):
        state = gdn_step.commit(state.pending, weights, state.state, cut(meta), heads, 1e-6)
    return out[: extent(meta)[1]], state.conv[:3], flushed(state.rec, (0, 1, 2), meta.backend)


def mamba_inputs(
    meta: DecodeMetadata | PrefillMetadata, heads: mamba.Heads, columns: int
) -> tuple[jax.Array, mamba.Weights, RecurrentState]:
    weights = mamba.Weights(
        taps=_taps(TAPS + 1, *heads.tiles),
        rate=-jnp.asarray(np.geomspace(0.002, 4, heads.count), jnp.float32),
        bias=jnp.linspace(-8, 2, heads.count),
        skip=normal(3, heads.count, dtype=jnp.float32),
    )
    state = _state(meta, heads.tiles, heads.count, heads.size, heads.state, scale=0.3)
    return activations(0, *extent(meta), columns), weights, state


def convolve_with_bias(meta: PrefillMetadata, heads: mamba.Heads, columns: int) -> Any:
    projected, weights, state = mamba_inputs(meta, heads, columns)
    mixed, conv = convolution.convolve(projected, weights.taps, state.conv, meta)
    return mixed[: 3 * GRID], conv[ints(0, 1, 3)]


def scan_mamba(meta: PrefillMetadata, heads: mamba.Heads, columns: int) -> Any:
    projected, weights, state = mamba_inputs(meta, heads, columns)
    mixed = projected[:, : heads.mixed] / 2
    out, rec = mamba_scan.scan(mixed, projected, weights, state.rec, meta, heads)
    return out[: 3 * GRID], rec[ints(0, 1, 3)]


def recur_mamba(meta: DecodeMetadata, heads: mamba.Heads, columns: int) -> Any:
    projected, weights, state = mamba_inputs(meta, heads, columns)
    out, state = mamba_step.step(projected, weights, state, meta, heads)
    if isinstance(meta, VerifyMetadata):
        state = mamba_step.commit(state.pending, weights, state.state, cut(meta), heads)
    return out[: extent(meta)[1]], state.conv[:3], state.rec[:3]
