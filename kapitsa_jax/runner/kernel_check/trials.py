"""Lists what a model asks of each op: its shapes, its weight's format and its kinds of step."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from kapitsa_jax.models.config import Config
from kapitsa_jax.models.drafters.dflash import DFlash
from kapitsa_jax.models.drafters.mtp import Mtp
from kapitsa_jax.models.experts import Experts
from kapitsa_jax.models.families.nemotron_h import Mamba
from kapitsa_jax.models.families.qwen3_5 import GatedDeltaNet
from kapitsa_jax.models.mixers import Attention, Mlp
from kapitsa_jax.models.step import Params, head_of
from pallas_kernels import (
    attention,
    convolution,
    experts,
    full_attention,
    gdn,
    mamba,
    matmul,
    norm,
    ring,
    rotary,
    router,
    sampling,
    tiled,
)
from pallas_kernels.backend import Backend, Op
from pallas_kernels.matrices import GateAndUp, Matrix, quantised_parts
from pallas_kernels.metadata import MAX_RUN
from pallas_kernels.quantised import Quantised
from pallas_kernels.samples import rowwise, stateful


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    metadata: Callable[[Backend, int], Any]
    # Lowest first. No option chooses them, since none but `--kernels` may choose a kernel.
    heights: tuple[int, ...]


PREFILL = Step("prefill", stateful.chunks, (256, 1024))
DECODE = Step("decode", stateful.rows, (8, 64))
VERIFY = Step("verification", stateful.runs, (24, 64))
_FORCED = Step("scoring", stateful.forced, (24,))
_ONE_PREFILL = dataclasses.replace(PREFILL, heights=(256,))
# A product's tiles differ, and a dense one changes its kernel past 128 rows.
_EACH_DECODE = dataclasses.replace(DECODE, heights=(8, 16, 32, 64, 256))
_PRODUCT_STEPS = (PREFILL, _EACH_DECODE)
_EXPERT_STEPS = (PREFILL, dataclasses.replace(DECODE, heights=(8, 16, 32, 64)))
_DRAFT = Step("drafting", stateful.sequences, (4,))  # Its bits may follow the batch.


@dataclasses.dataclass(frozen=True)
class Trial:
    """One sample in one kind of step. If it fails, XLA takes all of its ops."""

    ops: tuple[Op, ...]
    step: Step
    sample: Callable[..., Any]
    shapes: tuple[Any, ...]

    @property
    def key(self) -> str:
        return repr((self.sample.__name__, self.step.name, self.step.heights, self.shapes))

    def run(self, backend: Backend, height: int) -> list[jax.Array]:
        """The live results. A lower step's are the first rows of a higher one's."""
        return jax.tree.leaves(self.sample(self.step.metadata(backend, height), *self.shapes))


def list_trials(config: Config, params: Params, backend: Backend) -> list[Trial]:
    """Those that reach a kernel. `params` are shapes, not yet laid out for any kernel."""
    trials = [
        *_trials(
            [norm.add_norm_op(config.width)], (PREFILL, DECODE), rowwise.add_norm, config.width
        ),
        # Only DFlash runs the head as prefill, but a drafter must not choose the model's kernels.
        *_matmul(head_of(params), "float32", [_EACH_DECODE, _ONE_PREFILL]),
        *_trials([sampling.op(config.vocab_size)], [DECODE], rowwise.sample, config.vocab_size),
    ]
    for layer, weights in zip(config.layers, params.mixers, strict=True):
        trials += _mixer(layer.mixer, weights, config.fp8_cache)
    if isinstance(config.drafter, Mtp):
        trials += _mtp(config.drafter, params.drafter)
    if isinstance(config.drafter, DFlash):
        trials += _dflash(config.drafter, params.drafter)
    if tower := config.tower:
        size = full_attention.head_columns(tower.head_size, backend)
        trials += _trials(tower.ops(), [_ONE_PREFILL], stateful.attend_fully, tower.heads, size)
    distinct = {trial.key: trial for trial in trials}.values()
    reached = (tuple(filter(backend.has_kernel, trial.ops)) for trial in distinct)
    return [
        dataclasses.replace(t, ops=ops) for t, ops in zip(distinct, reached, strict=True) if ops
    ]


def _trials(
    ops: Sequence[Op], steps: Sequence[Step], sample: Callable[..., Any], *shapes: Any
) -> list[Trial]:
    return [Trial(tuple(dict.fromkeys(ops)), step, sample, shapes) for step in steps]


def _matmul(weight: Matrix, how: str, steps: Sequence[Step] = _PRODUCT_STEPS) -> list[Trial]:
    gated = how == "gated" and not isinstance(weight, GateAndUp)
    ops = [
        tiled.op(part) if isinstance(part, Quantised) else matmul.op(*part.shape, gated=gated)
        for part in jax.tree.leaves(weight, is_leaf=lambda node: isinstance(node, Quantised))
    ]
    return _trials(ops, steps, rowwise.project, weight, how)


def _mixer(mixer: Any, weights: Any, fp8_cache: bool = False) -> Iterator[Trial]:
    if isinstance(mixer, Experts):
        yield from _experts(mixer, weights)
        return
    columns = weights["in"].shape[0]
    how = ("gated" if mixer.gated else "squared") if isinstance(mixer, Mlp) else "plain"
    yield from _matmul(weights["in"], how) + _matmul(weights["out"], "parts")
    match mixer:
        case Attention(heads=heads):
            yield from _rotary(mixer, heads.rotating, columns)
            steps = (PREFILL, DECODE, VERIFY)
            yield from _trials([attention.op(heads)], steps, stateful.attend, heads, fp8_cache)
        case GatedDeltaNet(heads=heads):
            op = convolution.op(heads.mixed, heads.size, heads.key)
            yield from _trials([op], [PREFILL], stateful.convolve, heads, columns)
            yield from _trials([gdn.op(heads)], [PREFILL], stateful.scan, heads, columns)
            steps = (DECODE, VERIFY, _FORCED)
            yield from _trials([gdn.op(heads)], steps, stateful.recur, heads, columns)
            op = norm.gated_norm_op(heads.value, heads.size)
            shapes = (heads.value, heads.size, heads.mixed, columns)
            yield from _trials([op], [PREFILL], rowwise.gated_norm, *shapes)
        case Mamba(heads=heads):
            op = convolution.op(*heads.tiles)
            yield from _trials([op], [PREFILL], stateful.convolve_with_bias, heads, columns)
            op = mamba.op(heads)
            yield from _trials([op], [PREFILL], stateful.scan_mamba, heads, columns)
            yield from _trials([op], (DECODE, VERIFY), stateful.recur_mamba, heads, columns)
            shapes = (heads.groups, heads.members * heads.size, heads.mixed, columns)
            op = norm.grouped_norm_op(*shapes[1:3])
            yield from _trials([op], (PREFILL, DECODE), rowwise.grouped_norm, *shapes)
        case _ if not isinstance(mixer, Mlp):
            raise TypeError(f"There are no trials for a mixer of the kind {mixer.tag}.")


def _rotary(mixer: Attention, heads: int, columns: int) -> list[Trial]:
    size, normed = mixer.heads.size, mixer.norm_eps is not None
    steps = (PREFILL, DECODE) if mixer.rotated or normed else ()
    return _trials([rotary.op(size)], steps, rowwise.rotate, heads, size, columns, normed)


def _experts(mixer: Experts, weights: Any) -> Iterator[Trial]:
    routing, steps = mixer.routing, _EXPERT_STEPS
    yield from _matmul(weights["router"], "float32", [PREFILL, DECODE])
    yield from _trials([router.op(mixer.width)], steps, rowwise.route, mixer.width, routing)
    stacks = [(weights["experts"], routing.per_token)]
    if weights["shared"] is not None:
        stacks = [(weights["experts"], routing.top_k), (weights["shared"], routing.shared)]
    for stack, choices in stacks:
        parts = [tiled.op(p) for p in quantised_parts(stack) if isinstance(p, Quantised)]
        ops = [experts.op(mixer.width, mixer.inner), *parts]
        yield from _trials(ops, steps, rowwise.mix, stack, choices)


def _ring(drafter: Mtp | DFlash, weights: Any, merged: Any) -> Iterator[Trial]:
    """A drafter's attention layer, and the projection that fills its ring."""
    mixer, heads = drafter.ring_layout.attention, drafter.ring_layout.attention.heads
    yield from _matmul(weights["in"], "plain") + _matmul(weights["out"], "parts")
    yield from _rotary(mixer, heads.rotating, weights["in"].shape[0])
    yield from _matmul(merged["in"], "plain")
    yield from _rotary(mixer, drafter.ring_layout.layers * heads.kv, merged["in"].shape[0])
    mask = {"own": MAX_RUN, "causal": True, "sliding_window": 180}
    yield from _trials([ring.op(heads)], [_DRAFT], stateful.ring_attend, heads, MAX_RUN, mask)


def _mtp(drafter: Mtp, weights: Any) -> Iterator[Trial]:
    yield from _matmul(weights["fc"], "plain")
    yield from _ring(drafter, weights["attention"], weights["context_kv"])
    yield from _mixer(drafter.mlp, weights["mlp"])


def _dflash(drafter: DFlash, weights: Any) -> Iterator[Trial]:
    """Its layers are alike. A large batch's blocks take prefill kernels."""
    layer = weights["layers"][0]
    yield from _matmul(weights["feature"][0], "parts")
    yield from _ring(drafter, layer["attention"][0], weights["context_kv"])
    yield from _mixer(drafter.mlp, layer["mlp"][0])
    if drafter.convolution:
        yield from _matmul(layer["mlp"][1]["dynamic"], "plain")
    if drafter.selector:
        yield from _matmul(weights["selector"]["projection"], "float32")
