"""An inference engine for hybrid language models whose cache changes no bit.

The names here are the public API. Each is imported on first use, so that importing the package
loads no JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kapitsa_jax.errors import RequestError, SnapshotError, StartupError

if TYPE_CHECKING:
    from kapitsa_jax.library.comparison import Comparison as Comparison
    from kapitsa_jax.library.comparison import compare as compare
    from kapitsa_jax.library.completion import Completion as Completion
    from kapitsa_jax.library.model import Model as Model
    from kapitsa_jax.library.model import load as load
    from kapitsa_jax.library.pure import Pure as Pure
    from kapitsa_jax.library.snapshot import Snapshot as Snapshot
    from kapitsa_jax.library.snapshot import load_snapshot as load_snapshot
    from kapitsa_jax.library.tasks import Score as Score
    from kapitsa_jax.models.step import Batch as Batch
    from kapitsa_jax.models.step import Params as Params
    from kapitsa_jax.models.step import State as State
    from kapitsa_jax.models.step import step as step

_MODULES = {
    "library.comparison": ("Comparison", "compare"),
    "library.completion": ("Completion",),
    "library.model": ("Model", "load"),
    "library.pure": ("Pure",),
    "library.snapshot": ("Snapshot", "load_snapshot"),
    "library.tasks": ("Score",),
    "models.step": ("Batch", "Params", "State", "step"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

__all__ = ["RequestError", "SnapshotError", "StartupError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
