"""A mixture of experts: a router, the experts that it chooses among, and perhaps a shared one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from kapitsa_jax.errors import StartupError
from kapitsa_jax.models.config import Context
from kapitsa_jax.models.shards import share_of
from kapitsa_jax.models.tensor import Tensor
from pallas_kernels import experts, matmul, matrices, router, router_softmax
from pallas_kernels.backend import Backend, Op
from pallas_kernels.matrices import GateAndUp, Matrix
from pallas_kernels.metadata import Metadata
from pallas_kernels.router import Routes, Routing

_BIAS = "gate.e_score_correction_bias"


@dataclasses.dataclass(frozen=True)
class Experts:
    """The shared expert is cut into experts of the routed size, which every token takes.

    They join the others' stack, unless they are quantised differently.
    """

    width: int
    inner: int
    shared_inner: int  # 0 if there is no shared expert.
    routed: Routing
    gated: bool  # Qwen's: gated SiLU, and a gate on the shared expert. Else Nemotron's relu^2.

    tag = "experts"
    planes = 0

    def __post_init__(self) -> None:
        routed = self.routed
        size, odd = divmod(routed.experts, routed.groups)
        if odd or routed.top_groups > routed.groups or (size < 2 and routed.groups > 1):
            raise StartupError(
                f"config.json keeps {routed.top_groups} of {routed.groups} groups, "
                f"which {routed.experts} experts cannot form."
            )
        if routed.top_k > size * routed.top_groups:
            raise StartupError(
                f"config.json has num_experts_per_tok={routed.top_k}, "
                f"but only {size * routed.top_groups} experts can be chosen."
            )

    @property
    def routing(self) -> Routing:
        shared = -(-self.shared_inner // self.inner)
        return dataclasses.replace(
            self.routed, shared=shared, shared_gate=self.gated and shared > 0
        )

    def ops(self) -> list[Op]:
        logits = matmul.op(self.routing.columns, self.width)
        ops = [logits, router.op(self.width), experts.op(self.width, self.inner)]
        return [*ops, router_softmax.op(self.routed.experts)] if self._whole_softmax else ops

    @property
    def _whole_softmax(self) -> bool:
        return not (self.routed.sigmoid or self.routed.normalise)

    def shard(self, shards: int) -> "Experts | None":
        """Each device has a part of every expert, so routing leaves none of them idle."""
        if min(self.inner, self.shared_inner or self.inner) < shards:
            return None
        inner, shared_inner = share_of(self.inner, shards), share_of(self.shared_inner, shards)
        return dataclasses.replace(self, inner=inner, shared_inner=shared_inner)

    def tensors(self) -> dict[str, Tensor]:
        def stack(outputs: int, inputs: int) -> Tensor:
            shape = (self.routed.experts, outputs, inputs)
            return dataclasses.replace(Tensor.projection(outputs, inputs), shape=shape)

        (up, shared), halves = self._names, [self.inner] * (1 + self.gated)
        tensors = {
            "gate.weight": Tensor.linear(self.routed.experts, self.width),
            up: stack(sum(halves), self.width).made_of(*halves),
            "experts.down_proj": stack(self.width, self.inner),
        }
        if self.shared_inner:
            tensors[f"{shared}.up_proj.weight"] = Tensor.projection(self.shared_inner, self.width)
            tensors[f"{shared}.down_proj.weight"] = Tensor.projection(self.width, self.shared_inner)
        if self.routing.shared_gate:
            tensors[f"{shared}.gate_proj.weight"] = Tensor.projection(self.shared_inner, self.width)
            tensors["shared_expert_gate.weight"] = Tensor.linear(1, self.width)
        if self.routed.sigmoid:
            tensors[_BIAS] = Tensor((self.routed.experts,), -0.05, 0.05)
        return tensors

    @property
    def _names(self) -> tuple[str, str]:
        """Of the stacked first matrices, and of the shared expert."""
        if self.gated:
            return "experts.gate_up_proj", "shared_expert"
        return "experts.up_proj", "shared_experts"

    def pack(self, tensors: Mapping[str, Matrix], dtype: jnp.dtype) -> Any:
        routing, gate, up = self.routing, tensors["gate.weight"], tensors[self._names[0]]
        if isinstance(up, GateAndUp):
            up = matrices.interleave(up.gate, up.up)
        elif self.gated:
            halves = slice(self.inner), slice(self.inner, None)
            up = matrices.interleave(*(matrices.take_rows(up, half) for half in halves))
        stacks = [(up, tensors["experts.down_proj"])]
        if routing.shared:
            stacks.append(self._shared_stacks(tensors))
            if all(map(matrices.alike, *stacks)):
                stacks = [jax.tree.map(lambda *both: jnp.concatenate(both), *stacks)]
        if routing.shared_gate:
            gate = jnp.concatenate([gate, tensors["shared_expert_gate.weight"]])
        routed, *apart = (experts.Weights(*(matrices.cast(m, dtype) for m in s)) for s in stacks)
        bias = tensors[_BIAS].astype(jnp.float32) if routing.sigmoid else jnp.zeros(0, jnp.float32)
        return {
            "router": jnp.pad(gate, ((0, routing.columns - len(gate)), (0, 0))).astype(dtype),
            "bias": jnp.pad(bias, (0, routing.columns - len(bias))),
            "experts": routed,
            "shared": apart[0] if apart else None,
        }

    def _shared_stacks(self, tensors: Mapping[str, Matrix]) -> tuple[Matrix, Matrix]:
        """Up and down. Padding with zeros adds nothing."""

        def stack(name: str, piece: Callable[[Matrix, int], Matrix]) -> Matrix:
            matrix = tensors[f"{self._names[1]}.{name}.weight"]
            pieces = (piece(matrix, i) for i in range(self.routing.shared))
            return jax.tree.map(lambda *each: jnp.stack(each), *pieces)

        def rows(matrix: Matrix, i: int) -> Matrix:
            own = matrices.take_rows(matrix, slice(i * self.inner, (i + 1) * self.inner))
            return matrices.pad_rows(own, self.inner)

        up = stack("up_proj", rows)
        up = matrices.interleave(stack("gate_proj", rows), up) if self.gated else up
        return up, stack(
            "down_proj", lambda matrix, i: matrices.take_columns(matrix, i, self.inner)
        )

    @property
    def chosen_share(self) -> float:
        return self.routed.top_k / self.routed.experts

    def used_share(self, params: Any) -> list[tuple[Any, Fraction]]:
        routing, stacks = self.routing, params["experts"]
        taken = routing.per_token if params["shared"] is None else routing.top_k
        share = Fraction(taken, stacks.down.shape[0])
        return [(stacks, share), (params | {"experts": None}, Fraction(1))]

    def working_bytes(self, rows: int) -> int:
        """The sorted rows on their way in and out, and the counts that sort them."""
        routing = self.routing
        tiles = experts.most_tiles(routing.per_token * rows, routing.total, experts.TILE)
        return tiles * experts.TILE * (4 * self.width + 2 * self.inner) + 12 * rows * routing.total

    def fixed_state(self, rows: int, dtype: jnp.dtype) -> None:
        return None

    def apply(
        self, params: Any, x: jax.Array, pool: jax.Array | None, fixed: None, context: Context
    ) -> tuple[jax.Array, jax.Array | None, None]:
        routed = self._route(params, x, context.meta)
        parts = [
            experts.mix(x, routes, stack, context.meta)
            for routes, stack in zip(routed, _stacks(params), strict=True)
        ]
        return jnp.concatenate(parts, axis=1), pool, fixed

    def shares_weights(self, params: Any, backend: Backend) -> bool:
        return experts.shares_tiles(params["experts"], backend)

    def apply_both(
        self, params: Any, xs: Sequence[jax.Array], metas: Sequence[Metadata]
    ) -> list[jax.Array]:
        prompt, decode = (
            [experts.Rows(x, routes, meta) for routes in self._route(params, x, meta)]
            for x, meta in zip(xs, metas, strict=True)
        )
        by_stack = map(experts.mix_both, prompt, decode, _stacks(params))
        return [jnp.concatenate(parts, axis=1) for parts in zip(*by_stack, strict=True)]

    def _route(self, params: Any, x: jax.Array, meta: Metadata) -> list[Routes]:
        """Into each of `_stacks`."""
        routes = router.route(x, params["router"], params["bias"], meta, self.routing)
        if self._whole_softmax:
            routes = router_softmax.reweigh(x, params["router"], routes, meta, self.routing)
        if params["shared"] is None:
            return [routes]
        top_k, (ids, weights) = self.routed.top_k, routes
        shared = Routes(ids[top_k:] - self.routed.experts, weights[top_k:])
        return [Routes(ids[:top_k], weights[:top_k]), shared]


def _stacks(params: Any) -> list[experts.Weights]:
    return [params[name] for name in ("experts", "shared") if params[name] is not None]
