"""Caches compiled programs, and a list of each engine's, so that a later start traces nothing.

The files are pickles. They lie in the user's own folder of programs, never in the cache folder.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache

import pallas_kernels
from kapitsa_jax import interface, models, runner
from kapitsa_jax.console import say
from kapitsa_jax.runner.hardware import programs_folder
from kapitsa_jax.runner.namespace import describe_arithmetic
from kapitsa_jax.runner.plan import RunnerPlan
from kapitsa_jax.runner.programs import lower_force, lower_programs

_MOST_BYTES = 2 << 30
_SUFFIX = ".kept"  # Tells these files from those of JAX's own cache, which shares the folder.
_DIGEST = hashlib.sha256().digest_size

type Programs = tuple[dict[Any, Any], str]  # By key, and the description of their arithmetic.


def _hash_source() -> str:
    """Of every package that a program is traced from."""
    roots = (Path(package.__path__[0]) for package in (interface, models, runner, pallas_kernels))
    files = (path for root in roots for path in sorted(root.rglob("*.py")))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


SOURCE_HASH = _hash_source()  # As it was imported.


def find_programs(plan: RunnerPlan, threads: Executor) -> Callable[[], Programs]:
    """Begins to load a plan's cached programs. The result waits for them, and compiles the rest."""
    listing = _name(plan, plan, SOURCE_HASH)
    names, arithmetic = _read(listing) or ({}, "")
    loading = {key: threads.submit(_load, plan, name) for key, name in names.items()}

    def finish() -> Programs:
        if loading and all(future.result() for future in loading.values()):
            return {key: future.result() for key, future in loading.items()}, arithmetic
        loading.clear()  # Those that did load would be held twice.
        later = " Later starts will find the programs cached." if programs_folder() else ""
        say(f"Compiling, which can take minutes.{later}")
        return _trace(plan, listing, threads)

    return finish


def _trace(plan: RunnerPlan, listing: str, threads: Executor) -> Programs:
    names, futures = {}, {}

    def start(key: Any, lowered: jax.stages.Lowered, options: dict[str, Any]) -> None:
        names[key] = _program_name(plan, lowered, options)
        futures[key] = threads.submit(_compile, plan, names[key], lowered, options)

    with _without_jax_cache():
        lower_programs(plan, start)
        arithmetic = describe_arithmetic(plan)
        programs = {key: future.result() for key, future in futures.items()}
    if _hash_source() == SOURCE_HASH:  # Or else it is unclear which code was traced.
        _write(listing, (names, arithmetic))
    _trim()
    return programs, arithmetic


def find_force(plan: RunnerPlan) -> Any:
    """The program for forced tokens, cached or compiled now."""
    listing = _name(plan, plan, SOURCE_HASH, "force")
    if (name := _read(listing)) and (program := _load(plan, name)):
        return program
    started: list[Any] = []
    with _without_jax_cache():
        lower_force(plan, lambda _, *lowering: started.extend(lowering))
        program = _compile(plan, name := _program_name(plan, *started), *started)
    if _hash_source() == SOURCE_HASH:
        _write(listing, name)
    return program


def _program_name(plan: RunnerPlan, lowered: jax.stages.Lowered, options: dict[str, Any]) -> str:
    # The text leaves out arguments that are not used, but each call checks their shapes.
    signature = (lowered.in_avals, lowered.in_tree, lowered.out_tree)
    return _name(plan, lowered.as_text(), signature, options)


def _compile(
    plan: RunnerPlan, name: str, lowered: jax.stages.Lowered, options: dict[str, Any]
) -> Any:
    if not (program := _load(plan, name)):
        program = lowered.compile(options)
        _write(name, serialize_executable.serialize(program))
    return program


def _load(plan: RunnerPlan, name: str) -> Any:
    if (packed := _read(name)) is None:
        return None
    (code, takes, gives), devices = packed, jax.devices()[: plan.backend.shards]
    try:
        load = serialize_executable.deserialize_and_load
        return load(code, takes, gives, execution_devices=devices)
    except jax.errors.JaxRuntimeError:
        return None


@contextlib.contextmanager
def _without_jax_cache() -> Iterator[None]:
    """A CPU's program that came from JAX's own cache loses its code when it is serialised again."""

    def switch(enabled: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()

    usual = jax.config.jax_enable_compilation_cache
    switch(False)
    try:
        yield
    finally:
        switch(usual)


def _name(plan: RunnerPlan, *made_from: Any) -> str:
    """A hash of what something is made from, the device and JAX's settings included."""
    settings = sorted((k, v) for k, v in jax.config.values.items() if "cache" not in k)
    flags = sorted((k, v) for k, v in os.environ.items() if k.startswith(("XLA_FLAGS", "MOSAIC_")))
    versions = (sys.version, jax.__version__, jaxlib.__version__, flax.__version__)
    described = repr((made_from, plan.hardware, versions, settings, flags))
    return hashlib.sha256(described.encode()).hexdigest()


def _read(name: str) -> Any:
    """None if it is missing or damaged, or names a class that has since moved."""
    if (folder := programs_folder()) is None:
        return None
    try:
        data = (path := folder / f"{name}{_SUFFIX}").read_bytes()
        os.utime(path)
    except OSError:
        return None
    sound = hashlib.sha256(data[_DIGEST:]).digest() == data[:_DIGEST]
    try:
        return pickle.loads(data[_DIGEST:]) if sound else None
    except (ImportError, AttributeError):
        return None


def _write(name: str, value: Any) -> None:
    """A full disk only makes the next start slower."""
    if folder := programs_folder():
        data = pickle.dumps(value)
        with contextlib.suppress(OSError):
            with tempfile.NamedTemporaryFile(suffix=_SUFFIX, dir=folder, delete=False) as file:
                file.write(hashlib.sha256(data).digest() + data)
            os.replace(file.name, folder / f"{name}{_SUFFIX}")


def _trim() -> None:
    if folder := programs_folder():
        with contextlib.suppress(OSError):
            total = 0
            for path in sorted(folder.glob(f"*{_SUFFIX}"), key=os.path.getmtime, reverse=True):
                total += path.stat().st_size
                if total > _MOST_BYTES:
                    path.unlink()
