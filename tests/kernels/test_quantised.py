"""Quantised weights against NumPy. A GPU runs the kernels; anything else, XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import matmul, matrices, quantised, tiled
from pallas_kernels.backend import Backend, Kernels
from pallas_kernels.metadata import Metadata
from tests.kernels import weights
from tests.kernels.devices import THOROUGH
from tests.kernels.test_experts import ON_GPU, Prefill, each_backend

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs an NVIDIA GPU from Ampere on")


@pytest.mark.parametrize("layout", weights.LAYOUTS)
def test_weights_unpack_to_their_exact_values(layout):
    weight, values = weights.quantised(layout, 0, 2, 64, 192)
    np.testing.assert_array_equal(jax.jit(quantised.dequantise)(weight), values)
    taken = not tiled.op(weights.quantised(layout, 0, 64, 192)[0]).lacks(Kernels.MOSAIC)
    assert taken == (layout in weights.FOR_KERNELS)


@pytest.mark.parametrize(
    "layout",
    weights.LAYOUTS if THOROUGH else ["fp8_block", "nvfp4", "int4_shuffled", "int5_offsets"],
)
def test_xla_multiplies_one_row_as_it_does_several(layout):
    weight, values = weights.quantised(layout, 0, 24, 320)
    x = np.random.default_rng(0).normal(size=(3, 320)).astype(np.float32)
    for rows in (x[:1], x):
        got = jax.jit(matmul.project_tile, static_argnums=2)(rows, weight, matmul.Epilogue.PLAIN)
        np.testing.assert_allclose(got, rows @ values.T, atol=2e-5)


def test_rows_of_different_forms_are_joined_and_unpacked_in_blocks(monkeypatch):
    monkeypatch.setattr(quantised, "_CPU_BLOCK", 4096)
    layouts = ["nvfp4", "nvfp4", "int4_shuffled"]
    parts, values = zip(
        *(weights.quantised(n, i, 48, 128) for i, n in enumerate(layouts)), strict=True
    )
    dense, x = np.split(np.random.default_rng(0).normal(size=(7, 128)).astype(np.float32), [5])
    joined = matrices.pad_rows(matrices.concatenate([*parts, dense], jnp.float32), 64)
    assert [part.shape[0] for part in joined.parts] == [96, 48, 48]
    got = jax.jit(matmul.project)(x, joined, Metadata(np.array([2]), Backend()))
    want = x @ np.concatenate([*values, dense, np.zeros((43, 128))]).T
    np.testing.assert_allclose(got, want, atol=1e-5)


def product(backend, function, x, weight, rows):
    meta = (Metadata if rows % 256 else Prefill)(np.array([len(x)], np.int32), backend)
    x = np.pad(x, ((0, rows - len(x)), (0, 0)), constant_values=np.nan).astype(jnp.bfloat16)
    return np.asarray(jax.jit(function)(x, weight, meta), np.float32)[: meta.live[0]]


@needs_gpu
@each_backend
@pytest.mark.parametrize("layout", weights.FOR_KERNELS)
def test_every_kernel_sees_a_weight_rounded_once(backend, layout):
    weight, values = weights.quantised(layout, 1, 320, 448)
    weight = jax.jit(matmul.prepare, static_argnums=1)(weight, backend)
    want, eye = values.astype(jnp.bfloat16).astype(np.float32).T, np.eye(448)
    np.testing.assert_array_equal(product(backend, matmul.project, eye, weight, 512), want)
    np.testing.assert_array_equal(product(backend, matmul.project, eye[::7], weight, 64), want[::7])


@needs_gpu
@each_backend
@pytest.mark.parametrize("sizes", [(8, 32, 128, 384), (256, 2048)], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("layout", "function", "n", "k"),
    [
        ("int4", matmul.project_gated, 8704, 5120),
        ("nvfp4", matmul.project_parts, 5120, 6144),
        ("fp8_block", matmul.project, 8192, 5120),
        (None, matmul.project_parts, 2560, 9216),
    ],
)
def test_a_row_keeps_its_bits_in_steps_of_any_size(backend, layout, function, n, k, sizes):
    rng, (weight, values) = np.random.default_rng(0), weights.quantised(layout or "int8", 2, n, k)
    weight = weight if layout else values.astype(jnp.bfloat16)
    if function is matmul.project:  # As a recurrent layer's gates, which are never quantised.
        gates = rng.normal(size=(128, k)).astype(jnp.bfloat16)
        weight, values = (
            matrices.Joined((weight, gates)),
            np.concatenate([values, np.float32(gates)]),
        )
    weight = jax.jit(matmul.prepare, static_argnums=1)(weight, backend)
    x = rng.normal(size=(sizes[-1], k)).astype(jnp.bfloat16).astype(np.float32)
    whole = product(backend, function, x, weight, sizes[-1])
    for rows in sizes:
        assert product(backend, function, x[-5:], weight, rows).tobytes() == whole[-5:].tobytes()
    want = x @ values.T
    if function is matmul.project_gated:
        gate, up = np.moveaxis(want.reshape(len(x), -1, 2, matmul.GROUP), 2, 0)
        want = (gate / (1 + np.exp(-gate)) * up).reshape(len(x), -1)
    error = whole.reshape(len(x), -1, want.shape[1]).sum(axis=1) - want
    assert (np.linalg.norm(error, axis=1) < 8e-3 * np.linalg.norm(want, axis=1)).all()
