"""Whole drafters in GPU kernels against XLA, which the references are compared to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kapitsa_jax.models import families
from kapitsa_jax.models.drafters.drafter import DraftInputs, Target
from kapitsa_jax.models.drafters.loading import find_drafter
from kapitsa_jax.models.loading.packing import Packing
from kapitsa_jax.models.loading.source import find_source
from pallas_kernels.backend import Backend
from pallas_kernels.metadata import MAX_RUN
from tests.kernels.devices import FAMILIES, on_this_gpu

BF16 = jnp.dtype("bfloat16")
MODEL = "qwen3.5-4b"
STRETCH = 1024
ENDS = (5003, 1, 64, 1030, 4096, 17, 4100, 700, 63, 2049, 300, 9, 4095, 128, 3000, 65)


@pytest.mark.parametrize("name", ["qwen3.5-4b-dflash", "tiny-dflash2", "mtp"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_draft_as_xla_does(name, family):
    if not (backend := on_this_gpu(family)):
        pytest.skip("needs a GPU that runs these kernels")
    compare(name, backend, {16: 13, 1: 1})


@jax.jit
def changed(ring, other):
    """For each slot, how many values have other bits."""
    return (ring.view("uint16") != other.view("uint16")).sum(axis=(1, 2, 3))


def compare(name, backend, lives):
    source = find_source(MODEL)
    config = families.configure(source)
    found, random = find_drafter(name, source, config, None), np.random.default_rng(0)
    drafter, (params, _) = found.drafter, found.load(Packing(BF16))
    table = jax.random.normal(jax.random.key(0), (config.vocab_size, config.width), BF16)
    features = random.normal(size=(max(ENDS), config.width)).astype(BF16)
    history = random.integers(config.vocab_size, size=(len(ENDS), max(ENDS) + 1), dtype=np.int32)
    ingest, draft, predict = (
        functools.partial(jax.jit(function, donate_argnums=donated), params, Target(table, table))
        for function, donated in ((drafter.ingest, 2), (drafter.draft, ()), (drafter.predict, ()))
    )

    def inputs(slots, ends, length, live):
        slots, ends = np.array(slots, np.int32), np.array(ends, np.int32)
        positions = ends[:, None] + np.arange(-length, 0)
        held = features[np.maximum(positions, 0)]
        held[positions < 0] = held[live:] = np.nan
        return DraftInputs(np.array([live], np.int32), slots, ends, held, history, backend)

    def filled(lag):
        ring = jnp.full_like(drafter.ring(len(ENDS), BF16), jnp.nan)
        for slot, end in enumerate(ENDS):
            for stop in reversed(range(end - lag, 0, -STRETCH)):
                ring = ingest(ring, inputs([slot], [stop], STRETCH, 1))
        return ring

    whole, behind = filled(0), filled(MAX_RUN)
    for sequences, live in lives.items():
        batch = inputs(range(sequences), ENDS[:sequences], MAX_RUN, live)
        ring, drafts = draft(behind, batch)
        assert changed(ring, whole).tolist()[:live] == [0] * live
        assert not any(changed(ring, behind).tolist()[live:])
        ours = [np.asarray(x[:live], np.float32) for x in (drafts, predict(ring, batch)[1])]
        plain = predict(ring, batch.replace(backend=Backend(decode_tile=8, key_pages=32)))
        plain = [np.asarray(x[:live], np.float32) for x in plain]
        # Where a near tie falls the other way, MTP goes on from another token.
        same = np.cumprod(ours[0] == plain[0], axis=1)
        comparable = np.insert(same[:, :-1], 0, 1, axis=1).astype(bool) | (name != "mtp")
        error = np.linalg.norm(ours[1] - plain[1], axis=2) / np.linalg.norm(plain[1], axis=2)
        print(f"{name}, {sequences}: error {error[comparable].max():.4f}, alike {same.mean():.2f}")
        assert error[comparable].max() < 0.05
        assert live == 1 or same[:, 0].mean() > 0.5
