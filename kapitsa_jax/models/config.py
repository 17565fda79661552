"""A model as the rest of the program sees it: an embedding, residual blocks and a head."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from kapitsa_jax.models.drafters.drafter import Drafter
from pallas_kernels.work import Chunks, Rows, Runs

if TYPE_CHECKING:
    from kapitsa_jax.models.vision import Tower


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A published tensor's shape, and the range that a preset draws it from."""

    shape: tuple[int, ...]
    low: float
    high: float
    # For dividing it among devices: the lengths of what it holds one after another, if several.
    segments: tuple[int, ...] = ()
    shared: bool = False  # Its heads may be fewer than the devices. Neighbours then hold the same.

    def made_of(self, *segments: int) -> "Tensor":
        return dataclasses.replace(self, segments=segments)

    @classmethod
    def linear(cls, outputs: int, inputs: int) -> "Tensor":
        bound = (3 / inputs) ** 0.5  # Keeps the variance of its input.
        return cls((outputs, inputs), -bound, bound)

    @classmethod
    def norm(cls, size: int, offset: float = 0.0) -> "Tensor":
        return cls((size,), 0.8 - offset, 1.2 - offset)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What a block may need besides its own weights and state."""

    work: Rows | Chunks
    cos: jax.Array
    sin: jax.Array
    plane: jax.Array  # int32[1]: the first of the block's planes in a page.


class Block(Protocol):
    """A kind of residual block. It is hashable, so equal blocks are traced once."""

    @property
    def planes(self) -> int:
        """State that grows: how many vectors of `Config.head_size` a token adds."""

    @property
    def fits_mosaic(self) -> bool:
        """Whether the Mosaic kernels take these shapes."""

    def shard(self, shards: int) -> "Block | None":
        """What each of so many devices holds, if it divides. Their outputs add up to this one's."""

    def tensors(self) -> dict[str, Tensor]:
        """The published tensors, by their names below the layer's prefix."""

    def pack(self, tensors: Mapping[str, jax.Array], dtype: jnp.dtype) -> Any:
        """Turns the published tensors into the pytree that `apply` takes."""

    def fixed_state(self, rows: int, dtype: jnp.dtype) -> Any:
        """State of fixed size: a pytree of shapes, each with a leading axis of `rows`."""

    def apply(
        self, params: Any, x: jax.Array, pool: jax.Array | None, fixed: Any, context: Context
    ) -> tuple[jax.Array, jax.Array | None, Any]:
        """Gives the [rows, parts, width] to add to the stream, the pool and the fixed state."""


@runtime_checkable
class Recurrent(Protocol):
    """A block with fixed state. For `Runs`, its `apply` gives that state as `Tentative`."""

    def commit(self, params: Any, fixed: Any, pending: Any, work: Runs) -> Any:
        """Takes the accepted drafts into the fixed state."""


@dataclasses.dataclass(frozen=True)
class Layer:
    block: Block
    prefix: str  # Of the block's tensors.
    norm: str  # The tensor of the norm before it.


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int
    width: int
    layers: tuple[Layer, ...]
    tied: bool  # The head is the embedding.
    eps: float
    norm_offset: float  # Norms scale by this plus their weight.
    head_size: int
    frequencies: tuple[float, ...]  # Rotary: one for each pair of a head's columns.
    max_context: int
    tower: "Tower | None" = None  # Turns images into embeddings.
    drafter: Drafter | None = None
    shards: int = 1  # Above 1, this is one device's part of a model.

    @property
    def feature_planes(self) -> int:
        """A page's last planes hold the drafter's feature of each token, if it reads one."""
        return -(-self.width // self.head_size) if self.drafter and self.drafter.window else 0

    @property
    def planes(self) -> int:
        return sum(layer.block.planes for layer in self.layers) + self.feature_planes

    @property
    def fits_mosaic(self) -> bool:
        wide = self.width % 64 == 0 and self.width >= 128
        return wide and all(layer.block.fits_mosaic for layer in self.layers)
