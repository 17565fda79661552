"""Samples tokens on the device.

Noise is a function of (seed, choice, position, token id). Ties go to the lowest id.
"""

import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from flax import struct
from jax import lax
from jax.extend.random import threefry2x32_p

from kapitsa_jax.interface.requests import MAX_TOP_LOGPROBS, Sampling, Token, Tokens
from pallas_kernels.metadata import Metadata
from pallas_kernels.reductions import Cut, exact_sum, first_ids, no_cut, top_cut, top_k_ids, within
from pallas_kernels.tiles import fenced

# Below this temperature the scaled logits would overflow, and sampling is greedy anyway.
_COLDEST = 1e-6
FEW = 64  # Up to this top-k, the candidates are selected once and the rest is done on them.
_SHORT_VOCABULARY = 1024  # Up to this size, that saves nothing.


class Field(enum.IntEnum):
    """The columns of a row of settings, all int32. Those from TEMPERATURE on hold float32 bits."""

    SLOT = 0  # The slot that records the token; negative for none.
    POSITION = enum.auto()  # Of the token that is sampled.
    FORCED = enum.auto()  # A token to score instead of sampling one; else negative.
    ADJUSTED = enum.auto()  # Whether the slot's counts and bias apply.
    SEED_LOW = enum.auto()
    SEED_HIGH = enum.auto()
    CHOICE = enum.auto()
    TOP_K = enum.auto()
    TOP_LOGPROBS = enum.auto()
    TEMPERATURE = enum.auto()
    TOP_P = enum.auto()
    MIN_P = enum.auto()
    PRESENCE = enum.auto()
    FREQUENCY = enum.auto()
    REPETITION = enum.auto()


class SamplerState(struct.PyTreeNode):
    last: jax.Array  # int32[slots]: the last sampled token.
    counts: jax.Array  # int32[slots, vocabulary]: twice the times generated, plus 1 if prompted.
    bias: jax.Array  # f32[slots, vocabulary]


def initial_state(slots: int, vocab_size: int) -> SamplerState:
    shape = (slots, vocab_size)
    return SamplerState(
        jnp.zeros(slots, jnp.int32), jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32)
    )


def is_adjusted(sampling: Sampling) -> bool:
    penalties = sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty
    return penalties != (0, 0, 1) or bool(sampling.logit_bias)


def is_greedy_only(sampling: Sampling) -> bool:
    """Whether the greedy program, which only takes the largest logit, gives all that is asked."""
    greedy = sampling.temperature < _COLDEST
    return greedy and not sampling.top_logprobs and not is_adjusted(sampling)


def encode(sampling: Sampling) -> npt.NDArray[np.int32]:
    """A row of settings. The caller fills in SLOT and POSITION."""
    s, word = sampling, 1 << 32
    integers = [-1, 0, -1, is_adjusted(s), s.seed, s.seed >> 32, s.choice, min(s.top_k, 1 << 30)]
    integers += [s.top_logprobs]
    floats = [s.temperature, s.top_p, s.min_p]
    floats += [s.presence_penalty, s.frequency_penalty, s.repetition_penalty]
    words = np.array([value % word for value in integers], np.uint32)
    return np.concatenate([words.view(np.int32), np.array(floats, np.float32).view(np.int32)])


def adjustments(
    sampling: Sampling, prompt: Tokens, generated: Tokens, vocab_size: int
) -> tuple[npt.NDArray[np.int32], npt.NDArray[np.float32]]:
    """A slot's rows of `counts` and `bias`."""
    counts = 2 * np.bincount(generated, minlength=vocab_size).astype(np.int32)
    counts[prompt] |= 1
    bias = np.zeros(vocab_size, np.float32)
    for token, value in sampling.logit_bias:
        bias[token] = value
    return counts, bias


def decode_rows(rows: npt.NDArray[np.int32], top_logprobs: int) -> list[Token]:
    """`decode` of each row, in a fraction of the time."""
    wanted = rows[..., : top_logprobs + 1]
    each = zip(wanted[:, 0].tolist(), wanted[:, 1].view(np.float32).tolist(), strict=True)
    pairs = (tuple(zip(ids, logprobs, strict=True)) for ids, logprobs in each)
    return [Token(*row[0], row[1:]) for row in pairs]


def decode(row: npt.NDArray[np.int32], top_logprobs: int) -> Token:
    """Reads one row of what `sample` returns."""
    ids, logprobs = row[0].tolist(), row[1].view(np.float32).tolist()
    return Token(
        ids[0], logprobs[0], tuple(zip(ids[1 : top_logprobs + 1], logprobs[1:], strict=False))
    )


def score(
    logits: jax.Array, forced: jax.Array, top_logprobs: jax.Array, meta: Metadata
) -> jax.Array:
    """What `select_tokens` gives if it picks `forced`. That and `top_logprobs` are by row."""
    return _pack(*fenced(_forced, meta, logits, forced[:, None], top_logprobs[:, None]))


def sample(
    logits: jax.Array,
    state: SamplerState,
    settings: jax.Array,
    mask: jax.Array | None,
    meta: Metadata,
) -> tuple[SamplerState, jax.Array]:
    """Runs `select_tokens`, and records each row's token in its slot's state."""
    slot = settings[:, Field.SLOT]
    slot = jnp.where((jnp.arange(len(slot)) < meta.live) & (slot >= 0), slot, len(state.last))
    out = select_tokens(logits, state, settings, mask, meta)
    return record(state, out[:, 0, 0], None if mask is None else slot, slot), out


def select_tokens(
    logits: jax.Array,
    state: SamplerState,
    settings: jax.Array,
    mask: jax.Array | None,
    meta: Metadata,
    drafted: jax.Array | None = None,
) -> jax.Array:
    """Samples a token for each row of f32[rows, vocabulary].

    mask: uint32[rows, vocabulary / 32], a bit for each token allowed; None means greedy only.
    drafted: int32[rows, any], tokens that count as generated too, or ids past the vocabulary.
    Returns int32[rows, 2, n]: ids above the bits of their log-probabilities, first the token's and
    then the likeliest tokens'.
    """
    if mask is None:
        ids, logprobs = fenced(_greedy, meta, logits)
    else:
        full = functools.partial(_full, state)
        ids, logprobs = fenced(full, meta, logits, settings, mask, drafted)
    return _pack(ids, logprobs)


def record(
    state: SamplerState, ids: jax.Array, counted: jax.Array | None, last: jax.Array
) -> SamplerState:
    """Counts ids for the slots in `counted`; sets `last`. Slots out of range are skipped."""
    if counted is not None:
        state = state.replace(counts=state.counts.at[counted, ids].add(2, mode="drop"))
    return state.replace(last=state.last.at[last].set(ids, mode="drop"))


def _pack(ids: jax.Array, logprobs: jax.Array) -> jax.Array:
    return jnp.stack([ids, lax.bitcast_convert_type(logprobs, jnp.int32)], axis=1)


def _forced(
    logits: jax.Array, forced: jax.Array, top_logprobs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    likeliest = lax.cond(
        jnp.any(top_logprobs > 1),
        lambda: top_k_ids(logits, MAX_TOP_LOGPROBS),
        lambda: jnp.tile(jnp.argmax(logits, axis=1, keepdims=True), MAX_TOP_LOGPROBS),
    )
    ids = jnp.concatenate([forced, likeliest], axis=1)
    return ids, _logprobs(logits, ids)


def _greedy(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    ids = jnp.argmax(logits, axis=1, keepdims=True)
    return ids, _logprobs(logits, ids)


def _full(
    state: SamplerState, logits: jax.Array, settings: jax.Array, mask: jax.Array, drafted: Any
) -> tuple[jax.Array, jax.Array]:
    """Work that no row asks for is skipped, which changes no row's result."""
    field = functools.partial(_field, settings)
    adjusted = lax.cond(
        jnp.any(field(Field.ADJUSTED) > 0) | jnp.any(~mask > 0),
        lambda: _adjust(logits, state, settings, mask, drafted),
        lambda: logits,
    )
    greedy = field(Field.TEMPERATURE) < _COLDEST
    temperature = jnp.where(greedy, 1, field(Field.TEMPERATURE))
    scaled = (adjusted - adjusted.max(axis=1, keepdims=True)) / temperature
    scaled = lax.optimization_barrier(scaled)
    chosen = field(Field.FORCED)  # Negative where a token has yet to be chosen.
    if logits.shape[1] > _SHORT_VOCABULARY:
        # A row's own settings choose its way, so its neighbours cannot move a bit.
        few = greedy | ((field(Field.TOP_K) > 0) & (field(Field.TOP_K) <= FEW))
        chosen = jnp.where(few & (chosen < 0), _choose_among_few(scaled, settings), chosen)
    chosen = jnp.where(chosen < 0, _choose_among_all(scaled, settings, chosen < 0), chosen)
    likeliest = lax.cond(
        jnp.any(field(Field.TOP_LOGPROBS) > 0),
        lambda: top_k_ids(logits, MAX_TOP_LOGPROBS),
        lambda: jnp.zeros((len(chosen), MAX_TOP_LOGPROBS), jnp.int32),
    )
    ids = jnp.concatenate([chosen, likeliest], axis=1)
    return ids, _logprobs(logits, ids)


def _field(settings: jax.Array, name: Field) -> jax.Array:
    column = settings[:, name, None]
    return lax.bitcast_convert_type(column, jnp.float32) if name >= Field.TEMPERATURE else column


def _adjust(
    logits: jax.Array, state: SamplerState, settings: jax.Array, mask: jax.Array, drafted: Any
) -> jax.Array:
    field, slot = functools.partial(_field, settings), settings[:, Field.SLOT]
    counts, repetition = state.counts[slot], field(Field.REPETITION)
    if drafted is not None:
        counts = counts.at[jnp.arange(len(counts))[:, None], drafted].add(2, mode="drop")
    repeated = jnp.where(logits > 0, logits / repetition, logits * repetition)
    penalty = (counts >> 1) * field(Field.FREQUENCY) + (counts > 1) * field(Field.PRESENCE)
    penalty = lax.optimization_barrier(penalty)
    adjusted = jnp.nan_to_num(jnp.where(counts > 0, repeated, logits) - penalty + state.bias[slot])
    token = jnp.arange(logits.shape[1], dtype=jnp.uint32)
    allowed = (jnp.repeat(mask, 32, axis=1)[:, : len(token)] >> (token & 31)) & 1 > 0
    return jnp.where(allowed, jnp.where(field(Field.ADJUSTED) > 0, adjusted, logits), -jnp.inf)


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
    seed = [field(f) for f in (Field.SEED_HIGH, Field.SEED_LOW, Field.CHOICE, Field.POSITION)]
    greedy = field(Field.TEMPERATURE) < _COLDEST
    noise = lax.optimization_barrier(jnp.where(greedy, 0, _gumbel(seed, ids.astype(jnp.uint32))))
    return jnp.where(allowed & (jnp.exp(scaled) >= field(Field.MIN_P)), scaled + noise, -jnp.inf)


def _logprobs(logits: jax.Array, ids: jax.Array) -> jax.Array:
    row_max = logits.max(axis=1, keepdims=True)
    denominator = exact_sum(lax.optimization_barrier(jnp.exp(logits - row_max)))
    return (
        jnp.take_along_axis(logits, ids, axis=1)
        - row_max
        - lax.optimization_barrier(jnp.log(denominator))
    )


def _gumbel(seed: list[jax.Array], token: jax.Array) -> jax.Array:
    key = threefry2x32_p.bind(*(lax.bitcast_convert_type(word, jnp.uint32) for word in seed))
    bits, _ = threefry2x32_p.bind(*jnp.broadcast_arrays(*key, token, jnp.uint32(0)))
    # Small draws make the large noise, and float32 resolves those best.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))
