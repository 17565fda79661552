"""Each op gets its own kernel, and start-up says which. Nothing here needs the GPU it plans for."""

import dataclasses
import functools

import jax
import pytest

from kapitsa_jax.errors import StartupError
from kapitsa_jax.interface.options import ModelOptions
from kapitsa_jax.models import families
from kapitsa_jax.models.drafters.loading import find_drafter
from kapitsa_jax.models.fingerprint import fingerprint
from kapitsa_jax.models.loading.source import find_source
from kapitsa_jax.models.step import head_of
from kapitsa_jax.runner import cycle, programs, sampler
from kapitsa_jax.runner.hardware import Hardware
from kapitsa_jax.runner.kernels import describe_kernels
from kapitsa_jax.runner.memory import GIB
from kapitsa_jax.runner.plan import make_plan
from kapitsa_jax.runner.programs import ints
from pallas_kernels.backend import Backend, Kernels
from pallas_kernels.sampling_settings import Field
from tests.runner.harness import GPU_SETUPS

H100 = Hardware("H100", "gpu", "H100", cuda=True, hopper=True, capability=(9, 0), cores=132)
RTX_3090 = Hardware("RTX 3090", "gpu", "RTX 3090", cuda=True, capability=(8, 6), cores=82)
T4 = Hardware("T4", "gpu", "T4", cuda=True, capability=(7, 5), cores=40)
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def plan_for(preset, fields=(), drafter=None, hardware=H100, **options):
    source = find_source(preset)
    source = dataclasses.replace(source, config=source.config | dict(fields))
    config = families.configure(source)
    if drafter:
        found = find_drafter(drafter, source, config, None)
        config = dataclasses.replace(config, drafter=found.drafter)
    return make_plan(config, ModelOptions(model=preset, **options), hardware, 77 * GIB)


def described(plan):
    return describe_kernels(plan.config, plan.backend)


@pytest.mark.parametrize("sizes", [(576, 1536, 9, 3), (960, 2560, 15, 5), (2048, 8192, 32, 8)])
def test_the_small_llamas_with_heads_of_64_get_mosaic_for_every_op(sizes):
    plan = plan_for("smollm2-135m", zip(SIZES, sizes, strict=True), kernels="mosaic")
    assert (plan.config.head_size, described(plan)) == (64, "Mosaic kernels")


def test_only_the_op_that_does_not_fit_falls_back_and_the_flag_refuses_it():
    assert described(plan_for("nemotron-3-nano-4b", tensor_parallel=2)) == (
        "Mosaic kernels but XLA for convolution (4864 channels)"
    )
    with pytest.raises(StartupError, match=r"convolution \(4864 channels\) needs channels in mult"):
        plan_for("nemotron-3-nano-4b", tensor_parallel=2, kernels="mosaic")
    assert described(plan_for("nemotron-3-nano-4b", kernels="xla")) == "XLA kernels"


@pytest.mark.parametrize("hardware", [H100, RTX_3090])
def test_the_flag_gives_portable_kernels_with_the_cores_of_the_card(hardware):
    plan = plan_for("smollm2-135m", hardware=hardware, kernels="portable")
    assert plan.backend == Backend.portable(hardware.cores)
    assert described(plan).startswith("portable kernels")


@pytest.mark.parametrize(
    ("hardware", "options", "refusal"),
    [
        (T4, {"kernels": "portable"}, "needs an NVIDIA GPU of compute capability 8.0 or more"),
        (RTX_3090, {"kernels": "portable", "dtype": "float32"}, "needs --dtype=bfloat16"),
        (RTX_3090, {"kernels": "mosaic"}, "needs a Hopper GPU"),
        (H100, {"kernels": "triton"}, "must be one of mosaic, portable, xla"),
    ],
)
def test_kernels_that_cannot_run_are_refused(hardware, options, refusal):
    with pytest.raises(StartupError, match=refusal):
        plan_for("smollm2-135m", hardware=hardware, **options)


@pytest.mark.parametrize(
    ("hardware", "options", "kernels"),
    [
        (H100, {}, "Mosaic"),
        (RTX_3090, {}, "portable"),
        (dataclasses.replace(RTX_3090, capability=(10, 0)), {}, "portable"),
        (dataclasses.replace(RTX_3090, capability=(12, 0)), {}, "portable"),
        (RTX_3090, {"kernels": "xla"}, "XLA"),
        (RTX_3090, {"dtype": "float32"}, "XLA"),
        (T4, {}, "XLA"),
    ],
)
def test_a_card_gets_the_fastest_kernels_that_it_runs(hardware, options, kernels):
    assert described(plan_for("smollm2-135m", hardware=hardware, **options)) == f"{kernels} kernels"


def test_a_step_with_fallbacks_lowers_to_both_kinds():
    plan = plan_for(*GPU_SETUPS["fallback-mosaic"][:2])
    assert "XLA for rotary embedding (heads of 80) and attention (heads of 80)" in described(plan)
    decode = jax.jit(functools.partial(programs.decode, plan.config, plan.backend))
    traced = decode.trace(plan.params, plan.state, ints(64), ints(8, 4), ints(*plan.table_shape))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "narrow_1280x576" in text and "stablehlo.dot_general" in text


@pytest.mark.parametrize(
    ("preset", "drafter"),
    [("tiny-hybrid", "tiny-dflash2"), ("tiny-moe", "mtp"), ("tiny-nemotron", None)],
)
def test_a_model_lists_exactly_the_ops_that_it_runs(preset, drafter, monkeypatch):
    plan, asked = plan_for(preset, drafter=drafter), set()
    config, table = dataclasses.replace(plan.config, tower=None), ints(*plan.table_shape)
    monkeypatch.setattr(Backend, "select", lambda _, op: asked.add(op) or Kernels.XLA)

    def trace(function, *shapes, static=()):
        backend = Backend.mosaic(cores=len(preset))  # Its own, so that no jit has it cached.
        jax.eval_shape(functools.partial(function, config, backend, *static), *shapes)

    inputs = ints(4, programs.PREFILL_COLUMNS)
    trace(programs.prefill, plan.params, plan.state, inputs, table, static=[8])
    if drafter:
        trace(cycle.draft, plan.params, plan.state.pool, plan.state.draft, ints(1), table)
    state = jax.eval_shape(lambda: sampler.initial_state(1, config.vocab_size))
    given = (head_of(plan.params), state, jax.ShapeDtypeStruct((8, config.width), plan.dtype))
    trace(programs.sample, *given, ints(8, len(Field)), programs.mask_shape(plan, 8), static=[True])
    assert asked == set(config.ops())


def test_a_fingerprint_follows_values_and_tags_but_not_names():
    def described(name, field, value, tag="mlp"):
        kind = dataclasses.make_dataclass(name, [field], namespace={"tag": tag})
        return fingerprint((kind(value), None))

    assert described("Old", "a", 1e-6) == described("New", "b", 1e-6)
    assert described("Old", "a", 1e-6) != described("Old", "a", 1e-5)
    assert described("Old", "a", 1e-6) != described("Old", "a", 1e-6, tag="experts")
