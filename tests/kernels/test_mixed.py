"""The experts give a mixed step's rows the bits that a prefill and a decode step give them."""

import multiprocessing
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import experts
from pallas_kernels.metadata import Metadata
from pallas_kernels.quantised import pack_codes
from pallas_kernels.router import Routes
from tests.kernels.devices import FAMILIES, THOROUGH, on_this_gpu
from tests.kernels.test_experts import Prefill
from tests.kernels.weights import quantised

pytestmark = pytest.mark.usefixtures("unoptimised")

WIDTH, INNER, EXPERTS = 256, 128, 3
# The decode rows land in both halves of a tile, and are more than `down` takes in one pass.
PROMPT, DECODE = (128, 90), (32, 29)  # Rows, and how many are live.
CASES = [("mosaic", None)]
if THOROUGH:
    CASES += [("portable", None), ("mosaic", "fp8_channel"), ("portable", "fp8_channel")]


def small(seed, *shape):
    """Whole numbers, since the interpreter's sums have no fixed order and so must be exact."""
    return jnp.asarray(np.random.default_rng(seed).integers(-1, 2, shape), jnp.bfloat16)


def stack(seed, layout, *shape):
    if layout is None:
        return small(seed, *shape)
    codes = np.asarray(small(seed, *shape).astype(jnp.float8_e4m3fn)).view(np.uint8)
    weight = quantised(layout, seed, *shape)[0]
    factors = weight.factors if seed else np.ones_like(weight.factors)
    return weight.replace(codes=pack_codes(codes, weight.scheme), factors=factors)


def rows(seed, meta, height):
    rng, dead = np.random.default_rng(seed), np.arange(height)[:, None] >= meta.live
    chosen = np.stack([rng.permutation(EXPERTS)[:2] for _ in range(height)], axis=1)
    routes = Routes(chosen.astype(np.int32), rng.random((2, height), np.float32))
    return experts.Rows(jnp.where(dead, np.nan, small(seed, height, WIDTH)), routes, meta)


def together_and_apart(family, layout):
    backend = on_this_gpu(family) or FAMILIES[family](cores=2, interpret=True)
    stacks = stack(0, layout, EXPERTS, INNER, WIDTH), stack(1, layout, EXPERTS, WIDTH, INNER)
    weights = jax.jit(experts.prepare, static_argnums=1)(experts.Weights(*stacks), backend)
    assert experts.shares_tiles(weights, backend)
    both = [
        rows(seed, kind(np.array([live], np.int32), backend), height)
        for seed, kind, (height, live) in ((2, Prefill, PROMPT), (3, Metadata, DECODE))
    ]
    together = jax.device_get(jax.jit(experts.mix_both)(*both, weights))
    apart = [np.asarray(jax.jit(experts.mix)(x, routes, weights, meta)) for x, routes, meta in both]
    return together, apart


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_rows_that_share_tiles_keep_their_bits(family, layout):
    if on_this_gpu(family):
        results = together_and_apart(family, layout)
    else:  # Each simulated warpgroup blocks one of XLA's threads at its barriers.
        with multiprocessing.get_context("spawn").Pool(1, os.putenv, ("PJRT_NPROC", "32")) as pool:
            results = pool.apply_async(together_and_apart, (family, layout)).get(timeout=300)
    for (_, live), together, apart in zip((PROMPT, DECODE), *results, strict=True):
        assert np.abs(apart[:live].astype(np.float32)).mean() > 0.1
        assert together[:live].tobytes() == apart[:live].tobytes()
