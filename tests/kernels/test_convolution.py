"""A step's size chooses the height of the convolution's pieces, and moves no bit."""

import jax.numpy as jnp
import numpy as np
import pytest

from kapitsa_jax.models import families
from kapitsa_jax.models.config import Recurrent
from kapitsa_jax.models.loading.source import find_source
from pallas_kernels import gdn
from pallas_kernels.recurrent import TAPS
from pallas_kernels.samples import stateful
from tests.kernels.devices import FAMILIES, on_this_gpu


@pytest.mark.parametrize("preset", ["tiny-hybrid", "tiny-nemotron"])
def test_a_float32_checkpoints_taps_give_exact_products(preset):
    mixers = (layer.mixer for layer in families.configure(find_source(preset)).layers)
    mixer, rng = next(m for m in mixers if isinstance(m, Recurrent)), np.random.default_rng(0)
    tensors = {name: rng.random(t.shape, np.float32) for name, t in mixer.tensors().items()}
    parts = mixer.pack(tensors, jnp.dtype(jnp.bfloat16)).values()
    (taps,) = (np.asarray(part.taps[:TAPS]) for part in parts if hasattr(part, "taps"))
    inputs = rng.normal(size=taps.shape).astype(jnp.bfloat16)
    assert (taps * np.float32(inputs) == np.float64(taps) * np.float64(inputs)).all()
    np.testing.assert_allclose(taps.reshape(TAPS, -1), tensors["conv1d.weight"][:, 0].T, 2**-16)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_row_has_the_same_bits_in_pieces_of_each_height(family):
    if not (backend := on_this_gpu(family)):
        pytest.skip("only a GPU's compiler shows it")

    def convolve(rows):
        meta = stateful.chunks(backend, rows)
        return np.asarray(stateful.convolve(meta, gdn.Heads(16, 32, 128), 12544)[0]).tobytes()

    assert len({convolve(rows) for rows in (256, 1024, 2048)}) == 1
