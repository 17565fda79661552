"""A model as the rest of the program sees it: an embedding, layers and a head."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from kapitsa_jax.models.drafters.drafter import Drafter
from kapitsa_jax.models.rope import Rope
from kapitsa_jax.models.tensor import Tensor
from kapitsa_jax.models.vision import Tower
from pallas_kernels import matmul, norm, sampling
from pallas_kernels.backend import Backend, Op
from pallas_kernels.matrices import Matrix
from pallas_kernels.metadata import DecodeMetadata, Metadata, PrefillMetadata, VerifyMetadata


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What a mixer may need besides its own weights and state."""

    meta: DecodeMetadata | PrefillMetadata
    cos: jax.Array
    sin: jax.Array
    plane: jax.Array  # int32[1]: the first of the mixer's planes in a page.


class Mixer(Protocol):
    """What a layer adds to the residual stream: attention, an MLP, a recurrence or experts.

    It is hashable, so equal mixers are traced once.
    """

    @property
    def tag(self) -> str:
        """Names its kind in the cache's namespace, so it never changes."""

    @property
    def planes(self) -> int:
        """Its share of the KV cache: how many vectors of `Config.head_size` a token adds."""

    def ops(self) -> list[Op]:
        """The ops that `apply` runs, so that start-up can say which kernel each gets."""

    def shard(self, shards: int) -> "Mixer | None":
        """What each of so many devices holds, if it divides. Their outputs add up to this one's."""

    def tensors(self) -> dict[str, Tensor]:
        """The published tensors, by their names below the layer's prefix."""

    def pack(self, tensors: Mapping[str, Matrix], dtype: jnp.dtype) -> Any:
        """Turns the published tensors into the pytree that `apply` takes.

        One that is `packable` may be quantised, so only `pallas_kernels.matrices` may handle it.
        """

    def fixed_state(self, rows: int, dtype: jnp.dtype) -> Any:
        """State of fixed size: a pytree of shapes, each with a leading axis of `rows`."""

    def apply(
        self, params: Any, x: jax.Array, pool: jax.Array | None, fixed: Any, context: Context
    ) -> tuple[jax.Array, jax.Array | None, Any]:
        """Gives the [rows, parts, width] to add to the stream, the pool and the fixed state."""


@runtime_checkable
class Recurrent(Protocol):
    """A mixer with fixed state. When verifying drafts, `apply` gives it as `PendingState`."""

    def commit(self, params: Any, fixed: Any, pending: Any, meta: VerifyMetadata) -> Any:
        """Takes the accepted drafts into the fixed state."""


@runtime_checkable
class Sharing(Protocol):
    """A mixer with no state that takes a mixed step's prompt rows and decode rows together."""

    def shares_weights(self, params: Any, backend: Backend) -> bool:
        """Whether `apply_both` reads them once."""

    def apply_both(
        self, params: Any, xs: Sequence[jax.Array], metas: Sequence[Metadata]
    ) -> list[jax.Array]:
        """For the prompt rows and then the decode rows, what `apply` adds, bit for bit."""


@dataclasses.dataclass(frozen=True)
class Layer:
    mixer: Mixer
    prefix: str  # Of the mixer's tensors.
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
    rope: Rope
    max_context: int
    tower: Tower | None = None  # Turns images into embeddings.
    drafter: Drafter | None = None
    shards: int = 1  # Above 1, this is one device's part of a model.
    # The namespace has it already, as the type of the pool.
    fp8_cache: bool = dataclasses.field(default=False, metadata={"fingerprint": False})

    @property
    def feature_planes(self) -> int:
        """A page's last planes hold the drafter's feature of each token, if it reads one."""
        return -(-self.width // self.head_size) if self.drafter and self.drafter.window else 0

    @property
    def planes(self) -> int:
        return sum(layer.mixer.planes for layer in self.layers) + self.feature_planes

    def ops(self) -> list[Op]:
        """Each once, with those of the drafter and the vision tower."""
        table_rows = -(-self.vocab_size // (self.shards * matmul.GROUP)) * matmul.GROUP
        ops = [norm.add_norm_op(self.width), matmul.op(table_rows, self.width)]
        ops.append(sampling.op(self.vocab_size))
        for part in dict.fromkeys(
            [*(layer.mixer for layer in self.layers), self.drafter, self.tower]
        ):
            ops += part.ops() if part else []
        return list(dict.fromkeys(ops))
