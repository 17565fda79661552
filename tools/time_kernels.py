"""Times one GDN layer and prefill attention alone, on a Hopper GPU, at Qwen3.5-4B's shape.

    python tools/time_kernels.py

The counterpart of `time_transformers.py --kernels`, and it prints lines of the same kind. Ours do
more than the peers' do: GDN includes the convolution and the gates, and attention includes the
writes to the pages and the output gate.

    python tools/time_kernels.py --quantised=int4,nvfp4,fp8 [--sweep] [--portable | --activations]

times the norm and the two matmuls of Qwen3.5-27B's mixers instead, and with `--sweep` other tiles
of a decode step beside the chosen ones. `--activations` prefills FP8 weights in FP8.
"""

import argparse
import dataclasses
import functools
import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import GRID, attention, convolution, gdn, gdn_scan, matmul, norm
from pallas_kernels.backend import Backend
from pallas_kernels.epilogues import Epilogue
from pallas_kernels.matmul_narrow import NarrowTiles, narrow_kernel, narrow_tiles
from pallas_kernels.metadata import Metadata, PrefillMetadata
from pallas_kernels.quantised import Kind, Quantised, Scheme
from pallas_kernels.recurrent import TAPS, RecurrentState

GDN = gdn.Heads(key=16, value=32, size=128)
ATTENTION = attention.Heads(query=16, kv=4, size=256, gated=True)
LAYERS = 8  # In one program, so that its launch does not count against a short kernel.
WIDTH, ROUNDS = 5120, 20
# A mixer's two matmuls: the first's rows, those of them that stay bfloat16, the second's columns.
MIXERS = {"mlp": (34816, 0, 17408), "gdn": (16384, 256, 6144)}
SCHEMES = {
    "int4": Scheme(Kind.INT, 4, 128, zero=8),
    "nvfp4": Scheme(Kind.FLOAT, 4, 16),
    "fp8": Scheme(Kind.FLOAT, 8, 128),
}


def normal(*shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
    return jax.random.normal(jax.random.key(np.random.randint(1 << 30)), shape, dtype)


def one_prompt(tokens: int) -> PrefillMetadata:
    chunk = jnp.arange(tokens // GRID)
    return PrefillMetadata(
        live=jnp.array([tokens]),
        backend=Backend.mosaic(cores=jax.devices()[0].core_count),
        slot=jnp.zeros_like(chunk),
        position=chunk * GRID,
        pages=chunk[None],
        length=jnp.full_like(chunk, GRID),
        first=(chunk == 0).astype(jnp.int32),
        save_slot=jnp.where(chunk == chunk[-1], 0, -1),
    )


def microseconds(
    layer: Callable[..., Any], state: Any, inputs: list[Any], meta: PrefillMetadata
) -> float:
    layer = jax.jit(layer)

    @functools.partial(jax.jit, donate_argnums=0)
    def layers(state: Any, inputs: list[Any], meta: PrefillMetadata) -> Any:
        for each in inputs:
            state = layer(state, each, meta)
        return state

    rounds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(10):
            state = layers(state, inputs, meta)
        jax.block_until_ready(state)
        rounds.append((time.perf_counter() - start) / 10 / len(inputs))
    return round(1e6 * statistics.median(rounds[1:]), 1)


def time_gdn(tokens: int) -> float:
    def layer(state: RecurrentState, inputs: Any, meta: PrefillMetadata) -> RecurrentState:
        projected, weights = inputs
        mixed, conv = convolution.convolve(projected, weights.taps, state.conv, meta, GDN.key)
        return RecurrentState(
            conv, gdn_scan.scan(mixed, projected, weights, state.rec, meta, GDN)[1]
        )

    wide = functools.partial(normal, dtype=jnp.float32)
    taps, rate = wide(TAPS, GDN.mixed, GDN.size), jnp.full(GDN.value, -0.05)
    weights = gdn.Weights(taps, rate, wide(GDN.value), wide(GDN.size))
    conv, rec = normal(1, TAPS, GDN.mixed, GDN.size), wide(1, GDN.value, GDN.size, GDN.size)
    inputs = [(normal(tokens, GDN.b + 256), weights) for _ in range(LAYERS)]
    return microseconds(layer, RecurrentState(conv, rec), inputs, one_prompt(tokens))


def time_attention(tokens: int) -> float:
    heads = ATTENTION

    def layer(state: Any, inputs: Any, meta: PrefillMetadata) -> Any:
        # Each layer's output is kept, or the compiler would drop its kernel.
        pool, outs = state
        (rotated, projected), plane = inputs, jnp.zeros(1, jnp.int32)
        out, pool = attention.attend(rotated, projected, pool, plane, meta, heads)
        return pool, (*outs[1:], out)

    widths = (heads.query + heads.kv) * heads.size, (heads.gate + heads.query) * heads.size
    inputs = [[normal(tokens, width) for width in widths] for _ in range(LAYERS)]
    outs = tuple(normal(tokens, heads.query * heads.size) for _ in range(LAYERS))
    pool = normal(tokens // GRID, 2 * heads.kv, GRID, heads.size)
    return microseconds(layer, (pool, outs), inputs, one_prompt(tokens))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def random_weight(scheme: Scheme, n: int, k: int) -> Any:
    codes = jax.random.bits(jax.random.key(0), (n, k * scheme.bits // 32))
    scales = normal(n, k // scheme.group).astype(jnp.float8_e4m3fn)
    return matmul.prepare(Quantised(scheme, (codes,), scales), Backend.mosaic())


def tile_choices(
    mixer: str, weights: Any, rows: int, backend: Backend
) -> list[tuple[NarrowTiles, NarrowTiles]]:
    """For both matmuls of a decode step: the chosen tiles, then changes to either."""
    n, dense, k = MIXERS[mixer]
    first = narrow_tiles(rows, weights[0], n + dense, backend, gated=not dense, split=False)
    second = narrow_tiles(rows, weights[2], WIDTH, backend, gated=False, split=True)
    other: Any = {"in_warps": not first.in_warps}
    choices = [(first, second), (replace(first, **other), replace(second, **other))]
    if rows > 8:
        return choices
    for depth, stages in ((128, 3), (256, 2), (256, 6 if dense else 3), (512, 2)):
        choices.append((replace(first, depth=depth, stages=stages, steps=WIDTH // depth), second))
    for parts, stages in ((3, 4), (4, 2), (6, 2), (8, 2)):
        steps = -(-k // (256 * parts))
        choices.append((first, replace(second, depth=256, stages=stages, steps=steps, parts=parts)))
    return list(dict.fromkeys(choices))


def run_mixers(mixer: str, tiles: Any, backend: Backend, x: jax.Array, weights: Any) -> Any:
    """Without `tiles`, a prefill step. The loop keeps the host out of the time."""
    n, dense, _ = MIXERS[mixer]
    epilogue = Epilogue.PLAIN if dense else Epilogue.GATED

    @jax.jit
    def layer(x: Any, first: Any, gates: Any, second: Any, meta: Metadata, scale: Any) -> Any:
        if tiles is None:
            prompt = replace(one_prompt(len(x)), backend=backend)
            inner = (matmul.project if dense else matmul.project_gated)(x, first, prompt)
            return matmul.project(inner[:, : second.shape[1]], second, prompt)
        own = [(first, tiles[0])]
        if dense:
            own.append(
                (gates, narrow_tiles(len(x), gates, n + dense, backend, gated=False, split=False))
            )
        inner = narrow_kernel(x, own, meta, x.dtype, epilogue)
        parts = narrow_kernel(inner, [(second, tiles[1])], meta, jnp.float32, Epilogue.PLAIN)
        return norm.add_norm(x, parts.reshape(len(x), -1, WIDTH), scale, meta, 1e-6)[1]

    meta, scale = Metadata(jnp.array([len(x)]), backend), jnp.ones(WIDTH)

    def layers(_: Any, x: jax.Array) -> jax.Array:
        return functools.reduce(lambda x, own: layer(x, *own, meta, scale), weights, x)

    return jax.lax.fori_loop(0, ROUNDS, layers, x)


def time_mixers(name: str, sweep: bool, backend: Backend) -> None:
    trials = []
    with ThreadPoolExecutor() as compilers:
        for mixer, (n, _, k) in MIXERS.items():
            first, second = (random_weight(SCHEMES[name], *s) for s in ((n, WIDTH), (WIDTH, k)))
            weights = first, normal(256, WIDTH), second
            copies = [jax.tree.map(jnp.copy, weights) for _ in range(LAYERS)]  # To overflow L2.
            for rows in (8, 32) if sweep else (8, 32, 4096):
                given = normal(rows, WIDTH), copies[:1] if rows > 128 else copies * 2
                choices: Any = [None] if rows > 128 else tile_choices(mixer, weights, rows, backend)
                for tiles in choices if sweep else choices[:1]:
                    run = functools.partial(run_mixers, mixer, tiles, backend)
                    program = compilers.submit(jax.jit(run).lower(*given).compile)
                    trials.append((mixer, tiles, program, given))
    for mixer, tiles, program, (x, copies) in trials:
        times = []
        for _ in range(6):
            start = time.perf_counter()
            jax.block_until_ready(program.result()(x, copies))
            times.append((time.perf_counter() - start) / ROUNDS / len(copies))
        seconds, (first, _, second) = statistics.median(times[1:]), copies[0]
        line = {"work": f"{name}_{mixer}", "tokens": len(x), "us": round(1e6 * seconds, 1)}
        if tiles:
            line["TB/s"] = round((first.words.nbytes + second.words.nbytes) / seconds / 1e12, 2)
            line["tiles"] = [[int(field) for field in dataclasses.astuple(t)] for t in tiles]
        print(json.dumps(line), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantised", help=f"some of {','.join(SCHEMES)}")
    parser.add_argument("--sweep", action="store_true")
    arithmetic = parser.add_mutually_exclusive_group()
    arithmetic.add_argument("--portable", action="store_true")
    arithmetic.add_argument("--activations", action="store_true")
    args = parser.parse_args()
    if args.quantised:
        family = Backend.portable if args.portable else Backend.mosaic
        backend = replace(family(jax.devices()[0].core_count), fp8_activations=args.activations)
        for name in args.quantised.split(","):
            time_mixers(name, args.sweep, backend)
        return
    for name, timer, tokens in (
        ("gdn_layer", time_gdn, 2048),
        ("gdn_layer", time_gdn, 8192),
        ("attention", time_attention, 8192),
    ):
        print(json.dumps({"work": name, "tokens": tokens, "us": timer(tokens)}), flush=True)


if __name__ == "__main__":
    main()
