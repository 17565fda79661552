"""Files that llama.cpp wrote (tools/make_gguf_fixtures.py), and damaged ones."""

import functools
import shutil
import struct

import gguf
import jax
import numpy as np
import pytest

from kapitsa_jax.errors import StartupError
from kapitsa_jax.interface.options import ModelOptions
from kapitsa_jax.models.drafters.loading import find_drafter, has_mtp
from kapitsa_jax.models.formats import gguf_blocks
from kapitsa_jax.models.loading import weights
from kapitsa_jax.models.loading.gguf import names
from kapitsa_jax.models.loading.gguf.header import read_header
from kapitsa_jax.models.loading.packing import Packing
from kapitsa_jax.models.loading.source import find_source
from kapitsa_jax.models.snapshots import size_of
from kapitsa_jax.models.step import head_of
from kapitsa_jax.runner.kernels import describe_kernels
from kapitsa_jax.runner.memory import GIB
from kapitsa_jax.runner.plan import make_plan
from pallas_kernels import matrices
from pallas_kernels.tiled import Tiled
from tests.models.gguf_files import FIXTURES, fixture, rewritten
from tests.models.test_quantised import (
    F32,
    H100,
    check_params,
    check_runner,
    long_form,
    small_runner,
)
from tests.models.test_weight_files import checked

pytestmark = pytest.mark.usefixtures("unoptimised")

ALL = ["qwen3.5", "qwen3.5-moe", "llama", "qwen3", "qwen3-moe"]


def refusal(path):
    with pytest.raises(StartupError) as raised:
        checked(path)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("name", [ALL[0], *(pytest.param(n, marks=long_form) for n in ALL[1:])])
def test_a_file_matches_its_dequantisation_in_transformers_within_2e_3(name):
    _, config, files = checked(fixture(name))
    params, _ = weights.load_params(config, Packing(F32), files)
    assert matrices.quantised_parts(params.embedding) and matrices.is_packed(head_of(params))
    check_params(FIXTURES / name, config, params)


@long_form
@pytest.mark.parametrize("name", ALL)
def test_an_engine_on_a_file_matches_transformers(name):
    runner = small_runner(fixture(name), drafter="mtp" if name == "qwen3.5" else "none")
    check_runner(FIXTURES / name, runner, gpu_ratio=2)


@pytest.mark.parametrize("name", gguf_blocks.TYPES)
def test_a_packed_type_loses_nothing_and_hardly_grows(name, monkeypatch):
    """A stack of random blocks, unpacked in several turns, whose heads cut across the blocks."""
    monkeypatch.setattr(gguf_blocks, "_AT_ONCE", 2000)
    kind, heads = gguf.GGMLQuantizationType[name], (0, 2, 4, 1, 3, 5)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(256, size=(1000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        data = data[np.isfinite(gguf.dequantize(data, kind)).all(axis=1)]
    data = data[: 6 * 768 // block].reshape(2, 3, -1)
    expected = gguf.dequantize(data, kind).reshape(2, 3, 6, 128)[:, :, heads].reshape(2, 3, 768)
    tensors = {"blocks": data}
    found = jax.jit(lambda t: matrices.expand(gguf_blocks.Blocks(name, heads).decode(t), F32))
    np.testing.assert_array_equal(found(tensors), expected)
    assert size_of(jax.eval_shape(gguf_blocks.Blocks(name).decode, tensors)) <= data.size * (
        1.2 if name in ("Q2_K", "Q3_K") else 1.05
    )


def test_the_last_block_is_the_mtp_head(capsys):
    source, config, files = checked(fixture("qwen3.5"))
    assert has_mtp(source, files) and not has_mtp(*checked(fixture("qwen3.5-moe"))[::2])
    files.report_unused()
    assert "15 tensors such as blk.2." in capsys.readouterr().err
    find_drafter("mtp", source, config, files)
    files.report_unused()
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", ALL)
def test_every_tensor_comes_back_as_it_was_published(name, monkeypatch):
    """Expanded on the host, which compiles nothing."""
    monkeypatch.setattr(gguf_blocks, "TYPES", {})
    source, config, files = checked(fixture(name))
    tensors = {n: files.read(n) for n in weights.published_tensors(config)}
    if has_mtp(source, files):
        head = find_drafter("mtp", source, config, files)
        tensors |= {
            f"mtp.{n}": head.files.read(n) for n in weights.tensors_of(head.drafter.parts())
        }
    reference = np.load(FIXTURES / name / "reference.npz")
    expected = zip(
        np.strings.replace(reference["names"], "model.", ""), reference["checksums"], strict=True
    )
    found = {n: tensor.ravel() @ np.cos(np.arange(tensor.size)) for n, tensor in tensors.items()}
    assert found == pytest.approx(dict(expected), abs=1e-5)
    np.testing.assert_allclose(config.rope.frequencies, reference["frequencies"], rtol=1e-6)


def test_start_up_says_what_a_rare_type_costs_and_what_has_no_gpu_kernel(capsys):
    checked(fixture("llama"))[2].report_unused()
    assert "4 tensors in IQ4_NL. Their 0.01 MiB become 0.02 MiB" in capsys.readouterr().err
    _, config, files = checked(fixture("qwen3.5"))
    plan = make_plan(config, ModelOptions(model="it", drafter="none"), H100, 77 * GIB, files)
    line = describe_kernels(plan.config, plan.backend, plan.params)
    assert "(256 x 64, int5 in groups of 32)" in line  # Too narrow, unlike those of K-quants.
    assert isinstance(plan.params.mixers[0]["out"], Tiled)


def test_a_tied_head_gets_a_copy_for_its_kernel_and_an_embedding_is_no_fallback(tmp_path):
    head = np.zeros((320, 256 // 32 * 34), np.uint8), gguf.GGMLQuantizationType.Q8_0
    for tensors in ({}, {"output.weight": head}):
        _, config, files = checked(rewritten("qwen3.5", tmp_path, tensors=tensors))
        plan = make_plan(config, ModelOptions(model="it", drafter="none"), H100, 77 * GIB, files)
        assert isinstance(head_of(plan.params), Tiled)
        assert (plan.params.embedding.tiled is None) == bool(tensors)
        assert "int6" not in describe_kernels(plan.config, plan.backend, plan.params)


@pytest.mark.parametrize("name", ["qwen3.5", "llama"])
def test_the_header_is_what_gguf_reads(name):
    ours, theirs = read_header([fixture(name)]), gguf.GGUFReader(fixture(name))
    for key, field in theirs.fields.items():
        if not key.startswith("GGUF."):
            value = ours.metadata.pop(key)
            assert (np.float32(value) if type(value) is float else value) == field.contents()
    for tensor in theirs.tensors:
        assert ours.tensors.pop(tensor.name).read().tobytes() == tensor.data.tobytes()
    assert not ours.metadata and not ours.tensors


def test_a_model_is_found_by_any_shard_by_its_folder_or_by_its_content(tmp_path):
    shards = tuple(sorted((FIXTURES / "qwen3.5-moe").glob("*.gguf")))
    assert len(shards) == 2
    assert find_source(str(shards[1])).gguf == find_source(str(shards[0].parent)).gguf == shards
    assert checked(shutil.copy(fixture("llama"), tmp_path / "sha256-0123"))
    assert "00002-of-00002.gguf: No such file" in refusal(shutil.copy(shards[0], tmp_path))
    assert "is one of 2 shards" in refusal(shutil.copy(shards[0], tmp_path / "renamed.GGUF"))
    assert "holds several models" in refusal(tmp_path)
    assert "There is no file" in refusal(tmp_path / "absent.gguf")


def test_a_cut_file_names_the_first_tensor_that_it_lacks(tmp_path):
    whole, path = fixture("llama").read_bytes(), tmp_path / "cut.gguf"
    tensors = read_header([fixture("llama")]).tensors
    for name in ("token_embd.weight", "blk.1.attn_q.weight", list(tensors)[-1]):
        path.write_bytes(whole[: tensors[name].end - 1])
        assert f"is cut off at {name}: it has" in refusal(path)
    for length in np.random.default_rng(0).integers(4, tensors["output.weight"].start - 32, 20):
        path.write_bytes(whole[:length])
        assert "inside its header" in refusal(path)


def test_a_damaged_header_is_read_or_refused_in_one_line(tmp_path):
    whole, path = fixture("llama").read_bytes(), tmp_path / "damaged.gguf"
    end = read_header([fixture("llama")]).tensors["output.weight"].start
    generator, refused = np.random.default_rng(0), 0
    # The vocabulary lies between the model's keys and the list of tensors.
    for at in generator.integers(-1300, 1000, 150) % end:
        path.write_bytes(whole[:at] + generator.bytes(1) + whole[at + 1 :])
        try:
            checked(path)
        except StartupError as error:
            refused += 1
            assert "\n" not in str(error)
    assert refused > 50


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs", "a pointer of Git LFS"),
        (b"<!doctype html>", "is not a GGUF file"),
        (b"GGUF\x01\0\0\0", "GGUF version 1"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF" + struct.pack("<IQQQ1sIQIQ", 3, 1, 0, 1, b"w", 1, 32, 99, 0), "GGML type 99"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, content, cause):
    (tmp_path / "it.gguf").write_bytes(content)
    assert cause in refusal(tmp_path / "it.gguf")


Q = "blk.0.attn_q"
zeros = functools.partial(np.zeros, dtype=np.float32)


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "gemma4"}, {}, "architecture 'gemma4'"),
        ({"general.architecture": "clip"}, {}, "is a vision tower"),
        ({"general.type": "adapter"}, {}, "'adapter'"),
        ({"prism.hadamard.version": 1}, {}, "rotated weights"),
        ({"llama.expert_count": 8}, {}, "llama.expert_count = 8"),
        ({"llama.block_count": None}, {}, "lacks the metadata llama.block_count"),
        ({"llama.block_count": 1}, {}, "9 tensors such as blk.1."),
        ({"llama.attention.head_count": [4, 4]}, {}, "llama.attention.head_count to be int"),
        ({"llama.rope.scaling.type": "longrope"}, {"rope_freqs.weight": None}, "'longrope'"),
        ({}, {"rope_freqs.weight": (zeros(8), None)}, "8 positive numbers"),
        ({}, {f"{Q}.weight": None}, f"lacks {Q}.weight"),
        ({}, {f"{Q}.weight": (zeros((64, 32)), None)}, f"{Q}.weight in .* has shape .64, 32."),
        ({}, {f"{Q}.weight": (np.zeros((64, 64), np.int8), None)}, f"{Q}.weight in .* is I8"),
        ({}, {f"{Q}.bias": (zeros(64), None)}, f"holds {Q}.bias"),
    ],
)
def test_an_unsupported_model_names_the_tensor_or_the_key(tmp_path, metadata, tensors, cause):
    with pytest.raises(StartupError, match=cause):
        checked(rewritten("llama", tmp_path, metadata, tensors))


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("q4_k_m", ["Q3.8-27B-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["Q3.8-27B-UD-Q4_K_XL.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("BF16", [f"BF16/m-BF16-0000{i}-of-00002.gguf" for i in (1, 2)]),
        ("a-Q8_0.gguf", ["a-Q8_0.gguf"]),
        ("Q8_0", "several files in Q8_0; give one, as in repo:a-Q8_0.gguf"),
        ("Q4_K", "no file in Q4_K, only BF16, Q4_K_M, UD-Q4_K_M, UD-Q4_K_XL, Q8_0, f16."),
    ],
)
def test_a_tag_chooses_one_model_of_a_repository(tag, chosen):
    listed = [f"Q3.8-27B-{kind}.gguf" for kind in ("Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL")]
    listed += ["BF16/m-BF16-00002-of-00002.gguf", "m.f16.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf"]
    listed += ["mmproj-F16.gguf", "mtp-m-Q4_K_M.gguf", "imatrix_unsloth.gguf", "README.md"]
    if isinstance(chosen, list):
        assert names.choose("repo", tag, listed) == chosen
    else:
        with pytest.raises(StartupError, match=chosen):
            names.choose("repo", tag, listed)
