"""The sampler's two kernels, for rows that are greedy or have a top-k of at most `FEW`.

The first reads the logits once, and sums up each span of 128 tokens. The second takes a row's
candidates best first, each from the span that then leads, and samples among them.

The softmax's denominator is added within each span and then over the spans, in an order that
depends on the vocabulary's size alone. The candidates' odds are added best first.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import gpu
from pallas_kernels.gpu import LANES, Ref, block, per_row
from pallas_kernels.metadata import Metadata
from pallas_kernels.sampling_settings import (
    BIASED,
    COLDEST,
    FEW,
    NOISE_KEY,
    PENALISED,
    Field,
    Rows,
    Tables,
)
from pallas_kernels.tiles import rounded

SPAN = 128
_WORDS = SPAN // 32  # Of a span's mask.
_HEIGHT = 32  # Spans that a block of the first kernel takes.
_NEVER = -(2**31)  # Below the rank of any float.
_LARGEST = float(np.finfo(np.float32).max)


class Found(NamedTuple):
    """Each is [rows]. A token's log-probability is its logit less `row_max` less `log_sum`."""

    token: jax.Array
    row_max: jax.Array
    log_sum: jax.Array


class _Spans(NamedTuple):
    """Each is [rows, places]. The last block of a row overlaps, so some places hold no span."""

    rank: Any  # Of the best token, after penalties, bias and mask.
    peak: Any  # The largest logit.
    odds: Any  # The sum of exp(logit - peak).


class _Given(NamedTuple):
    """`Rows` and `Tables`, with the vocabulary cut into spans."""

    settings: Any
    mask: Any
    counts: Any
    bias: Any
    drafted: Any
    drafts: Any  # int32[rows]: how many of `drafted` count.


def sample(
    logits: jax.Array, meta: Metadata, rows: Rows | None = None, tables: Tables | None = None
) -> Found:
    """Of f32[rows, vocabulary]. Without `rows`, or with no small top-k, a row takes its best token.

    A dead row's results may hold anything.
    """
    size, given = logits.shape[1], None
    if rows and tables:
        mask = _in_spans(rows.mask, 0, _WORDS)
        drafts = None if rows.drafted is None else jnp.sum(rows.drafted < size, axis=1)
        counts, bias = (_in_spans(table, 0) for table in tables)
        given = _Given(rows.settings, mask, counts, bias, rows.drafted, drafts)
    logits = _in_spans(logits, -jnp.inf)
    tokens, row_max, log_sum = _choose(logits, given, meta, size, 1)
    return Found(tokens[:, 0], row_max, log_sum)


def likeliest(logits: jax.Array, count: int, meta: Metadata) -> jax.Array:
    """int32[rows, count], best first. A dead row's may hold anything."""
    return _choose(_in_spans(logits, -jnp.inf), None, meta, logits.shape[1], count)[0]


def _in_spans(x: jax.Array, padding: float, width: int = SPAN) -> jax.Array:
    """Only a vocabulary that ends inside a span, or fills no block, is padded and so copied."""
    spans = max(pl.cdiv(x.shape[1], width), _HEIGHT)
    x = jnp.pad(x, ((0, 0), (0, spans * width - x.shape[1])), constant_values=padding)
    return x.reshape(len(x), spans, width)


def _survey(logits: jax.Array, given: _Given | None, meta: Metadata) -> _Spans:
    rows, spans, _ = logits.shape
    places, layout = pl.cdiv(spans, LANES) * LANES, gpu.row_layout(lanes=8)

    def survey(live: Ref, logits: Ref, given: _Given | None, *out: Ref) -> None:
        row, tile = lax.axis_index("row"), lax.axis_index("tile")
        gpu.await_previous_kernel(meta.backend)

        @pl.when(row < live[0])
        def _() -> None:
            first = jnp.minimum(tile * _HEIGHT, spans - _HEIGHT)
            here = pl.ds(first, _HEIGHT)
            x = adjusted = gpu.read(logits.at[row, here], layout)
            if given:
                span, column = (_iota(x.shape, axis, layout) for axis in (0, 1))
                masks = (given.mask.at[row, here, i] for i in range(_WORDS))
                words = [per_row(_load(mask, layout.reduce(1)), x) for mask in masks]
                ids = (first + span) * SPAN + column
                adjusted = _adjust(x, ids, column, words, given, row, here, layout)
            peak = jnp.maximum(x.max(axis=1), -_LARGEST)  # Finite, even if no logit is.
            odds = jnp.exp(x - per_row(peak, x)).sum(axis=1)
            own = first + _iota(peak.shape, 0, layout.reduce(1)) >= tile * _HEIGHT
            rank = jnp.where(own, gpu.rank(adjusted.max(axis=1)), _NEVER)
            for ref, value in zip(out, (rank, peak, jnp.where(own, odds, 0.0)), strict=True):
                value = plgpu.layout_cast(value, layout.reduce(1))
                gpu.write_unaligned(ref.at[row, block(tile, _HEIGHT)], value)

    types = (jnp.int32, jnp.float32, jnp.float32)
    out = tuple(jax.ShapeDtypeStruct((rows, places), dtype) for dtype in types)
    grid = {"row": rows, "tile": places // _HEIGHT}
    return _Spans(*gpu.launch(survey, meta.backend, out, grid)(meta.live, logits, given))


def _choose(
    logits: jax.Array, given: _Given | None, meta: Metadata, size: int, count: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """As `Found`, with tokens of [rows, count]. Without `given` they are the likeliest."""
    surveyed = _survey(logits, given, meta)
    (rows, spans, _), places = logits.shape, surveyed.rank.shape[1]
    shared = gpu.flat_layout(places)
    # Every warp holds the whole span, and so reduces it without meeting the others.
    in_warp = gpu.row_layout().reduce(0)

    def choose(live: Ref, logits: Ref, surveyed: _Spans, given: _Given | None, *out: Ref) -> None:
        row = lax.axis_index("row")
        gpu.await_previous_kernel(meta.backend)

        def take(ranks: jax.Array, last_rank: Any, last_id: Any) -> tuple[jax.Array, Any, Any]:
            """The spans' new ranks, and the rank and id of the token that follows the last."""
            place, column = _iota((places,), 0, shared), _iota((SPAN,), 0, in_warp)
            best = ranks.max()
            leading = _least(ranks == best, place, places - 1)
            span = leading - jnp.maximum((leading & -_HEIGHT) - (spans - _HEIGHT), 0)
            x, ids = gpu.read(logits.at[row, span], in_warp), span * SPAN + column
            if given:
                words = [jnp.broadcast_to(given.mask[row, span, i], x.shape) for i in range(_WORDS)]
                x = _adjust(x, ids, column, words, given, row, span, in_warp)
            rank = gpu.rank(x)
            after = jnp.where(best == last_rank, last_id, -1)
            token = _least((rank == best) & (ids > after), ids, size - 1)
            left = (rank < best) | ((rank == best) & (ids > token))
            following = jnp.where(left, rank, _NEVER).max()
            return jnp.where(place == leading, following, ranks), best, token

        @pl.when(row < live[0])
        def _() -> None:
            ranks = _load(surveyed.rank.at[row], shared)
            peaks, odds = (gpu.read(ref.at[row], shared) for ref in surveyed[1:])
            tokens, maxima, log_sums = out
            if given:
                tokens[row, 0] = _draw(take, ranks, given.settings, row, size)
            else:
                taken = ranks, jnp.int32(_NEVER), jnp.int32(-1)
                for index in range(count):
                    taken = take(*taken)
                    tokens[row, index] = taken[2]
            row_max = peaks.max()
            total = rounded(jnp.exp(peaks - row_max) * odds).sum()
            # The logarithm is approximate, and no probability may pass 1.
            maxima[row], log_sums[row] = row_max, jnp.maximum(jnp.log(total), 0.0)

    floats = jax.ShapeDtypeStruct((rows,), jnp.float32)
    out = jax.ShapeDtypeStruct((rows, count), jnp.int32), floats, floats
    return gpu.launch(choose, meta.backend, out, {"row": rows})(meta.live, logits, surveyed, given)


def _draw(
    take: Callable[..., Any], ranks: jax.Array, settings: Ref, row: jax.Array, size: int
) -> jax.Array:
    """Top-k, then top-p of what is left, then min-p and the noise. A thread holds a candidate."""
    layout = gpu.flat_layout(LANES)
    place = _iota((LANES,), 0, layout)
    field = functools.partial(_field, settings, row, place)
    top_k, top_p = field(Field.TOP_K), field(Field.TOP_P)
    warm = settings[row, int(Field.TEMPERATURE)] >= int(np.float32(COLDEST).view(np.int32))
    count = jnp.where(warm & (top_k > 0) & (top_k <= FEW), top_k, 1)
    temperature = jnp.maximum(field(Field.TEMPERATURE), COLDEST)

    def turn(index: jax.Array, held: tuple[Any, ...]) -> tuple[Any, ...]:
        ranks, rank, token, peak, total, ids, scaled, before = held
        ranks, rank, token = take(ranks, rank, token)
        value = _value(jnp.broadcast_to(rank, peak.shape))
        peak = jnp.maximum(peak, value)
        own = (value - peak) / temperature
        ids, scaled, before = (
            jnp.where(place == index, new, old)
            for new, old in ((token, ids), (own, scaled), (total, before))
        )
        return ranks, rank, token, peak, total + jnp.exp(own), ids, scaled, before

    lowest, zeros = (gpu.filled((LANES,), value, layout) for value in (-np.inf, 0))
    start = (ranks, jnp.int32(_NEVER), jnp.int32(-1), lowest, zeros, place, zeros, zeros)
    *_, total, ids, scaled, before = lax.fori_loop(0, count, turn, start)
    wanted = jnp.where(top_p < 1, top_p * total, _LARGEST)
    kept = (place < count) & (before < wanted) & (jnp.exp(scaled) >= field(Field.MIN_P))
    noise = _gumbel([field(name) for name in NOISE_KEY], ids)
    scores = gpu.rank(jnp.where(kept | (place == 0), scaled + rounded(noise), -jnp.inf))
    return _least((scores == scores.max()) & (place < count), ids, size - 1)


def _adjust(
    x: jax.Array,
    ids: jax.Array,
    column: jax.Array,
    words: Sequence[jax.Array],
    given: _Given,
    row: jax.Array,
    spans: Any,
    layout: Any,
) -> jax.Array:
    """Penalties, bias and mask. Both kernels must get the same bits, so no product is fused."""
    field = functools.partial(_field, given.settings, row, x)
    slot, adjusted = jnp.maximum(field(Field.SLOT), 0), field(Field.ADJUSTED)

    def count_draft(index: jax.Array, counts: jax.Array) -> jax.Array:
        return jnp.where(ids == given.drafted[row, index], counts + 2, counts)

    def penalise(x: jax.Array) -> jax.Array:
        counts = _load(given.counts.at[slot, spans], layout)
        if given.drafted is not None:
            counts = lax.fori_loop(0, given.drafts[row], count_draft, counts)
        repetition = field(Field.REPETITION)
        repeated = rounded(jnp.where(x > 0, x * (1 / repetition), x * repetition))
        penalty = rounded((counts >> 1).astype(jnp.float32) * field(Field.FREQUENCY))
        penalty = jnp.where(counts > 1, penalty + field(Field.PRESENCE), penalty)
        return jnp.minimum(jnp.where(counts > 0, repeated, x) - penalty, _LARGEST)

    def add_bias(x: jax.Array) -> jax.Array:
        return x + gpu.read(given.bias.at[slot, spans], layout)

    x = lax.cond((adjusted & PENALISED) > 0, penalise, lambda x: x, x)
    x = lax.cond((adjusted & BIASED) > 0, add_bias, lambda x: x, x)
    word = words[0]
    for index in range(1, _WORDS):
        word = jnp.where(column >= 32 * index, words[index], word)
    bit = lax.bitcast_convert_type(word, jnp.int32) >> (column & 31)
    return jnp.where((bit & 1) > 0, x, -jnp.inf)


def _gumbel(seed: Sequence[jax.Array], ids: jax.Array) -> jax.Array:
    """The XLA form's noise, of the same random bits."""
    key = _threefry(*seed)
    bits = lax.bitcast_convert_type(_threefry(*key, ids, ids & 0)[0], jnp.uint32)
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The hardware's logarithm is coarse near 1, so there -log(1 - u) is taken from its series.
    series: Any = 1 / 8
    for power in range(7, 0, -1):
        series = rounded(uniform * series) + 1 / power
    return -jnp.log(jnp.where(uniform < 1 / 8, uniform * series, -jnp.log(1 - uniform)))


def _threefry(k0: jax.Array, k1: jax.Array, x0: jax.Array, x1: jax.Array) -> tuple[Any, Any]:
    """Threefry-2x32 in int32, for which Mosaic has no lowering."""
    keys = k0, k1, k0 ^ k1 ^ 0x1BD11BDA
    x0, x1 = x0 + k0, x1 + k1
    for step in range(1, 6):
        for turn in (13, 15, 26, 6) if step % 2 else (17, 29, 16, 24):
            x0 += x1
            x1 = x0 ^ ((x1 << turn) | lax.shift_right_logical(x1, 32 - turn))
        x0, x1 = x0 + keys[step % 3], x1 + keys[(step + 1) % 3] + step
    return x0, x1


def _field(settings: Ref, row: jax.Array, like: jax.Array, name: Field) -> jax.Array:
    """An integer is a scalar. Mosaic cannot bitcast one, so a float has the shape of `like`."""
    word = settings[row, int(name)]
    if name < Field.TEMPERATURE:
        return word
    return lax.bitcast_convert_type(jnp.broadcast_to(word, like.shape), jnp.float32)


def _value(rank: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(jnp.where(rank < 0, _NEVER - rank, rank), jnp.float32)


def _least(among: jax.Array, values: jax.Array, most: int) -> jax.Array:
    """Mosaic takes a warp's maximum in one step, and its minimum in five."""
    return most - jnp.maximum(jnp.where(among, most - values, 0).max(), 0)


def _load(ref: Ref, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _iota(shape: tuple[int, ...], axis: int, layout: Any) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)
