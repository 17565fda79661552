"""`kv_cache_dtype`. The reproducibility suite has a setup for it, with KAPITSA_FULL_TESTS."""

import dataclasses

import jax
import numpy as np
import pytest

from kapitsa_jax import Snapshot, StartupError, compare, load_snapshot
from kapitsa_jax.interface.options import ModelOptions
from kapitsa_jax.library.layout import Layout
from kapitsa_jax.library.pure import Pure
from kapitsa_jax.models import families, snapshots
from kapitsa_jax.models.drafters.loading import find_drafter
from kapitsa_jax.models.loading.source import find_source
from kapitsa_jax.runner.hardware import find_hardware
from kapitsa_jax.runner.plan import make_plan
from pallas_kernels import fp8_cache


def plan(kv_cache_dtype):
    config = families.configure(source := find_source("tiny-hybrid"))
    config = dataclasses.replace(config, drafter=find_drafter("mtp", source, config, None).drafter)
    options = ModelOptions(model="", dtype="bfloat16", drafter="mtp", kv_cache_dtype=kv_cache_dtype)
    return make_plan(config, options, find_hardware(), 8 << 30)


def test_it_halves_a_block_and_other_types_are_refused():
    usual, halved = plan(None), plan("fp8")
    assert 2 * halved.capacity.page_bytes == usual.capacity.page_bytes
    assert (plan("auto"), plan("fp8_e4m3")) == (usual, halved)
    with pytest.raises(StartupError, match="one of auto, fp8"):
        plan("fp8_e5m2")


def test_recurrent_state_passes_through_pages_of_bytes_and_a_saved_snapshot_unchanged(tmp_path):
    chosen, rng = plan("fp8"), np.random.default_rng(0)
    pure = Pure(chosen.config, chosen.backend, chosen.dtype, 1, 64 * 64)
    layout, state = Layout(chosen.config, chosen.dtype), pure.empty_state()
    fixed = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), state.fixed)
    pages = 1 + np.arange(chosen.capacity.snapshot_pages)
    keys = np.array(jax.jit(fp8_cache.encode)(rng.normal(size=state.pool.shape[1:]) * 1000))
    full = state.replace(pool=state.pool.at[0].set(keys), fixed=fixed)
    pool = jax.jit(snapshots.save, static_argnums=(0, 1))(
        chosen.config, chosen.backend, full, 0, pages
    ).pool
    restore = jax.jit(snapshots.restore, static_argnums=0)
    restored = restore(chosen.config, state.replace(pool=pool), 0, pages)
    held = np.asarray(pool).reshape(len(pool), -1)
    leaves, origin = layout.leaves(held[:1], 64, held[pages]), {"model": "tiny-hybrid"}
    Snapshot(np.arange(65), 64, leaves, layout.growing, origin, 0).save(tmp_path / "saved")
    opened = load_snapshot(tmp_path / "saved")
    resumed = pure.state_of(opened)
    assert np.array_equal(resumed.pool[0], keys)
    for other in (restored, resumed):
        assert jax.tree.all(jax.tree.map(np.array_equal, other.fixed, fixed))

    # A comparison is of values, not of codes.
    decoded = {name: opened.values(name) for name in leaves}
    assert compare(opened, dataclasses.replace(opened, leaves=decoded)).same
    name = next(name for name in leaves if name in layout.growing)
    negated = leaves[name].copy()
    negated[5, 1, 7] ^= 0x80
    first = compare(opened, dataclasses.replace(opened, leaves=leaves | {name: negated})).first
    assert (first.position, first.count, first.largest) == (5, 1, 2 * abs(decoded[name][5, 1, 7]))
