"""The sampler's kernels against its XLA form: on the GPU if they run there, else interpreted."""

import dataclasses

import jax
import numpy as np
import pytest

from kapitsa_jax.interface.requests import Sampling
from kapitsa_jax.runner import sampler
from kapitsa_jax.runner.kernels import XLA_ON_GPU
from pallas_kernels import sampling
from pallas_kernels.metadata import Metadata
from pallas_kernels.samples import rowwise, stateful
from pallas_kernels.sampling_settings import FEW, Field
from tests.kernels.devices import FAMILIES, THOROUGH, on_this_gpu

pytestmark = pytest.mark.usefixtures("unoptimised")

ON_GPU = bool(on_this_gpu("portable"))
# The last block of a row overlaps the one before it.
VOCAB, ROWS = (248320, 24) if ON_GPU else (37 * 128, 6)
select = jax.jit(sampler.select_tokens, static_argnums=5)


@pytest.fixture(params=list(FAMILIES)[: 2 if THOROUGH else 1])
def backend(request):
    return on_this_gpu(request.param) or FAMILIES[request.param](cores=2, interpret=True)


def step(backend, live):
    return Metadata(np.array([live], np.int32), backend)


def settings_of(samplings):
    settings = np.stack([sampler.encode(each) for each in samplings])
    settings[:, Field.SLOT] = np.arange(len(settings))
    settings[:, Field.POSITION] = 1000
    return settings


def inputs(seed, vocab):
    """Many logits tie, the best crowd into a few spans, and some masks allow less than top-k."""
    random = np.random.default_rng(seed)
    logits = (random.normal(0, 2, (ROWS, vocab)) // 0.125 * 0.125).astype(np.float32)
    logits[::2, -200:] += 3
    logits[1::4] -= 20
    samplings = [
        Sampling(
            temperature=(0.6, 1.0, 0, 3.0, 0.6)[row % 5],
            top_k=int(random.choice([2, 20, FEW if ON_GPU else 9])),
            top_p=random.choice([1, 0.953, 0.617]),
            min_p=random.choice([0, 0, 0.3]),
            presence_penalty=random.choice([0, 1.5]),
            frequency_penalty=random.choice([0, 0, -0.25]),
            repetition_penalty=random.choice([1, 1, 2]),
            logit_bias=((7, 1.0),) * (row % 2),
            seed=int(random.integers(1 << 63)),
            choice=row,
        )
        for row in range(ROWS)
    ]
    counts = np.maximum(random.integers(-5, 6, logits.shape, np.int32), 0)
    bias = random.integers(-8, 9, logits.shape).astype(np.float32) / 4
    shares = np.resize([1, 0.5, 1, 5 / vocab], (ROWS, 1))
    allowed = random.random(logits.shape) < shares
    allowed[:, -1] = True
    mask = np.packbits(np.pad(allowed, ((0, 0), (0, -vocab % 32))), axis=1, bitorder="little").view(
        np.uint32
    )
    drafted = np.argsort(-logits, axis=1)[:, [0, 1, 0, 2]].astype(np.int32)
    drafted[np.arange(4) >= np.arange(ROWS)[:, None] % 5] = vocab
    state = sampler.SamplerState(np.zeros(ROWS, np.int32), counts, bias)
    return logits, state, settings_of(samplings), mask, drafted


def logprobs(out):
    return np.asarray(out)[:, 1].view(np.float32)


@pytest.mark.parametrize("vocab", [VOCAB, 512, VOCAB - 91] if THOROUGH else [VOCAB - 91])
def test_tokens_are_those_of_the_xla_form(backend, vocab):
    for seed in range(2 if THOROUGH else 1):
        *given, drafted = inputs(seed, vocab)
        ours, plain = (
            select(*given, step(each, ROWS - 1), True, drafted)[:-1]
            for each in (backend, dataclasses.replace(backend, rejected=(sampling.op(vocab),)))
        )
        assert ours[:, 0].tolist() == plain[:, 0].tolist()
        np.testing.assert_allclose(logprobs(ours), logprobs(plain), rtol=1e-6, atol=2e-6)


def test_a_row_has_the_same_bits_in_every_program(backend):
    logits, state, settings, mask, drafted = inputs(9, VOCAB)
    rows = ROWS if ON_GPU else 3
    logits, settings, mask = logits[:rows], settings[:rows], mask[:rows]
    meta, none = step(backend, rows), np.full_like(drafted[:rows], VOCAB)
    lean = np.asarray(select(logits, state, settings, mask, meta, True))

    few = slice(1, 9 if ON_GPU else 3)
    part = select(logits[few], state, settings[few], mask[few], step(backend, 2), True)
    assert (part[:2] == lean[1:3]).all()

    settings[0, Field.TOP_K], settings[1, Field.TOP_LOGPROBS] = 0, 3
    full = np.asarray(select(logits, state, settings, mask, meta, False, none))
    assert (full[1:, :, :1] == lean[1:]).all()
    scored = jax.jit(sampler.score)(logits, full[:, 0, 0], settings[:, Field.TOP_LOGPROBS], meta)
    assert (scored == full).all()


def test_the_likeliest_tokens_are_those_of_a_stable_sort(backend):
    logits = inputs(3, VOCAB)[0]
    logits[0, [5, 6, 130, VOCAB - 1]] = 99
    found = jax.jit(sampling.likeliest, static_argnums=1)(logits, 4, step(backend, 3))
    assert (found[:3] == np.argsort(-logits[:3], axis=1, kind="stable")[:, :4]).all()


def test_logits_that_are_not_finite_give_such_a_logprob_and_a_token_that_exists(backend):
    logits = np.zeros((5, 512), np.float32)
    logits[0, 300], logits[1, 511], logits[2], logits[3] = np.nan, np.inf, -np.inf, -np.nan
    logits[4, :129] = -np.inf
    settings = settings_of([Sampling(temperature=1.0, top_k=3)] * 4 + [Sampling()])
    mask = np.full((5, 16), 0xFFFFFFFF, np.uint32)
    mask[0, 300 // 32] = 0
    out = select(logits, sampler.initial_state(5, 512), settings, mask, step(backend, 5), True)
    assert np.isfinite(logprobs(out)[:, 0]).tolist() == [False] * 4 + [True]
    assert ((out[:, 0] >= 0) & (out[:, 0] < 512)).all() and out[4, 0, 0] == 129


@pytest.mark.skipif(not THOROUGH, reason="slow in the interpreter")
def test_the_start_up_sample_agrees_with_xla(backend):
    ours, plain = (
        jax.jit(lambda each=each: rowwise.sample(stateful.rows(each, 64 if ON_GPU else 8), VOCAB))()
        for each in (backend, XLA_ON_GPU)
    )
    for found, expected in zip(ours, plain, strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_lean_program_is_two_kernels_and_no_condition(family):
    if family == "mosaic" and ON_GPU and not on_this_gpu("mosaic"):
        pytest.skip("JAX lowers for the card at hand")
    *given, drafted = inputs(0, VOCAB)
    traced = select.trace(*given, step(FAMILIES[family](), ROWS), True, drafted)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 2 and "stablehlo.case" not in text


@pytest.mark.parametrize(
    ("fields", "lean"),
    [
        ({}, True),
        ({"top_k": 500, "presence_penalty": 1.5}, True),
        ({"temperature": 0.6, "top_k": FEW, "top_p": 0.9}, True),
        ({"temperature": 0.6, "top_k": FEW + 1}, False),
        ({"temperature": 0.6, "top_p": 0.9}, False),
        ({"top_logprobs": 1}, False),
    ],
)
def test_one_row_that_asks_for_more_takes_the_full_program(fields, lean):
    assert sampler.is_lean(settings_of([Sampling(), Sampling(**fields)])) == lean
