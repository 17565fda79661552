"""Ops at shapes that no GPU kernel takes, in a back end of GPU kernels. They run on any device."""

import jax
import numpy as np
import pytest

from pallas_kernels import attention, matmul
from pallas_kernels.backend import Backend
from pallas_kernels.metadata import Metadata
from pallas_kernels.samples.stateful import ints, normal
from tests.kernels import cases
from tests.kernels.devices import THOROUGH

pytestmark = pytest.mark.usefixtures("unoptimised")

ODD_HEADS = attention.Heads(4, 2, 80, True)
FALLBACKS = {
    "matmul and norm, prefill": lambda b: cases.project_and_add_norm(b, True, 100, 72),
    "matmul and norm, decode": lambda b: cases.project_and_add_norm(b, False, 100, 72),
    "rotary": lambda b: cases.rotate(b, False, 80, 1e-6),
    "attention, runs": lambda b: cases.attend(b, None, ODD_HEADS),
}
if THOROUGH:
    FALLBACKS["attention, prefill"] = lambda b: cases.attend(b, True, ODD_HEADS)


@pytest.mark.parametrize("name", FALLBACKS)
def test_a_fallback_agrees_with_the_xla_back_end_and_only_attention_asks_the_host(name):
    mixed, plain = (
        jax.jit(lambda b=b: FALLBACKS[name](b)).trace() for b in (Backend.mosaic(), Backend())
    )
    # A loop with a fixed number of turns is a scan.
    assert str(mixed.jaxpr).count("while[") == name.startswith("attention")
    results = (jax.tree.leaves(traced.lower().compile()()) for traced in (mixed, plain))
    for ours, theirs in zip(*results, strict=True):
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        error = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
        assert error.max() < 8e-3


def test_a_row_of_a_fallback_matmul_has_the_same_bits_among_any_number_of_rows():
    x, weight = normal(0, 384, 1000), normal(1, 200, 1000)

    @jax.jit
    def project(x, weight):
        return matmul.project(x, weight, Metadata(ints(len(x)), Backend.mosaic()), "float32")

    whole = np.asarray(project(x, weight))
    for rows in (8, 128):
        assert np.array_equal(project(x[-rows:], weight), whole[-rows:])
