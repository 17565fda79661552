"""Samples a token from each row of logits, and gives log-probabilities.

Noise is a function of (seed, choice, position, token id). Ties go to the lowest id.

Where the kernels run, they give every row's softmax denominator, and the token of each row that is
greedy or has a top-k of at most `FEW`. XLA does the rest. A row's own settings choose its way, so
its neighbours cannot move a bit.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p

from pallas_kernels import sampling_lean
from pallas_kernels.backend import Op
from pallas_kernels.metadata import Metadata
from pallas_kernels.reductions import Cut, exact_sum, first_ids, no_cut, top_cut, top_k_ids, within
from pallas_kernels.sampling_lean import SPAN, Found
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
from pallas_kernels.tiles import fenced

_SHORT_VOCABULARY = 1024  # Up to this size, selecting a few candidates first saves XLA nothing.


def op(vocab_size: int) -> Op:
    return Op.of("sampler", f"{vocab_size} tokens", mosaic={}, portable={})


def table_size(vocab_size: int) -> int:
    """Columns of `Tables` that the kernels can read without a copy."""
    return vocab_size + -vocab_size % SPAN


def sample(
    logits: jax.Array, rows: Rows, tables: Tables, meta: Metadata, top: int, lean: bool
) -> tuple[jax.Array, jax.Array]:
    """Of f32[rows, vocabulary]: ids and log-probabilities, each [rows, 1 + top].

    The token's come first. With `lean` it is the only one, and every row must be forced, be greedy
    or have a top-k of at most `FEW`.
    """
    found = _found(logits, meta, rows, tables)
    select = functools.partial(_select, tables, top, lean)
    return fenced(select, meta, logits, rows, found)


def score(
    logits: jax.Array, forced: jax.Array, top_logprobs: jax.Array, meta: Metadata, top: int
) -> tuple[jax.Array, jax.Array]:
    """What `sample` gives if it picks `forced`. That and `top_logprobs` are by row."""

    def run(
        logits: jax.Array, forced: jax.Array, top_logprobs: jax.Array, found: Found | None
    ) -> tuple[jax.Array, jax.Array]:
        def best() -> jax.Array:
            return found.token[:, None] if found else jnp.argmax(logits, axis=1, keepdims=True)

        others = lax.cond(
            jnp.any(top_logprobs > 1),
            lambda: top_k_ids(logits, top),
            lambda: jnp.tile(best(), top),
        )
        ids = jnp.concatenate([forced[:, None], others], axis=1)
        return ids, _logprobs(logits, ids, found)

    return fenced(run, meta, logits, forced, top_logprobs, _found(logits, meta))


def likeliest(logits: jax.Array, count: int, meta: Metadata) -> jax.Array:
    """int32[rows, count], best first, for a small `count`. A dead row's may be anything."""
    if meta.backend.has_kernel(op(logits.shape[1])):
        return sampling_lean.likeliest(logits, count, meta)
    return logits.argmax(axis=1, keepdims=True) if count == 1 else top_k_ids(logits, count)


def _found(
    logits: jax.Array, meta: Metadata, rows: Rows | None = None, tables: Tables | None = None
) -> Found | None:
    if not meta.backend.has_kernel(op(logits.shape[1])):
        return None
    return sampling_lean.sample(logits, meta, rows, tables)


def _select(
    tables: Tables, top: int, lean: bool, logits: jax.Array, rows: Rows, found: Found | None
) -> tuple[jax.Array, jax.Array]:
    """Work that no row asks for is skipped, which changes no row's result."""
    field = functools.partial(_field, rows.settings)
    ids = field(Field.FORCED)  # Negative where a token has yet to be chosen.
    top_k, greedy = field(Field.TOP_K), field(Field.TEMPERATURE) < COLDEST
    few = (ids < 0) & (greedy | ((top_k > 0) & (top_k <= FEW)))
    if found:
        # A dead row's token may be anything, and a negative one would ask for the long way.
        ids = jnp.where(few, jnp.maximum(found.token[:, None], 0), ids)
    if not (found and lean):
        scaled = _scale(logits, tables, rows, ids < 0)
        shortcut = not found and logits.shape[1] > _SHORT_VOCABULARY
        if shortcut:
            among_few = lax.cond(
                jnp.any(few & ~greedy),
                lambda: _choose_among_few(scaled, rows.settings),
                lambda: jnp.argmax(scaled, axis=1, keepdims=True),
            )
            ids = jnp.where(few, among_few, ids)
        if not (shortcut and lean):
            ids = jnp.where(ids < 0, _choose_among_all(scaled, rows.settings, ids < 0), ids)
    if not lean:
        others = lax.cond(
            jnp.any(field(Field.TOP_LOGPROBS) > 0),
            lambda: top_k_ids(logits, top),
            lambda: jnp.zeros((len(ids), top), jnp.int32),
        )
        ids = jnp.concatenate([ids, others], axis=1)
    return ids, _logprobs(logits, ids, found)


def _scale(logits: jax.Array, tables: Tables, rows: Rows, asked: jax.Array) -> jax.Array:
    """For the rows in `asked`: adjusted, less the row's largest, and over the temperature."""
    field = functools.partial(_field, rows.settings)
    changed = (field(Field.ADJUSTED) > 0) | jnp.any(~rows.mask > 0, axis=1, keepdims=True)
    adjusted = lax.cond(
        jnp.any(changed & asked), lambda: _adjust(logits, tables, rows), lambda: logits
    )
    temperature = jnp.where(field(Field.TEMPERATURE) < COLDEST, 1, field(Field.TEMPERATURE))
    return lax.optimization_barrier((adjusted - adjusted.max(axis=1, keepdims=True)) / temperature)


def _field(settings: jax.Array, name: Field) -> jax.Array:
    column = settings[:, name, None]
    return lax.bitcast_convert_type(column, jnp.float32) if name >= Field.TEMPERATURE else column


def _adjust(logits: jax.Array, tables: Tables, rows: Rows) -> jax.Array:
    settings, mask, drafted = rows
    field, slot = functools.partial(_field, settings), settings[:, Field.SLOT]
    counts, repetition = tables.counts[slot, : logits.shape[1]], field(Field.REPETITION)
    if drafted is not None:
        counts = counts.at[jnp.arange(len(counts))[:, None], drafted].add(2, mode="drop")
    repeated = jnp.where(logits > 0, logits / repetition, logits * repetition)
    penalty = (counts >> 1) * field(Field.FREQUENCY) + (counts > 1) * field(Field.PRESENCE)
    penalty = lax.optimization_barrier(penalty)
    penalised = jnp.nan_to_num(jnp.where(counts > 0, repeated, logits) - penalty)
    logits = jnp.where(field(Field.ADJUSTED) & PENALISED, penalised, logits)
    bias = tables.bias[slot, : logits.shape[1]]
    logits = jnp.where(field(Field.ADJUSTED) & BIASED, logits + bias, logits)
    token = jnp.arange(logits.shape[1], dtype=jnp.uint32)
    allowed = (jnp.repeat(mask, 32, axis=1)[:, : len(token)] >> (token & 31)) & 1 > 0
    return jnp.where(allowed, logits, -jnp.inf)


def _choose_among_few(scaled: jax.Array, settings: jax.Array) -> jax.Array:
    """What `_choose_among_all` gives a greedy row, or one whose top-k is at most `FEW`."""
    field, size = functools.partial(_field, settings), scaled.shape[1]
    ids = first_ids(_rank(scaled), FEW)
    scaled = lax.optimization_barrier(jnp.take_along_axis(scaled, ids, axis=1, mode="clip"))
    place = jnp.arange(FEW)
    allowed = place < jnp.maximum(field(Field.TOP_K), 1)
    share, wanted = _shares(scaled, allowed, field(Field.TOP_P), size)
    before = jnp.where(place < place[:, None], share[:, None], 0).sum(axis=2)
    scores = _scores(scaled, allowed & ((wanted == 0) | (before < wanted)), ids, settings)
    scores = lax.optimization_barrier(scores)
    best = scores == scores.max(axis=1, keepdims=True)
    return jnp.where(best, ids, size - 1).min(axis=1, keepdims=True)


def _choose_among_all(scaled: jax.Array, settings: jax.Array, asked: jax.Array) -> jax.Array:
    """Top-k, then top-p of what is left, then min-p, for the rows in `asked`.

    No condition lies inside another, so that a CUDA graph can hold them all.
    """
    field, (rows, size) = functools.partial(_field, settings), scaled.shape
    top_k, top_p = field(Field.TOP_K).astype(jnp.uint32), field(Field.TOP_P)

    def cut_by_count() -> Cut:
        return top_cut(_rank(scaled), jnp.ones(scaled.shape, jnp.uint32), top_k)

    def cut_by_share() -> Cut:
        rank = _rank(scaled)
        return top_cut(rank, *_shares(scaled, within(rank, by_count), top_p, size))

    def choose() -> jax.Array:
        allowed = within(_rank(scaled), by_count) & within(_rank(scaled), by_share)
        scores = _scores(scaled, allowed, jnp.arange(size), settings)
        return jnp.argmax(scores, axis=1, keepdims=True)

    by_count = lax.cond(jnp.any(asked & (top_k > 0)), cut_by_count, lambda: no_cut(rows))
    by_share = lax.cond(jnp.any(asked & (top_p < 1)), cut_by_share, lambda: no_cut(rows))
    return lax.cond(jnp.any(asked), choose, lambda: jnp.zeros((rows, 1), jnp.int32))


def _rank(scaled: jax.Array) -> jax.Array:
    """Rows peak at 0, so this is 0 for the likeliest token, and larger the less likely one is."""
    return lax.bitcast_convert_type(jnp.abs(scaled), jnp.uint32)


def _shares(
    scaled: jax.Array, allowed: jax.Array, top_p: jax.Array, vocab_size: int
) -> tuple[jax.Array, jax.Array]:
    """Probabilities as integers, and how much of them top-p keeps: 0 for all."""
    odds = lax.optimization_barrier(jnp.where(allowed, jnp.exp(scaled), 0))
    share = jnp.round(odds * (2.0**31 / exact_sum(odds, vocab_size))).astype(jnp.uint32)
    wanted = top_p * share.sum(axis=1, keepdims=True).astype(jnp.float32)
    return share, jnp.where(top_p < 1, jnp.maximum(wanted.astype(jnp.uint32), 1), 0)


def _scores(
    scaled: jax.Array, allowed: jax.Array, ids: jax.Array, settings: jax.Array
) -> jax.Array:
    """Applies min-p and the noise. The token with the highest score is the sample."""
    field = functools.partial(_field, settings)
    seed = [field(name) for name in NOISE_KEY]
    greedy = field(Field.TEMPERATURE) < COLDEST
    noise = lax.optimization_barrier(jnp.where(greedy, 0, _gumbel(seed, ids.astype(jnp.uint32))))
    return jnp.where(allowed & (jnp.exp(scaled) >= field(Field.MIN_P)), scaled + noise, -jnp.inf)


def _logprobs(logits: jax.Array, ids: jax.Array, found: Found | None) -> jax.Array:
    if found:
        row_max, log_sum = found.row_max[:, None], found.log_sum[:, None]
    else:
        row_max = logits.max(axis=1, keepdims=True)
        denominator = exact_sum(lax.optimization_barrier(jnp.exp(logits - row_max)))
        log_sum = lax.optimization_barrier(jnp.log(denominator))
    return jnp.take_along_axis(logits, ids, axis=1) - row_max - log_sum


def _gumbel(seed: list[jax.Array], token: jax.Array) -> jax.Array:
    key = threefry2x32_p.bind(*(lax.bitcast_convert_type(word, jnp.uint32) for word in seed))
    bits, _ = threefry2x32_p.bind(*jnp.broadcast_arrays(*key, token, jnp.uint32(0)))
    # Small draws make the large noise, and float32 resolves those best.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))
