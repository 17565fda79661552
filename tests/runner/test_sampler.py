"""The sampler against plain NumPy, in the shapes that a CPU and a GPU give it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kapitsa_jax.interface.requests import Sampling
from kapitsa_jax.runner import sampler
from pallas_kernels.backend import Backend, Kernels
from pallas_kernels.metadata import Metadata
from pallas_kernels.reductions import exact_sum, first_ids, top_cut, top_k_ids, within
from pallas_kernels.sampling import _choose_among_all, op
from pallas_kernels.sampling_settings import FEW, Field

pytestmark = pytest.mark.usefixtures("unoptimised")

VOCAB, ROWS = 3001, 64
EMPTY = np.zeros(0, np.int32)
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
sample = jax.jit(sampler.sample, static_argnums=5)
among_all = jax.jit(_choose_among_all)


def pick(logits, sampling, prompt=EMPTY, generated=EMPTY, allowed=None, first=1, lean=False):
    """Tokens for ROWS positions from `first` on, all from the same logits."""
    counts, bias = sampler.adjustments(sampling, prompt, generated, VOCAB)
    state = sampler.SamplerState(jnp.zeros(1, jnp.int32), counts[None], bias[None])
    rows = np.tile(sampler.encode(sampling), (ROWS, 1))
    rows[:, Field.SLOT], rows[:, Field.POSITION] = 0, first + np.arange(ROWS)
    bits = np.ones(-(-VOCAB // 32) * 32, bool)
    if allowed is not None:
        bits[:VOCAB] = np.isin(np.arange(VOCAB), allowed)
    mask = np.tile(np.packbits(bits, bitorder="little").view(np.uint32), (ROWS, 1))
    meta = Metadata(jnp.array([ROWS]), Backend())
    _, out = sample(np.tile(logits, (ROWS, 1)), state, rows, mask, meta, lean)
    return [sampler.decode(row, sampling.top_logprobs) for row in np.asarray(out)]


def ids(tokens):
    return [token.id for token in tokens]


def peaked(*probabilities):
    """Logits whose first ids, spread out over the vocabulary, have these probabilities."""
    logits = np.full(VOCAB, -60, np.float32)
    logits[: 500 * len(probabilities) : 500] = np.log(probabilities)
    return logits


@pytest.mark.parametrize("rows", [1, 8, 32])
@quick
@given(
    seed=st.integers(0, 1 << 30), levels=st.sampled_from([1, 5, 1 << 31]), weighted=st.booleans()
)
def test_leading_tokens_are_those_of_a_stable_sort(rows, seed, levels, weighted):
    random = np.random.default_rng(seed)
    rank = random.integers(0, levels, (rows, VOCAB), np.uint32)
    weight = random.integers(0, 1000, rank.shape, np.uint32) if weighted else np.ones_like(rank)
    wanted = random.integers(1, 1.1 * weight[0].sum(), (rows, 1), np.uint32)
    order = np.argsort(rank, axis=1, kind="stable")
    ordered = np.take_along_axis(weight, order, axis=1)
    expected = np.zeros(rank.shape, bool)
    np.put_along_axis(expected, order, np.cumsum(ordered, axis=1) - ordered < wanted, axis=1)
    assert (within(rank, jax.jit(top_cut)(rank, weight, wanted)) == expected).all()


@quick
@given(seed=st.integers(0, 1 << 30), levels=st.sampled_from([1, 40, 1 << 20]))
def test_likeliest_ids_break_ties_by_id(seed, levels):
    logits = np.random.default_rng(seed).integers(0, levels, (2, VOCAB)).astype(np.float32)
    found = jax.jit(top_k_ids, static_argnums=1)(logits, 20)
    assert (found == np.argsort(-logits, axis=1, kind="stable")[:, :20]).all()


@pytest.mark.parametrize(("size", "count"), [(40, 40), (VOCAB, 64), (VOCAB, 5)])
@quick
@given(seed=st.integers(0, 1 << 30), levels=st.sampled_from([1, 40, 1 << 31]))
def test_first_ids_are_those_of_a_stable_sort(size, count, seed, levels):
    rank = np.random.default_rng(seed).integers(0, levels, (3, size), np.uint32)
    rank[2] = np.sort(rank[2])[::-1]  # The best are neighbours, and beside the padding.
    found = jax.jit(first_ids, static_argnums=1)(rank, count)
    assert (found == np.argsort(rank, axis=1, kind="stable")[:, :count]).all()


@quick
@given(seed=st.integers(0, 1 << 30), step=st.sampled_from([1e-6, 0.25, 4.0]))
def test_a_small_top_k_gives_the_token_of_the_general_way(seed, step):
    """Among neighbours with any settings, and with ties, and fewer tokens allowed than top-k."""
    random, rows = np.random.default_rng(seed), 9
    logits = (random.normal(0, 2, (rows, VOCAB)) // step * step).astype(np.float32)
    logits[::5, random.permutation(VOCAB)[7:]] = -np.inf
    samplings = [
        Sampling(
            temperature=random.choice([0, 1, 1, 1]),
            top_k=int(random.choice([0, 1, 2, 20, FEW, FEW + 1, 500])),
            top_p=random.choice([1, 0.95, 0.5, 1e-9]),
            min_p=random.choice([0, 0, 0.3]),
            seed=seed + row,
        )
        for row in range(rows)
    ]
    given = np.stack([sampler.encode(each) for each in samplings])
    given[:, Field.POSITION] = 1
    state, mask = sampler.initial_state(1, VOCAB), np.full((rows, 94), 0xFFFFFFFF, np.uint32)
    meta = Metadata(jnp.array([rows]), Backend(kernels=(Kernels.MOSAIC,), rejected=(op(VOCAB),)))
    _, out = sample(logits, state, given, mask, meta, False)
    scaled = logits - logits.max(axis=1, keepdims=True)
    alone = [among_all(scaled[[i]], given[[i]], np.ones((1, 1), bool)).item() for i in range(rows)]
    assert out[:, 0, 0].tolist() == alone


def test_a_sum_is_accurate_and_ignores_order():
    random = np.random.default_rng(0)
    values = np.exp(-20 * random.random(248320)).astype(np.float32)
    sums = jax.jit(exact_sum)(np.stack([values, random.permutation(values), np.ones_like(values)]))
    assert sums[0] == sums[1]
    assert float(sums[0, 0]) == pytest.approx(values.sum(dtype=np.float64), rel=2e-7)
    assert sums[2] == len(values)
    few = jnp.asarray(np.sort(values)[None, :64])
    assert exact_sum(few, len(values)) == exact_sum(np.pad(few, ((0, 0), (0, len(values) - 64))))


def test_greedy_takes_the_lowest_of_equal_ids_in_both_programs():
    logits = np.random.default_rng(0).normal(size=VOCAB).astype(np.float32)
    logits[[2900, 77, 1500]] = 9
    lean = pick(logits, Sampling(), lean=True)
    assert set(ids(lean)) == {77}
    assert lean == pick(logits, Sampling()) == pick(logits, Sampling(temperature=2.0, top_k=1))
    exact = 9 - np.log(np.exp(logits.astype(np.float64)).sum())
    assert lean[0].logprob == pytest.approx(exact, abs=1e-6)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [0.5, 0.25, 0.15, 0.1]),
        ({"temperature": 0.5}, [0.25, 0.0625, 0.0225, 0.01]),
        ({"top_k": 3}, [0.5, 0.25, 0.15, 0]),
        ({"top_p": 0.7}, [0.5, 0.25, 0, 0]),
        ({"top_p": 1e-12}, [1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ({"min_p": 0.25}, [0.5, 0.25, 0.15, 0]),
        ({"logit_bias": ((0, -100.0), (1500, float(np.log(4))))}, [0, 0.25, 0.15, 0.4]),
    ],
)
def test_picks_follow_the_filtered_distribution(fields, expected):
    sampling, logits = Sampling(**{"temperature": 1.0} | fields), peaked(0.5, 0.25, 0.15, 0.1)
    picks = [i for n in range(20) for i in ids(pick(logits, sampling, first=1 + n * ROWS))]
    seen, expected = (
        np.bincount(picks, minlength=VOCAB)[:2000:500],
        np.divide(expected, sum(expected)),
    )
    assert seen.sum() == len(picks)
    assert (abs(seen - len(picks) * expected) <= 4 * np.sqrt(len(picks) * expected)).all()


def test_noise_is_keyed_by_seed_choice_and_position():
    logits, sampling = np.zeros(VOCAB, np.float32), Sampling(temperature=1.0, seed=5)
    base = ids(pick(logits, sampling))
    assert ids(pick(logits, sampling, first=11))[:-10] == base[10:]
    assert ids(pick(logits, dataclasses.replace(sampling, seed=5 + 2**64))) == base
    for change in ({"seed": 6}, {"seed": 5 + 2**32}, {"seed": -5}, {"choice": 1}):
        other = ids(pick(logits, dataclasses.replace(sampling, **change)))
        assert np.equal(other, base).sum() <= 1


@pytest.mark.parametrize(
    ("fields", "prompt", "generated", "expected"),
    [
        ({"presence_penalty": 1.0}, [], [0], 500),
        ({"presence_penalty": 1.0}, [0], [], 0),
        ({"presence_penalty": 0.4}, [], [0, 0], 0),
        ({"frequency_penalty": 0.4}, [], [0], 0),
        ({"frequency_penalty": 0.4}, [], [0, 0], 500),
        ({"repetition_penalty": 2.5}, [0], [], 500),
        ({"repetition_penalty": 1.5}, [0, 0], [0], 0),
        ({"repetition_penalty": 1e38}, [7], [], 0),
    ],
)
def test_penalties_change_the_pick_and_not_its_logprob(fields, prompt, generated, expected):
    history = np.array(prompt, np.int32), np.array(generated, np.int32)
    token = pick(peaked(0.5, 0.25, 0.15, 0.1), Sampling(**fields), *history)[0]
    assert token.id == expected
    assert np.exp(token.logprob) == pytest.approx({0: 0.5, 500: 0.25}[expected])


def test_a_mask_comes_before_the_filters():
    sampling = Sampling(temperature=1.0, top_k=2, top_logprobs=2)
    tokens = pick(peaked(0.5, 0.25, 0.15, 0.1), sampling, allowed=[1000, 1500, 3000])
    assert set(ids(tokens)) == {1000, 1500}
    assert [token for token, _ in tokens[0].top] == [0, 500]
