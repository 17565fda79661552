"""An engine's slots may log a layer's newest updates, where a snapshot has them taken in.

A log is extra room at the end of a leaf of the fixed state, and zeros are an empty one.
"""

import functools
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from kapitsa_jax.models.config import Config
from kapitsa_jax.models.step import State
from pallas_kernels.backend import Backend


@runtime_checkable
class Logged(Protocol):
    """A mixer whose decode steps can use a log. Its prefill leaves the log empty."""

    def with_log(self, fixed: Any, backend: Backend) -> Any:
        """The shapes of `fixed_state`, with room for the log if this back end keeps one."""

    def flush(self, fixed: Any, row: jax.Array, backend: Backend) -> Any:
        """Takes in that row's log, which moves no bit of any later step."""


def with_logs(config: Config, backend: Backend, shapes: State) -> State:
    """Steps must donate such a state."""
    fixed = (
        layer.mixer.with_log(held, backend) if isinstance(layer.mixer, Logged) else held
        for layer, held in zip(config.layers, shapes.fixed, strict=True)
    )
    return shapes.replace(fixed=tuple(fixed))


def flush(config: Config, backend: Backend, fixed: Any, row: jax.Array) -> tuple[Any, ...]:
    return tuple(
        _flush(layer.mixer, held, row, backend) if isinstance(layer.mixer, Logged) else held
        for layer, held in zip(config.layers, fixed, strict=True)
    )


def plain_shapes(config: Config) -> list[tuple[int, ...]]:
    """Of one row of each leaf, without its log."""
    fixed = [layer.mixer.fixed_state(1, jnp.dtype(jnp.float32)) for layer in config.layers]
    return [leaf.shape[1:] for leaf in jax.tree.leaves(fixed)]


def plain_row(config: Config, fixed: Any, row: jax.Array) -> list[jax.Array]:
    """A row that has been flushed, as a snapshot holds it."""
    each = zip(jax.tree.leaves(fixed), plain_shapes(config), strict=True)
    return [leaf[row][tuple(map(slice, shape))] for leaf, shape in each]


@functools.partial(jax.jit, static_argnums=(0, 3))  # So that a kind of mixer is lowered once.
def _flush(mixer: Logged, fixed: Any, row: jax.Array, backend: Backend) -> Any:
    return mixer.flush(fixed, row, backend)
