"""Times transformers with flash-linear-attention (FLA) on a GPU, at a preset's shape.

    python tools/time_transformers.py --preset=configs/models/qwen3.5-4b.json [--kernels]

Weights are random and in bfloat16. Each result is one line of JSON, printed as soon as it is
known. Needs torch, triton, transformers 5.17 or later and fla-core, and nothing of this project.
A first run is mostly Triton's autotuning; keep TRITON_CACHE_DIR to skip it next time.
"""

import argparse
import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import fla
import torch
import transformers
import triton
import triton.testing
from fla.ops.gated_delta_rule.chunk import ChunkGatedDeltaRuleFunction, chunk_gated_delta_rule
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

PRESET = Path(__file__).parent.parent / "configs" / "models" / "qwen3.5-4b.json"
REPEATS = 5


def report(work: str, **figures: Any) -> None:
    print(json.dumps({"work": work, **figures}), flush=True)


def compile_candidates_together(threads: int) -> None:
    """Triton compiles FLA's sixty-odd candidates one by one. This changes none of its choices."""
    prune = triton.runtime.Autotuner.prune_configs

    def prune_and_compile(tuner: Any, keywords: dict[str, Any]) -> list[Any]:
        configs = prune(tuner, keywords)
        # A candidate that fails here is compiled again, and judged, by the autotuner.
        with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for config in configs:
                options = keywords | config.all_kwargs() | {"warmup": True}
                tuner.fn.run(*tuner.nargs.values(), **options)
        return configs

    triton.runtime.Autotuner.prune_configs = prune_and_compile


def count_fla_calls(work: Callable[[], Any]) -> int:
    """transformers falls back to plain torch on any fault in importing FLA, so watch it run."""
    calls = 0
    apply = ChunkGatedDeltaRuleFunction.apply

    def counted(*args: Any, **keywords: Any) -> Any:
        nonlocal calls
        calls += 1
        return apply(*args, **keywords)

    ChunkGatedDeltaRuleFunction.apply = counted
    try:
        work()
    finally:
        del ChunkGatedDeltaRuleFunction.apply  # Uncovers the inherited method.
    return calls


def time_prefill(config: Any, length: int) -> None:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tokens = torch.randint(config.vocab_size, (1, length), device="cuda")

    def first_token_seconds() -> float:
        start = time.perf_counter()
        model(input_ids=tokens, use_cache=True, logits_to_keep=1).logits.argmax().item()
        return time.perf_counter() - start

    layers = config.layer_types.count("linear_attention")
    if (calls := count_fla_calls(first_token_seconds)) != layers:
        sys.exit(f"FLA is not in use: its kernel ran for {calls} of {layers} GDN layers.")
    first_token_seconds()
    runs = [round(first_token_seconds() * 1e3, 2) for _ in range(REPEATS)]
    experts = (
        {"experts": model.config._experts_implementation} if "moe" in config.model_type else {}
    )
    report("prefill", tokens=length, ms=statistics.median(runs), runs_ms=runs, **experts)


def kernel_microseconds(work: Callable[[], Any]) -> float:
    """Replays a CUDA graph, so that Python's launches do not count against a short kernel."""
    work()
    torch.cuda.synchronize()
    return round(triton.testing.do_bench_cudagraph(work, return_mode="median") * 1e3, 1)


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def time_gdn(config: Any, length: int) -> None:
    """The scan with its norms of q and k. Key heads stay shared, which is FLA's best case."""
    keys = (1, length, config.linear_num_key_heads, config.linear_key_head_dim)
    gates = (1, length, config.linear_num_value_heads)
    work = functools.partial(
        chunk_gated_delta_rule,
        normal(*keys),
        normal(*keys),
        normal(*gates, config.linear_value_head_dim),
        g=-0.05 * functional.softplus(normal(*gates).float()),
        beta=normal(*gates).sigmoid(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    report("fla_gdn_layer", tokens=length, us=kernel_microseconds(work))


def time_attention(config: Any, length: int) -> None:
    heads, size = config.num_attention_heads, config.head_dim
    query = normal(1, heads, length, size)
    key, value = (normal(1, config.num_key_value_heads, length, size) for _ in range(2))
    attend = functional.scaled_dot_product_attention
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        us = kernel_microseconds(lambda: attend(query, key, value, is_causal=True, enable_gqa=True))
    flops = 2 * heads * size * length**2  # Two matmuls, half of each masked.
    report("cudnn_attention", tokens=length, us=us, tflops=round(flops / us / 1e6))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--preset", type=Path, default=PRESET)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument(
        "--kernels", action="store_true", help="also time FLA's scan and cuDNN's attention alone"
    )
    parser.add_argument(
        "--compile_threads", type=int, default=os.cpu_count(), help="1 leaves Triton as it is"
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device.")
    if args.compile_threads > 1:
        compile_candidates_together(args.compile_threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**json.loads(args.preset.read_bytes()))
    versions = {m.__name__: m.__version__ for m in (torch, triton, transformers, fla)}
    report("setup", model=args.preset.stem, device=torch.cuda.get_device_name(), **versions)
    time_prefill(config, args.tokens)
    if args.kernels:
        time_gdn(config, args.tokens // 4)
        time_gdn(config, args.tokens)
        time_attention(config, args.tokens)


if __name__ == "__main__":
    main()
