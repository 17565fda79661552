"""Cached programs: when they serve, and when they must not."""

import dataclasses
import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kapitsa_jax.interface.options import ModelOptions
from kapitsa_jax.models import families
from kapitsa_jax.models.loading.source import find_source
from kapitsa_jax.runner import compile_cache, hardware, programs
from kapitsa_jax.runner.plan import make_plan
from tests.runner.standin_cuda import plug_in


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts an engine of one small program, which ignores its pool. Says whether it traced."""
    traced = []

    def lower(plan, start):
        traced.append(plan)
        shapes = (jnp.zeros(plan.capacity.pages), jnp.zeros(3))
        start("double", jax.jit(lambda _, x: 2 * x).lower(*shapes), {})

    monkeypatch.setattr(compile_cache, "programs_folder", lambda: tmp_path)
    monkeypatch.setattr(compile_cache, "lower_programs", lower)
    monkeypatch.setattr(compile_cache, "describe_arithmetic", lambda _: "arithmetic")
    config = families.configure(find_source("tiny-hybrid"))
    usual = make_plan(config, ModelOptions(model=""), hardware.find_hardware(), 8 << 30)

    def run(pages=10):
        traced.clear()
        plan = dataclasses.replace(usual, capacity=dataclasses.replace(usual.capacity, pages=pages))
        with ThreadPoolExecutor(1) as threads:
            programs, arithmetic = compile_cache.find_programs(plan, threads)()
        assert programs["double"](np.zeros(pages, "f4"), np.ones(3, "f4")).tolist() == [2, 2, 2]
        assert arithmetic == "arithmetic"
        return bool(traced)

    return run


def test_only_a_plan_that_is_new_is_traced(start):
    assert [start(), start(), start(pages=20), start(), start(pages=20)] == [1, 0, 1, 0, 0]


def test_only_a_start_that_compiles_says_so(start, capsys):
    start()
    assert "Later starts will find the programs cached" in capsys.readouterr().err
    start()
    assert "Compiling" not in capsys.readouterr().err


def test_a_start_with_no_folder_for_programs_promises_none(start, monkeypatch, capsys):
    monkeypatch.setattr(compile_cache, "programs_folder", lambda: None)
    assert [start(), start()] == [True, True]
    assert capsys.readouterr().err == "Compiling, which can take minutes.\n" * 2


def test_damaged_files_are_made_again(start, tmp_path):
    start()
    for path in sorted(tmp_path.iterdir()):
        path.write_bytes(path.read_bytes()[:-9])
        assert [start(), start()] == [True, False]


def test_a_program_that_names_a_class_that_has_moved_is_made_again(start, tmp_path):
    start()
    stale = b"ckapitsa_jax.gone\nState\n."  # A pickle of one class.
    for path in tmp_path.iterdir():
        path.write_bytes(hashlib.sha256(stale).digest() + stale)
    assert [start(), start()] == [True, False]


def test_a_program_that_no_longer_loads_is_made_again(start, monkeypatch):
    def refuse(*_, **__):
        raise jax.errors.JaxRuntimeError("made for another driver")

    start()
    monkeypatch.setattr(compile_cache.serialize_executable, "deserialize_and_load", refuse)
    assert start()


def test_nothing_is_listed_under_source_that_changed_after_it_was_imported(start, monkeypatch):
    monkeypatch.setattr(compile_cache, "_hash_source", lambda: "changed")
    assert start()
    monkeypatch.setattr(compile_cache, "SOURCE_HASH", "changed")  # As in the next process.
    assert [start(), start()] == [True, False]


def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = hardware.programs_folder.__wrapped__()
    folder.chmod(0o777)
    assert hardware.programs_folder.__wrapped__() is None
    assert "others can write" in capsys.readouterr().err


def test_a_damaged_entry_of_jaxs_own_cache_is_replaced(tmp_path):
    code = """
import jax, sys
from kapitsa_jax.runner import hardware
hardware.enable_jax_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
def entries():
    jax.clear_caches()
    assert jax.jit(lambda x: 2 * x)(3) == 6
    return list(hardware.programs_folder().glob("*lambda*-cache"))
[entry] = entries()
entry.write_bytes(b"damaged")
sys.exit(entries() != [entry] or entry.read_bytes() == b"damaged")
"""
    env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", code], env=env, check=True)


@pytest.mark.parametrize(("utilization", "gib"), [(1.0, 68), (0.5, 38)])
def test_the_share_of_a_gpu_includes_the_drivers_part(monkeypatch, utilization, gib):
    library = plug_in(monkeypatch, "H200")
    library.free, library.total = 70 << 30, 80 << 30
    assert hardware.unclaimed_gpu_bytes(1, utilization) == gib << 30


def test_programs_that_differ_in_a_large_constant_alone_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "programs_folder", lambda: tmp_path)
    monkeypatch.setattr(compile_cache, "describe_arithmetic", lambda _: "arithmetic")
    config = families.configure(find_source("tiny-hybrid"))

    def added(slots):
        def lower(plan, start):
            constant = slots * np.arange(4096, dtype=np.int32)
            programs._add(plan, start, "add", lambda x: x + constant, programs.ints())

        monkeypatch.setattr(compile_cache, "lower_programs", lower)
        options = ModelOptions(model="", max_sequences=slots)
        plan = make_plan(config, options, hardware.find_hardware(), 8 << 30)
        with ThreadPoolExecutor(1) as threads:
            return int(compile_cache.find_programs(plan, threads)()[0]["add"](np.int32(0))[1])

    assert [added(2), added(3), added(2)] == [2, 3, 2]
