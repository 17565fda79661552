"""A run of drafts, and its commit, give the bits of plain decode steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kapitsa_jax.engine.hardware import find_hardware
from pallas_kernels import gdn_step, mamba_step
from pallas_kernels.work import Form, Rows
from tests.kernels.cases import GDN, NANO, cut, gdn_inputs, ints, mamba_inputs, runs

OPS = {
    "gdn": (gdn_step, gdn_inputs, {"heads": GDN, "eps": 1e-6}),
    "mamba": (mamba_step, functools.partial(mamba_inputs, NANO), {"heads": NANO}),
}


@pytest.mark.parametrize("mosaic", [False, True])
@pytest.mark.parametrize("name", OPS)
def test_a_run_and_its_commit_have_the_bits_of_plain_steps(name, mosaic):
    if mosaic and not find_hardware().hopper:
        pytest.skip("needs a Hopper GPU")
    op, inputs, fixed = OPS[name]
    step, commit = (jax.jit(functools.partial(f, **fixed)) for f in (op.step, op.commit))
    (projected, weights, state), work = (
        jax.jit(lambda: inputs(24, 20, 3))(),
        runs(Form(mosaic=mosaic)),
    )
    out, held = step(projected, weights, state, work)
    committed = commit(held.pending, weights, held.state, cut(work))
    last_accepted = {row + count - 1 for row, count in enumerate(cut(work).count.tolist()) if count}

    def alone(array, row):
        return jnp.asarray(np.asarray(array)[[row] * 8])

    for row, slot in enumerate(work.slot.tolist()[:20]):
        plain = Rows(
            ints(1), work.form, alone(work.slot, row), alone(work.position, row), work.pages
        )
        result, state = step(alone(projected, row), weights, state, plain)
        assert np.array_equal(np.asarray(result)[0], np.asarray(out)[row])
        if row in last_accepted:
            for ours, theirs in zip(*map(jax.tree.leaves, (committed, state)), strict=True):
                assert np.array_equal(np.asarray(ours)[slot], np.asarray(theirs)[slot])
