"""What a model's blocks read, compute and keep in memory, from the shapes of their weights."""

from typing import Any, Protocol, runtime_checkable

import jax

from kapitsa_jax.models.config import Block, Config
from kapitsa_jax.models.step import Params


@runtime_checkable
class Sparse(Protocol):
    """A block of which each token uses a part. Any other is taken to use all its matrices."""

    @property
    def chosen_share(self) -> float:
        """Of the weights among which a token chooses."""

    def used(self, params: Any) -> Any:
        """The shapes of a dense block that would cost one token as much."""

    def working_bytes(self, rows: int) -> int:
        """The most that a step of this many rows holds while the block runs."""


def used_weights(config: Config, params: Params) -> list[Any]:
    """For each block, the shapes of the weights that one token uses."""
    return [b.used(p) if isinstance(b, Sparse) else p for b, p in _blocks(config, params)]


def flops_per_token(config: Config, params: Params) -> int:
    return 2 * sum(matrix.size for matrix in _matrices(used_weights(config, params)))


def chosen_share(config: Config) -> float:
    blocks = (layer.block for layer in config.layers)
    return max((block.chosen_share for block in blocks if isinstance(block, Sparse)), default=0.0)


def working_bytes(config: Config, params: Params, rows: int) -> int:
    """Of the block that needs most."""
    return max(
        block.working_bytes(rows)
        if isinstance(block, Sparse)
        else 12 * rows * max(matrix.shape[0] for matrix in _matrices(weights))
        for block, weights in _blocks(config, params)
    )


def _blocks(config: Config, params: Params) -> list[tuple[Block, Any]]:
    return [(layer.block, p) for layer, p in zip(config.layers, params.blocks, strict=True)]


def _matrices(weights: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(weights) if leaf.ndim == 2]
