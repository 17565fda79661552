"""`--activations=fp8` is said at start-up, has a namespace of its own, or is refused."""

import shutil

import pytest

from kapitsa_jax.errors import StartupError
from kapitsa_jax.interface.options import ModelOptions
from kapitsa_jax.models.formats.settings import read_settings
from kapitsa_jax.runner import reloading
from kapitsa_jax.runner.memory import GIB
from kapitsa_jax.runner.namespace import describe_arithmetic
from kapitsa_jax.runner.plan import make_plan
from kapitsa_jax.runner.provenance import Provenance
from tests.models.test_quantised import FIXTURES
from tests.models.test_weight_files import checked
from tests.runner.harness import FP8, FP8_ACTIVATIONS, INT4
from tests.runner.test_kernel_choice import H100, described, plan_for

ONE_LAYER = {"num_hidden_layers": 1}


def test_rounded_activations_are_named_and_share_no_cache_with_others():
    plain, rounded = (plan_for("smollm2-135m", ONE_LAYER, **o) for o in (FP8, FP8_ACTIVATIONS))
    assert described(rounded) == "Mosaic kernels with FP8 activations in prefill"
    assert rounded.params == plain.params
    assert "round_to_fp8" in describe_arithmetic(rounded)


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        (INT4 | {"activations": "fp8"}, "needs FP8 weights"),
        (FP8 | {"activations": "int8"}, "must be one of auto, fp8"),
        # Each device's 192 columns cut a block of scales.
        (FP8_ACTIVATIONS | {"tensor_parallel": 3}, "scales that serve multiples of 128 columns"),
    ],
)
def test_the_option_is_refused_where_it_cannot_be_honoured(options, refusal):
    with pytest.raises(StartupError, match=refusal):
        plan_for("smollm2-135m", ONE_LAYER, **options)


def test_the_portable_kernels_refuse_it():
    with pytest.raises(StartupError, match="needs a Hopper GPU"):
        plan_for("smollm2-135m", ONE_LAYER, kernels="portable", **FP8_ACTIVATIONS)


@pytest.mark.parametrize(
    ("fixture", "options", "rounded"),
    [
        ("fp8-blocks", {}, True),
        ("fp8-blocks", {"activations": "unquantised"}, False),
        ("fp8-blocks", {"kernels": "portable"}, False),
        ("fp8-blocks", {"kernels": "xla"}, False),
        ("modelopt", {}, False),
    ],
)
def test_by_default_hopper_does_as_the_checkpoint_asks(fixture, options, rounded):
    _, config, files = checked(FIXTURES / fixture)
    plan = make_plan(config, ModelOptions(model=fixture, **options), H100, 77 * GIB, files)
    assert plan.backend.fp8_activations == rounded


def test_new_weights_that_ask_for_other_activations_are_refused(tmp_path):
    folder = shutil.copytree(FIXTURES / "fp8-blocks", tmp_path / "static")
    path = folder / "config.json"
    path.write_text(path.read_text().replace('"dynamic"', '"static"'))
    (source, config, files), options = checked(FIXTURES / "fp8-blocks"), ModelOptions(model="")
    plan = make_plan(config, options, H100, 77 * GIB, files)
    old, (new, _, new_files) = (
        Provenance(source, options, config, "", b"", b"", b""),
        checked(folder),
    )
    reloading._check(source, files, plan, old)
    with pytest.raises(StartupError, match="asks for other activations"):
        reloading._check(new, new_files, plan, old)


FLOAT8 = {"num_bits": 8, "type": "float"}
DYNAMIC = {"weights": FLOAT8, "input_activations": FLOAT8 | {"dynamic": True}}


@pytest.mark.parametrize(
    ("groups", "dynamic"),
    [
        ([DYNAMIC], True),
        ([DYNAMIC, {"weights": {"num_bits": 4, "type": "float"}}], True),
        ([DYNAMIC, {"weights": FLOAT8, "input_activations": None}], False),
        ([{"weights": FLOAT8, "input_activations": FLOAT8 | {"dynamic": False}}], False),
        ([], False),
    ],
)
def test_every_group_of_fp8_weights_must_ask(groups, dynamic):
    named = {f"group_{i}": group for i, group in enumerate(groups)}
    given = {"quant_method": "compressed-tensors", "config_groups": named}
    assert read_settings({"quantization_config": given}, None).dynamic_activations == dynamic
