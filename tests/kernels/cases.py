"""Small inputs for every op. A case maps a back end to the op's live results."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import (
    GRID,
    attention,
    convolution,
    experts,
    gdn,
    gdn_scan,
    mamba,
    matmul,
    matrices,
    norm,
    rotary,
    router,
)
from pallas_kernels.backend import Backend, Op
from pallas_kernels.metadata import (
    MAX_RUN,
    Metadata,
)
from pallas_kernels.recurrent import TAPS
from pallas_kernels.samples import stateful
from pallas_kernels.samples.stateful import BF16, activations, chunks, ints, normal, rows, runs
from tests.kernels.devices import THOROUGH
from tests.kernels.weights import FOR_KERNELS, quantised

GDN = gdn.Heads(key=4, value=8, size=128)
GDN_COLUMNS = GDN.b + 128
CASES = {}


def case(**variants):
    def register(function):
        for name, arguments in variants.items():
            CASES[f"{function.__name__}-{name}"] = lambda backend, a=arguments: function(
                backend, *a
            )
        return function

    return register


def run(name, backend):
    results = jax.jit(lambda: CASES[name](backend))()
    return [np.asarray(leaf, np.float32) for leaf in jax.tree.leaves(results)]


def interpreted(name, family="mosaic"):
    return run(name, getattr(Backend, family)(cores=2, interpret=True))


def step(backend, prefill):
    """The metadata, its number of rows and how many are live."""
    if prefill is None:  # The most rows that verify drafts, which get other tiles.
        return Metadata(ints(3), backend), 64, 3
    return (chunks(backend), 4 * GRID, 3 * GRID) if prefill else (rows(backend), 8, 3)


BOTH = {"prefill": (True,), "decode": (False,)}


@case(**BOTH)
def project(backend, prefill):
    meta, height, live = step(backend, prefill)
    x, weight = activations(0, height, live, 640), normal(1, 384, 640, scale=0.04)
    return matmul.project(x, weight, meta)[:live]


@case(prefill=())
def project_short(backend):
    """Both halves of the rows are live, and the last tile of K hangs over the edge."""
    meta, x = chunks(backend).replace(live=ints(70)), activations(0, 2 * GRID, 70, 320)
    return matmul.project(x, normal(1, 64, 320, scale=0.05), meta)[:70]


@case(**BOTH)
def project_gated(backend, prefill):
    meta, height, live = step(backend, prefill)
    weight = matrices.interleave(normal(1, 128, 384, scale=0.05), normal(2, 128, 384, scale=0.05))
    return matmul.project_gated(activations(0, height, live, 384), weight, meta)[:live]


@case(**BOTH)
def project_squared(backend, prefill):
    meta, height, live = step(backend, prefill)
    x, weight = activations(0, height, live, 320), normal(1, 192, 320, scale=0.05)
    return matmul.project_squared(x, weight, meta)[:live]


@case(prefill=(True, 256, 512), decode=(False, 256, 512), ragged=(False, 192, 576))
def project_and_add_norm(backend, prefill, width, inner):
    meta, height, live = step(backend, prefill)
    if prefill:
        meta, live = meta.replace(live=ints(5)), 5
    x, weight = activations(0, height, live, inner), normal(1, width, inner, scale=0.04)
    stream, scale = activations(2, height, live, width), normal(3, width, dtype=jnp.float32)
    added, normed = norm.add_norm(stream, matmul.project_parts(x, weight, meta), scale, meta, 1e-6)
    return added[:live], normed[:live]


@case(dense=(None,), int4=("int4",))
def project_parts_wide(backend, layout):
    """A decode step of many rows. The last part of K and the last tile hang over the edge."""
    meta, x = Metadata(ints(130), backend), activations(0, 256, 130, 320)
    weight = quantised(layout, 1, 192, 320)[0] if layout else normal(1, 192, 320, scale=0.05)
    weight = matmul.prepare(lax.optimization_barrier(weight), backend)
    return matmul.project_parts(x, weight, meta)[:130].sum(axis=1)


def project_quantised(backend, prefill, layout, how):
    """K ends inside a unit, and the wide kernel's last tile hangs over the edge."""
    meta, height, live = step(backend, prefill)
    height = 128 if how == "tall" else height
    if prefill:
        meta, height, live = meta.replace(live=ints(70)), 2 * GRID, 70
    x, (weight, _) = activations(0, height, live, 320), quantised(layout, 1, 192, 320)
    if how in ("gated", "tall"):
        weight = matrices.interleave(weight, quantised(layout, 2, 192, 320)[0])
    elif how == "joined":
        weight = matrices.concatenate([weight, normal(2, 64, 320, scale=0.05)], BF16)
    project = {"joined": matmul.project, "split": matmul.project_parts}.get(
        how, matmul.project_gated
    )
    out = project(x, matmul.prepare(lax.optimization_barrier(weight), backend), meta)[:live]
    return out.sum(axis=1) if how == "split" else out


case(
    decode_split_int4_zeros=(False, "int4_zeros", "split"),
    decode_joined_fp8_block=(False, "fp8_block", "joined"),
    prefill_gated_nvfp4=(True, "nvfp4", "gated"),
)(project_quantised)
if THOROUGH:
    case(**{f"decode_gated_{n}": (False, n, "gated") for n in FOR_KERNELS})(project_quantised)
    case(**{f"prefill_joined_{n}": (True, n, "joined") for n in FOR_KERNELS})(project_quantised)
    case(runs_joined_nvfp4=(None, "nvfp4", "joined"))(project_quantised)
    # The largest tiles, of which a portable block holds only one.
    case(tall_int5_offsets=(None, "int5_offsets", "tall"))(project_quantised)


def rounding_to_fp8(backend):
    backend.select(Op.of("FP8 matmul", "", mosaic={}))  # So that other families skip the case.
    return dataclasses.replace(backend, fp8_activations=backend.hopper or not backend.gpu_kernels)


def project_fp8(backend, layout, project, n, k):
    """Rows of very different sizes, each with an outlier."""
    meta = chunks(rounding_to_fp8(backend)).replace(live=ints(9))
    x = activations(0, 2 * GRID, 9, k).at[:, 5].multiply(64)
    x *= jnp.resize(jnp.array([1, 2**-10, 4], BF16), (len(x), 1))
    weight = matmul.prepare(lax.optimization_barrier(quantised(layout, 1, n, k)[0]), backend)
    return project(x, weight, meta)[:9]


case(block=("fp8_block", matmul.project, 128, 192))(project_fp8)
if THOROUGH:
    case(gated=("fp8_block", matmul.project_gated, 384, 320))(project_fp8)
    case(channel=("fp8_channel", matmul.project_squared, 192, 576))(project_fp8)
    case(long_rows=("fp8_block", matmul.project, 128, 2240))(project_fp8)


@case(prefill=())
def gated_norm(backend):
    meta = chunks(backend).replace(live=ints(5))
    x, projected = normal(0, GRID, 8, 128), normal(1, GRID, 13 * 128)
    return norm.gated_norm(x, projected, 4, normal(2, 128, dtype=jnp.float32), meta, 1e-6)[:5]


@case(
    prefill=(True, 256, 1e-6),
    decode=(False, 256, 1e-6),
    plain=(False, 128, None),
    prefill_64=(True, 64, None),
    decode_64=(False, 64, 1e-6),
)
def rotate(backend, prefill, size, eps):
    meta, height, live = step(backend, prefill)
    frequencies = jnp.asarray(np.geomspace(1, 1e-4, size // 2), jnp.float32)
    cos, sin = rotary.angles(jnp.arange(height) * 37, frequencies, meta)
    norm = eps and (normal(1, 3, size, dtype=jnp.float32), eps)
    return rotary.rotate(activations(0, height, live, 4 * size), cos, sin, 3, meta, norm)[:live]


@case(
    prefill=(True, attention.Heads(4, 2, 256, True)),
    prefill_plain=(True, attention.Heads(3, 1, 128, False)),
    decode=(False, attention.Heads(4, 2, 256, True)),
    runs=(None, attention.Heads(6, 1, 256, True)),
    decode_plain=(False, attention.Heads(3, 1, 128, False)),
    prefill_64=(True, attention.Heads(3, 1, 64, False)),
    decode_64=(False, attention.Heads(3, 1, 64, True)),
    prefill_fp8=(True, attention.Heads(1, 1, 64, False), True),
)
def attend(backend, prefill, heads, fp8=False):
    meta = runs(backend) if prefill is None else step(backend, prefill)[0]
    return stateful.attend(meta, heads, fp8)


@case(prefill=())
def convolve(backend):
    return stateful.convolve(chunks(backend), GDN, GDN_COLUMNS)


@case(prefill=())
def scan(backend):
    """Of what the convolution gives."""
    meta = chunks(backend)
    projected, weights, state = stateful.gdn_inputs(meta, GDN, GDN_COLUMNS)
    x = projected[:, : GDN.mixed * GDN.size].reshape(-1, GDN.mixed, GDN.size)
    mixed = convolution.mix([x] * TAPS, weights.taps, GDN.key).astype(BF16)
    rec = stateful.with_stale_logs(state.rec, GDN, backend)
    out, rec = gdn_scan.scan(mixed, projected, weights, rec, meta, GDN)
    return out[: 3 * GRID], stateful.flushed(rec, (0, 1, 3), backend)


@case(decode=(8,), high=(24,))
def recur(backend, height):
    return stateful.recur(rows(backend, height), GDN, GDN_COLUMNS)


@case(decode=(runs,), forced=(stateful.forced,))
def recur_runs(backend, kind):
    return stateful.recur(kind(backend), GDN, GDN_COLUMNS)


NANO, NANO_MOE = mamba.Heads(8, 80, 2, 128), mamba.Heads(4, 64, 1, 128)


def mamba_columns(heads):
    return heads.dt + 128


@case(prefill=())
def convolve_with_bias(backend):
    meta = chunks(backend).replace(live=ints(GRID))
    return stateful.convolve_with_bias(meta, NANO_MOE, mamba_columns(NANO_MOE))[0][:GRID]


@case(size_80=(NANO,), size_64=(NANO_MOE,))
def scan_mamba(backend, heads):
    return stateful.scan_mamba(chunks(backend), heads, mamba_columns(heads))


@case(decode=())
def recur_mamba(backend):
    return stateful.recur_mamba(rows(backend), NANO_MOE, mamba_columns(NANO_MOE))


@case(decode=())
def recur_mamba_runs(backend):
    return stateful.recur_mamba(runs(backend), NANO, mamba_columns(NANO))


@case(prefill=(True, GRID, BF16), decode=(False, 8, jnp.float32))
def grouped_norm(backend, prefill, height, dtype):
    meta = step(backend, prefill)[0].replace(live=ints(5))
    x, projected = activations(0, height, 5, 1920, dtype=dtype), activations(1, height, 5, 2304)
    scale = normal(2, 2, 960, dtype=jnp.float32)
    return norm.grouped_norm(x, projected, 256, scale, meta, 1e-5)[:5]


def mixture(backend, prefill, gated, layout=None, fp8=False):
    """Qwen's experts, or Nemotron's with groups. Experts 1 and 2 tie for every row."""
    meta, height, live = step(rounding_to_fp8(backend) if fp8 else backend, prefill)
    if prefill:
        meta, height, live = meta.replace(live=ints(6)), 2 * GRID, 6
    routing = router.Routing(4, 2, shared=1, shared_gate=True)
    if not gated:
        routing = router.Routing(6, 2, sigmoid=True, groups=2, scale=2.5, shared=1)
    x, gate = activations(0, height, live, 256), normal(1, routing.columns, 256, scale=0.06)
    bias = normal(2, routing.columns, dtype=jnp.float32, scale=0.1)
    routes = router.route(x, gate.at[2].set(gate[1]), bias.at[2].set(bias[1]), meta, routing)
    weights = experts.Weights(
        normal(3, routing.total, 128 * (1 + gated), 256, scale=0.06),
        normal(4, routing.total, 256, 128, scale=0.09),
    )
    if layout:
        # Rounded to FP8, a last bit of the first product would move the second past any tolerance.
        layouts = zip((layout, "int4" if fp8 else layout), weights, strict=True)
        stacks = (quantised(own, 3, *stack.shape)[0] for own, stack in layouts)
        weights = experts.prepare(lax.optimization_barrier(experts.Weights(*stacks)), backend)
    mixed = experts.mix(x, routes, weights, meta).astype(jnp.float32).sum(axis=1)
    return mixed[:live], routes.experts.T[:live], routes.weights.T[:live]


case(decode_gated=(False, True), prefill_squared=(True, False))(mixture)
if THOROUGH:
    case(decode_squared=(False, False), prefill_gated=(True, True))(mixture)
    case(fp8_activations=(True, True, "fp8_block", True))(mixture)
    for layout, gated in (("nvfp4", False), ("fp8_block", True), ("int4", True)):
        case(**{f"quantised_{n}_{layout}": (*p, gated, layout) for n, p in BOTH.items()})(mixture)


@case(
    sliding=(
        attention.Heads(4, 1, 128, False),
        MAX_RUN,
        {"own": 16, "causal": True, "sliding_window": 180},
    ),
)
def ring_attend(backend, heads, height, mask):
    return stateful.ring_attend(stateful.sequences(backend), heads, height, mask)


if THOROUGH:
    case(gated=(attention.Heads(6, 1, 256, True), 2, {"own": 1}))(ring_attend)
    case(size_64=(attention.Heads(3, 1, 64, False), MAX_RUN, {"own": 16}))(ring_attend)
    # SmolLM2's own shapes: 135M, then 360M.
    smollm2 = attention.Heads(9, 3, 64, False)
    case(prefill_smollm2=(True, smollm2), decode_smollm2=(False, smollm2))(attend)
    case(runs_smollm2=(None, smollm2))(attend)
    for heads in (attention.Heads(3, 1, 64, False), attention.Heads(4, 1, 256, True)):
        steps = BOTH | {"runs": (None,)}
        case(**{f"{n}_fp8_{heads.size}": (*p, heads, True) for n, p in steps.items()})(attend)
    case(prefill_smollm2=(True, 576, 1536), decode_smollm2=(False, 576, 1536))(project_and_add_norm)
    case(runs_smollm2=(None, 576, 576), decode_360m=(False, 960, 960))(project_and_add_norm)


@case(padded=(96,))
def attend_fully(backend, size):
    return stateful.attend_fully(rows(backend), 2, size)
