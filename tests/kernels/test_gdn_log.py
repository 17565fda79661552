"""No bit depends on when a Gated DeltaNet matrix is written: on a GPU, or else interpreted."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kapitsa_jax.models import families, logs, snapshots
from kapitsa_jax.models.families.qwen3_5 import GatedDeltaNet
from kapitsa_jax.models.loading.source import find_source
from kapitsa_jax.models.step import State, state_shapes
from pallas_kernels import gdn, gdn_step
from pallas_kernels.gdn_log import CAPACITY
from pallas_kernels.metadata import MAX_RUN, DecodeMetadata, ForcedMetadata, VerifyMetadata
from pallas_kernels.samples.stateful import BF16, gdn_inputs, ints, normal, rows, with_logs
from tests.kernels.devices import FAMILIES, THOROUGH, on_this_gpu

pytestmark = pytest.mark.usefixtures("unoptimised")

HEADS = gdn.Heads(key=1, value=2, size=128)
COLUMNS, SLOT = HEADS.b + 128, 1
# A step's kind, its rows and how many of them are accepted.
PLAIN = (DecodeMetadata, 1, 1)
STEPS = [
    *[PLAIN] * (CAPACITY + 1),
    (VerifyMetadata, 3, 2),
    (VerifyMetadata, CAPACITY + 1, 1),
    (VerifyMetadata, CAPACITY + 2, CAPACITY + 1),  # The most that a commit leaves in the log.
    (VerifyMetadata, CAPACITY + 2, CAPACITY + 2),
    PLAIN,
    (ForcedMetadata, 2, 2),
    PLAIN,
]


@pytest.fixture(params=list(FAMILIES) if THOROUGH else ["mosaic"])
def backend(request):
    return on_this_gpu(request.param) or FAMILIES[request.param](cores=2, interpret=True)


@pytest.fixture
def config():
    tiny = families.configure(find_source("tiny-hybrid"))
    layer = dataclasses.replace(tiny.layers[0], mixer=GatedDeltaNet(tiny.width, HEADS, tiny.eps))
    return dataclasses.replace(tiny, layers=(layer,))


def start(backend, heads=HEADS):
    """Weights, and a state in which the slot's log is not empty."""
    _, weights, state = gdn_inputs(rows(backend), heads, heads.b + 128)
    return weights, state.replace(rec=with_logs(state.rec, heads, backend))


@functools.partial(jax.jit, static_argnums=(0, 1))
def advance(backend, kind, weights, state, tokens, position, length, accepted):
    place = jnp.arange(len(tokens))
    common = (length[None], backend, jnp.full_like(place, SLOT), position + place, ints(0)[None])
    meta = kind(*common) if kind is DecodeMetadata else kind(*common, length * (place == 0))
    out, state = gdn_step.step(tokens, weights, state, meta, HEADS, 1e-6)
    if kind is not DecodeMetadata:
        meta = meta.replace(count=accepted * (place == 0))
        state = gdn_step.commit(state.pending, weights, state.state, meta, HEADS, 1e-6)
    return out, state


def saved(config, backend, state):
    row = logs.plain_row(config, logs.flush(config, backend, (state,), SLOT), SLOT)
    return [np.asarray(leaf).tobytes() for leaf in row]


def test_steps_with_a_log_have_the_bits_of_steps_that_write_every_token(backend, config):
    weights, lazy = start(backend)
    (eager,) = logs.flush(config, backend, (lazy,), SLOT)
    eager = eager.replace(rec=eager.rec[:, :, : HEADS.size])
    position, writes = 7, []
    for kind, length, accepted in STEPS:
        tokens, before = normal(position, MAX_RUN, COLUMNS), lazy.rec[SLOT, :, : HEADS.size]
        given = tokens[: 1 if kind is DecodeMetadata else CAPACITY + 2]
        out, lazy = advance(backend, kind, weights, lazy, given, position, length, accepted)
        writes.append(not np.array_equal(before, lazy.rec[SLOT, :, : HEADS.size]))
        for row in range(accepted):
            given = (tokens[row : row + 1], position + row, 1, 1)
            expected, eager = advance(backend, DecodeMetadata, weights, eager, *given)
            assert np.array_equal(out[row], expected[0])
        position += accepted
        assert saved(config, backend, lazy) == saved(config, backend, eager)
    assert sum(writes[: CAPACITY + 1]) == 1


def test_rows_of_a_high_step_have_the_bits_of_low_steps(backend):
    """Blocks take rows in turn there. A GPU has all its cores at work, through a whole log."""
    heads, height, lives = gdn.Heads(16, 32, 128), 64, (0, 5, 43, *[64] * (CAPACITY + 1))
    if backend.interpret:
        heads, height, lives = HEADS, 17, (0, 1, 17)
    weights, four = start(backend, heads)
    high = low = jax.tree.map(lambda leaf: leaf[np.arange(height) % 3], four)

    @jax.jit
    def step(state, tokens, slots, position, live):
        meta = DecodeMetadata(live[None], backend, slots, slots + position, ints(0)[None])
        return gdn_step.step(tokens, weights, state, meta, heads, 1e-6)

    for position, live in enumerate(lives):
        slots = np.random.default_rng(position).permutation(height)
        tokens = normal(position, height, heads.b + 128)
        out, high = step(high, tokens, slots, position, live)
        for top in range(0, live, 8):
            some, count = np.arange(top, top + 8) % height, min(live - top, 8)
            expected, low = step(low, tokens[some], slots[some], position, count)
            assert np.array_equal(out[top : top + count], expected[:count])
        for ours, theirs in zip(*map(jax.tree.leaves, (high, low)), strict=True):
            assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


def test_a_snapshot_takes_in_the_log_and_restoring_it_empties_one(backend, config):
    plain, (_, fixed) = state_shapes(config, backend, BF16, 1, 4), start(backend)
    shapes = logs.with_logs(config, backend, plain)
    assert shapes.fixed[0].rec.shape == fixed.rec.shape
    size = snapshots.snapshot_bytes(config, shapes)
    assert size == snapshots.size_of(plain.fixed) // 4
    state = State(jnp.zeros((2, 1, size // 2 + 128), BF16), (fixed,))
    expected = saved(config, backend, fixed)
    assert expected[1] != np.asarray(fixed.rec[SLOT, :, : HEADS.size]).tobytes()

    pool = snapshots.save(config, backend, state, SLOT, ints(1)).pool
    assert np.asarray(pool[1]).tobytes() == b"".join(expected) + bytes(256)
    (restored,) = snapshots.restore(config, state.replace(pool=pool), SLOT, ints(1)).fixed
    assert saved(config, backend, restored) == expected
