"""The runner's vision tower: launches its programs tile by tile, and keeps the embeddings."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import lax

from kapitsa_jax.interface.device import Span
from kapitsa_jax.interface.images import Cells
from kapitsa_jax.models import vision
from kapitsa_jax.models.snapshots import size_of
from kapitsa_jax.models.vision import Tower, Weights
from kapitsa_jax.runner.hardware import Hardware
from kapitsa_jax.runner.readback import InJax, Launched
from pallas_kernels.backend import Backend

# On a GPU a tile must fill the cores, and take longer to run than to launch.
_GPU_TILE, _CPU_TILE = 512, 64
# Prefill is given a row a token: its row of the embeddings, or -1, and three rotary positions.
IMAGE_INPUT_COLUMNS = 4


@dataclasses.dataclass(frozen=True)
class EncoderPlan:
    tower: Tower
    backend: Backend
    dtype: jnp.dtype
    hardware: Hardware
    most_tokens: int  # Of one image.
    embedding_rows: int

    @property
    def tile_cells(self) -> int:
        return _CPU_TILE if self.hardware.cpu else _GPU_TILE

    @property
    def tile_patches(self) -> int:
        return self.tile_cells * self.tower.merge**2

    @functools.cached_property
    def params(self) -> Sequence[Any]:
        """Shapes."""
        return [group.shapes(self.dtype) for _, group in self.tower.groups()]

    @property
    def keys(self) -> jax.ShapeDtypeStruct:
        tiles = -(-self.most_tokens // self.tile_cells)
        return vision.keys_shape(self.tower, self.backend, self.dtype, tiles * self.tile_patches)

    @property
    def embeddings(self) -> jax.ShapeDtypeStruct:
        shape = (self.embedding_rows, self.tower.text_width)
        return jax.ShapeDtypeStruct(shape, self.backend.storage(self.dtype))

    @property
    def device_bytes(self) -> int:
        """With the largest image's stream, angles and queries, and a few tiles' temporaries."""
        tower, keys = self.tower, self.keys
        image = 4 * keys.shape[0] * (tower.width + tower.head_size) + size_of(keys) // 2
        return size_of((self.params, keys, self.embeddings)) + image + self.working_bytes

    @property
    def working_bytes(self) -> int:
        return 16 * self.tile_patches * (self.tower.inner + 512 * self.tower.heads)

    @property
    def compiler_options(self) -> dict[str, Any]:
        # With nothing tuned, cuBLAS has the better matmuls. A CUDA graph would be updated with new
        # addresses for every launch.
        options = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_enable_command_buffer": ""}
        return options if self.hardware.cuda else {}

    def programs(self) -> dict[str, tuple[Callable[..., Any], tuple[Any, ...], str]]:
        """Each program's function, the shapes of its arguments, and the name of the donated one."""
        tower, (first, layer, *_, last) = self.tower, self.params
        shape, patches = jax.ShapeDtypeStruct, self.tile_patches
        cells = shape((self.tile_cells, tower.cell, tower.cell, 3), jnp.uint8)
        stream = shape((patches, tower.width), jnp.float32)
        angles: Any = shape((patches, tower.head_size // 2), jnp.float32)
        top, count, place, rows = (shape(s, jnp.int32) for s in ((), (1,), (3,), cells.shape[:1]))
        tile: Any = vision.Tile(top, count, angles, angles)  # type: ignore[arg-type]
        keys, bind = self.keys, functools.partial
        queries = shape((patches, tower.heads, keys.shape[2]), self.dtype)
        return {
            "embed": (bind(vision.embed, tower), (first, cells, place), ""),
            "project": (bind(vision.project, tower), (layer, stream, tile, keys), "keys"),
            "mix": (
                bind(vision.mix, tower, self.backend),
                (layer, stream, queries, keys, count),
                "",
            ),
            "merge": (bind(_merge, tower), (last, stream, self.embeddings, rows), "embeddings"),
        }

    def describe(self) -> str:
        """Its arithmetic, for the namespace."""
        traced = (jax.make_jaxpr(run)(*shapes) for run, shapes, _ in self.programs().values())
        return repr([self.compiler_options, *(j.pretty_print(use_color=False) for j in traced)])


def _merge(
    tower: Tower, weights: Weights, stream: jax.Array, embeddings: jax.Array, rows: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Also gives a scalar to wait for."""
    merged = lax.bitcast_convert_type(vision.merge(tower, weights, stream), embeddings.dtype)
    return embeddings.at[rows].set(merged, mode="drop", unique_indices=True), merged[0, 0]


class Encoder:
    def __init__(
        self,
        plan: EncoderPlan,
        params: Sequence[Weights],
        buffers: tuple[jax.Array, jax.Array],
        programs: Mapping[Any, Any],
    ) -> None:
        """`buffers` have the shapes of the plan's keys and embeddings, and any contents."""
        self.plan = plan
        self.keys, self.embeddings = buffers
        self.params = params
        self._programs = programs

    def prefill_arguments(
        self, spans: Sequence[Span], offsets: Sequence[int], rows: int
    ) -> tuple[jax.Array, np.ndarray]:
        """For a step of so many rows, in which the spans start at `offsets`."""
        image_inputs = np.full((rows, IMAGE_INPUT_COLUMNS), (-1, 0, 0, 0), np.int32)
        for span, offset in zip(spans, offsets, strict=False):
            own = image_inputs[offset : offset + len(span.tokens)]
            if span.image_inputs:
                own[:, 0], own[:, 1:] = span.image_inputs.rows, span.image_inputs.rotary
            else:
                own[:, 1:] = span.start + np.arange(len(own))[:, None]
        return self.embeddings, image_inputs

    def launches(
        self, cells: Cells, rows: npt.NDArray[np.int32]
    ) -> Iterator[tuple[int, jax.Array]]:
        """Launches a program each turn. Yields its FLOPs, and something to wait for.

        The embeddings go to `rows`. Images take turns whole, since they share `keys`.
        """
        plan, tower, run = self.plan, self.plan.tower, self._programs
        size, (first, *layers, last) = plan.tile_cells, self.params
        flat = cells.reshape(len(rows), tower.cell, tower.cell, 3)
        starts = range(0, len(rows), size)
        streams, tiles = [], []
        for start in starts:
            part = flat[start : start + size]
            part = np.pad(part, ((0, size - len(part)), (0, 0), (0, 0), (0, 0)))
            stream, tile = run["embed"](first, part, np.array([start, *cells.shape[:2]], np.int32))
            streams.append(stream)
            tiles.append(tile)
        flops = 2 * plan.tile_patches * tower.width  # For each column of a product.
        rest = tower.width + 2 * tower.inner + 2 * len(rows) * tower.merge**2
        for layer in layers:
            queries = []
            for stream, tile in zip(streams, tiles, strict=True):
                projected, self.keys = run["project"](layer, stream, tile, self.keys)
                queries.append(projected)
                yield flops * 3 * tower.width, projected
            for i, tile in enumerate(tiles):
                streams[i] = run["mix"](layer, streams[i], queries[i], self.keys, tile.count)
                yield flops * rest, streams[i]
        # Rows past the end of the embeddings are dropped.
        padded = np.append(rows, plan.embedding_rows + np.arange(size)).astype(np.int32)
        for start, stream in zip(starts, streams, strict=True):
            target = padded[start : start + size]
            self.embeddings, done = run["merge"](last, stream, self.embeddings, target)
        yield 0, done


class Encoding:
    """An image on its way through the tower. The last launch must count no FLOPs."""

    def __init__(self, launches: Iterator[tuple[int, jax.Array]], flops_per_token: int) -> None:
        self.done = False
        self._launches = launches
        self._flops_per_token = flops_per_token

    def advance(self, tokens: int) -> Launched:
        left = tokens * self._flops_per_token
        for flops, awaited in self._launches:
            if (left := left - flops) <= 0:
                return Launched(InJax(awaited, fetch=False), tuple)
        self.done = True
        return Launched(InJax(awaited, fetch=False), tuple)
