"""A run of drafts, and its commit, give the bits of plain decode steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import attention, fp8_cache, gdn_step, mamba_step
from pallas_kernels.backend import Backend
from pallas_kernels.metadata import DecodeMetadata
from pallas_kernels.samples.stateful import (
    cut,
    forced,
    gdn_inputs,
    ints,
    mamba_inputs,
    normal,
    runs,
)
from tests.kernels.cases import GDN, GDN_COLUMNS, NANO, mamba_columns
from tests.kernels.devices import FAMILIES, on_this_gpu

OPS = {
    "gdn": (gdn_step, gdn_inputs, GDN_COLUMNS, {"heads": GDN, "eps": 1e-6}),
    "mamba": (mamba_step, mamba_inputs, mamba_columns(NANO), {"heads": NANO}),
}


def backend_of(family):
    backend = Backend() if family == "xla" else on_this_gpu(family)
    return backend or pytest.skip(f"needs a GPU that runs the {family} kernels")


@pytest.mark.parametrize("family", ["xla", *FAMILIES])
@pytest.mark.parametrize(("name", "kind"), [("gdn", runs), ("gdn", forced), ("mamba", runs)])
def test_a_run_and_its_commit_have_the_bits_of_plain_steps(name, kind, family):
    meta = kind(backend_of(family))
    op, inputs, columns, fixed = OPS[name]
    step, commit = (jax.jit(functools.partial(f, **fixed)) for f in (op.step, op.commit))
    projected, weights, state = jax.jit(lambda: inputs(meta, fixed["heads"], columns))()
    out, held = step(projected, weights, state, meta)
    committed = commit(held.pending, weights, held.state, cut(meta))
    last_accepted = {row + count - 1 for row, count in enumerate(cut(meta).count.tolist()) if count}

    def alone(array, row):
        return jnp.asarray(np.asarray(array)[[row] * 8])

    for row, slot in enumerate(meta.slot.tolist()[:20]):
        plain = DecodeMetadata(
            ints(1), meta.backend, alone(meta.slot, row), alone(meta.position, row), meta.pages
        )
        result, state = step(alone(projected, row), weights, state, plain)
        assert np.array_equal(np.asarray(result)[0], np.asarray(out)[row])
        if row in last_accepted:
            for ours, theirs in zip(*map(jax.tree.leaves, (committed, state)), strict=True):
                assert np.array_equal(np.asarray(ours)[slot], np.asarray(theirs)[slot])


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "shape", [(16, 4, 256, True), (24, 4, 256, True), (32, 2, 128, False), (9, 3, 64, False)]
)
def test_rows_that_share_a_walk_over_the_keys_have_the_bits_of_plain_rows(shape, family, fp8):
    heads, meta = attention.Heads(*shape), runs(backend_of(family))
    pool = normal(0, 60, 2 * heads.kv, 64, heads.size)
    given = (
        normal(1, 24, (heads.query + heads.kv) * heads.size),
        normal(2, 24, (heads.gate + heads.query) * heads.size),
        fp8_cache.encode(pool) if fp8 else pool,
        ints(0),
    )
    plain = DecodeMetadata(meta.live, meta.backend, meta.slot, meta.position, meta.pages)
    attend = jax.jit(functools.partial(attention.attend, heads=heads))
    shared, alone = (np.asarray(attend(*given, each)[0])[:20] for each in (meta, plain))
    assert np.array_equal(shared, alone)
