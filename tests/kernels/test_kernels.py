"""Each GPU kernel against XLA: on the GPU if it can run there, else interpreted."""

import multiprocessing
import os

import jax
import numpy as np
import pytest

from pallas_kernels.backend import Backend
from tests.kernels.cases import CASES, interpreted, run
from tests.kernels.devices import FAMILIES, THOROUGH, on_this_gpu

pytestmark = pytest.mark.usefixtures("unoptimised")

# JAX 0.11's interpreter cannot take wgmma's left operand from registers.
NEED_NEW_INTERPRETER = ("attend-prefill", "attend_fully", "scan", "ring")
# The interpreter is slow, so by default it runs each op in one family.
QUICK = {
    "project_gated-prefill": "mosaic",
    "project_squared-prefill": "portable",
    "project_and_add_norm-decode": "mosaic",
    "project_quantised-decode_split_int4_zeros": "mosaic",
    "project_quantised-decode_joined_fp8_block": "portable",
    "project_fp8-block": "mosaic",
    "gated_norm-prefill": "mosaic",
    "grouped_norm-decode": "mosaic",
    "rotate-decode": "mosaic",
    "attend-prefill_64": "mosaic",
    "attend-decode_plain": "portable",
    "attend_fully-padded": "mosaic",
    "ring_attend-sliding": "portable",
    "convolve_with_bias-prefill": "mosaic",
    "scan-prefill": "portable",
    "recur-decode": "mosaic",
    "scan_mamba-size_64": "portable",
    "recur_mamba-decode": "mosaic",
    "mixture-decode_gated": "mosaic",
}
# With these, each Hopper kernel is lowered. `tools/build_kernels.py` lowers the portable ones.
ONLY_LOWERED = (
    "attend-runs",
    "recur-high",
    "recur_runs-decode",
    "recur_mamba_runs-decode",
    "mixture-prefill_squared",
)
EVERY = [(name, family) for family in FAMILIES for name in CASES]
RUN = EVERY if THOROUGH else list(QUICK.items())
LOWERED = EVERY if THOROUGH else [(name, "mosaic") for name in (*QUICK, *ONLY_LOWERED)]


@pytest.fixture(scope="module")
def interpreter():
    """A process with many XLA threads: each simulated warpgroup blocks one at its barriers."""
    with multiprocessing.get_context("spawn").Pool(1, os.putenv, ("PJRT_NPROC", "32")) as pool:
        yield lambda *case: pool.apply_async(interpreted, case).get(timeout=120)


def trace(name, family, monkeypatch):
    """Skips a case that has an op with no kernel in this family."""
    select, without = Backend.select, set()

    def record(backend, op):
        if family not in dict(op.unmet):
            without.add(op.name)
        return select(backend, op)

    with monkeypatch.context() as patch:
        patch.setattr(Backend, "select", record)
        traced = jax.jit(lambda: CASES[name](FAMILIES[family]())).trace()
    if without:
        pytest.skip(f"no {family} kernel for {', '.join(sorted(without))}")
    return traced


@pytest.mark.parametrize(("name", "family"), LOWERED)
def test_kernel_lowers_for_cuda(name, family, monkeypatch):
    if family == "mosaic" and on_this_gpu("portable") and not on_this_gpu("mosaic"):
        pytest.skip("JAX lowers for the card at hand")
    traced = trace(name, family, monkeypatch)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("name", "family"), RUN)
def test_kernel_agrees_with_xla(name, family, interpreter, monkeypatch):
    if family == "portable":
        trace(name, family, monkeypatch)
    if backend := on_this_gpu(family):
        results = run(name, backend)
    elif (
        family == "mosaic"
        and jax.__version_info__ < (0, 12)
        and name.startswith(NEED_NEW_INTERPRETER)
    ):
        pytest.skip("needs JAX 0.12's interpreter")
    else:
        results = interpreter(name, family)
    for ours, plain in zip(results, run(name, Backend()), strict=True):
        # Row by row, so that one bad row cannot hide among the good. bfloat16 rounds at 4e-3.
        ours, plain = ours.reshape(len(ours), -1), plain.reshape(len(plain), -1)
        error = np.linalg.norm(ours - plain, axis=1) / np.linalg.norm(plain, axis=1)
        assert error.max() < 8e-3
