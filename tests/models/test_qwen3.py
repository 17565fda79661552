"""Qwen3, Qwen3-MoE, Qwen3-Next and YaRN, by the pure step. test_reference.py has their engines."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kapitsa_jax.errors import StartupError
from kapitsa_jax.library.pure import Pure
from kapitsa_jax.models.loading import weights
from kapitsa_jax.models.loading.packing import Packing
from pallas_kernels.backend import Backend
from tests.models.test_loading import plan_for
from tests.models.test_published import configure
from tests.models.test_weight_files import checked

pytestmark = pytest.mark.usefixtures("unoptimised")

FIXTURES = Path(__file__).parents[1] / "fixtures"
PROMPT, END = 250, 262  # Past the context that YaRN extends, and across the grid in decoding.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize("name", ["qwen3", "qwen3-moe", "qwen3-next"])
def test_prefill_and_decode_match_transformers_within_2e_3(name):
    _, config, files = checked(FIXTURES / name)
    reference, dtype = np.load(FIXTURES / name / "reference.npz"), jnp.dtype("float32")
    pure = Pure(config, Backend(), dtype, sequences=1, context=END)

    @jax.jit
    def run(params, tokens):
        def decode(state, position):
            return pure.decode(params, state, tokens[position], position)

        state, prompt = pure.prefill(params, pure.empty_state(), tokens[None, :PROMPT])
        _, reply = jax.lax.scan(decode, state, jnp.arange(PROMPT, END))
        return jax.nn.log_softmax(pure.logits(params, jnp.concatenate([prompt[0], reply[:, 0]])))

    ours = np.asarray(
        run(weights.load_params(config, Packing(dtype), files)[0], reference["tokens"])
    )
    errors = np.take_along_axis(ours, reference["ids"][:END], axis=1) - reference["float32"][:END]
    print(f"{name}: largest float32 error {np.abs(errors).max():.1e}")
    assert np.abs(errors).max() < 2e-3


def test_both_spellings_of_the_number_of_experts_give_one_model():
    written = configure("qwen3-30b-a3b", num_experts=None, num_local_experts=128)
    assert written == configure("qwen3-30b-a3b")


def test_the_context_follows_yarn():
    assert plan_for("qwen3-8b").capacity.max_context == 40960
    stretched = {"rope_scaling": YARN}
    assert plan_for("qwen3-8b", changes=stretched).capacity.max_context == 131072
    with pytest.raises(StartupError, match="the model's limit, 131072"):
        plan_for("qwen3-8b", changes=stretched, max_context=131073)


def test_yarn_added_beside_the_saved_parameters_keeps_their_theta():
    whole = configure("qwen3-8b", rope_parameters=YARN | {"rope_theta": 1e6})
    assert configure("qwen3-8b", rope_scaling=YARN) == whole


def test_a_given_attention_factor_is_used_and_a_missing_factor_follows_the_limit():
    rope = YARN | {"factor": None, "attention_factor": 1.5}
    config = configure("qwen3-8b", rope_scaling=rope, max_position_embeddings=131072)
    assert (config.rope.attention_factor, config.max_context) == (1.5, 131072)
    assert config.rope.frequencies == configure("qwen3-8b", rope_scaling=YARN).rope.frequencies


@pytest.mark.parametrize(
    ("preset", "changes", "cause"),
    [
        ("qwen3-8b", {"use_sliding_window": True}, "use_sliding_window=True"),
        ("qwen3-8b", {"attention_bias": True}, "attention_bias=True"),
        ("qwen3-8b", {"rope_scaling": YARN | {"factor": 0.5}}, "a factor from 1 to 512"),
        ("qwen3-8b", {"rope_scaling": YARN | {"factor": 1e9}}, "a factor from 1 to 512"),
        ("qwen3-8b", {"rope_scaling": YARN | {"beta_fast": "32"}}, "positive beta_fast"),
        ("qwen3-30b-a3b", {"mlp_only_layers": 3}, "mlp_only_layers to list"),
        ("qwen3-30b-a3b", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("qwen3.8-27b", {"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
    ],
)
def test_a_config_that_would_compute_something_else_is_refused(preset, changes, cause):
    with pytest.raises(StartupError, match=cause):
        configure(preset, **changes)
