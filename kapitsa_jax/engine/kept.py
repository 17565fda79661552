"""Keeps an engine's compiled programs whole, so that a later start traces nothing.

The files are pickles. They lie in the user's own folder of programs, never in the cache folder.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
from jax.experimental import serialize_executable

import kapitsa_jax
import pallas_kernels
from kapitsa_jax.engine.hardware import programs_folder
from kapitsa_jax.engine.plan import Plan

_MOST_BYTES = 1 << 30
_DIGEST = hashlib.sha256().digest_size


def path_for(plan: Plan) -> Path | None:
    """Named by all that the programs are made from: the plan, the source and JAX's settings."""
    if plan.hardware.cpu or (folder := programs_folder()) is None:
        return None
    settings = {k: v for k, v in jax.config.values.items() if "cache" not in k}
    flags = {k: v for k, v in os.environ.items() if k.startswith(("XLA_FLAGS", "MOSAIC_"))}
    versions = (sys.version, jax.__version__, jaxlib.__version__, flax.__version__)
    key = hashlib.sha256(repr((plan, versions, sorted(settings.items()), flags)).encode())
    ours, kernels = Path(kapitsa_jax.__path__[0]), Path(pallas_kernels.__path__[0])
    for root in (ours / "engine", ours / "models", kernels):
        for source in sorted(root.rglob("*.py")):
            key.update(source.read_bytes())
    return folder / f"{key.hexdigest()}.engine"


def load(path: Path, threads: Executor) -> tuple[dict[Any, Any], str] | None:
    """The programs and the description of their arithmetic; None if missing or damaged."""
    try:
        data = path.read_bytes()
        path.touch()
    except OSError:
        return None
    if hashlib.sha256(data[_DIGEST:]).digest() != data[:_DIGEST]:
        return None
    packed, arithmetic = pickle.loads(data[_DIGEST:])
    unpack = serialize_executable.deserialize_and_load
    return {key: threads.submit(unpack, *parts) for key, parts in packed.items()}, arithmetic


def save(path: Path, programs: Mapping[Any, Any], arithmetic: str) -> None:
    """A full disk only makes the next start slower."""
    packed = {key: serialize_executable.serialize(program) for key, program in programs.items()}
    data = pickle.dumps((packed, arithmetic))
    with contextlib.suppress(OSError):
        with tempfile.NamedTemporaryFile(suffix=path.suffix, dir=path.parent) as file:
            file.write(hashlib.sha256(data).digest() + data)
            file.flush()
            path.unlink(missing_ok=True)
            path.hardlink_to(file.name)
        total = 0
        for other in sorted(path.parent.glob("*.engine"), key=os.path.getmtime, reverse=True):
            total += other.stat().st_size
            if total > _MOST_BYTES:
                other.unlink()
