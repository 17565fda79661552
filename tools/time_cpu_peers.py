"""Times transformers and llama-server on the CPU, in float32, on the work of `kapitsa bench`.

    python tools/time_cpu_peers.py --model=HuggingFaceTB/SmolLM2-135M-Instruct --llama_server=PATH
    python tools/time_cpu_peers.py --model=configs/models/qwen3.5-0.8b.json --prefill_tokens=15000

A preset gets random weights. For llama-server the model is converted here: a Llama, or a Qwen3.5
with as many value heads as key heads. Needs torch, transformers and gguf, and nothing of this
project.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers

DECODE_CONTEXT, DECODE_TOKENS = 512, 32
NEW_TOKENS = 200


def report(work: str, **figures: Any) -> None:
    print(json.dumps({"work": work, **figures}), flush=True)


def median_ms(work: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return round(1e3 * statistics.median(times), 2)


def time_transformers(model: Any, prefill_tokens: int, repeats: int) -> None:
    def run(length: int, cache: Any = None) -> Any:
        tokens = torch.randint(model.config.vocab_size, (1, length))
        out = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        out.logits.argmax().item()
        return out.past_key_values

    cache = run(DECODE_CONTEXT)
    step = median_ms(lambda: run(1, cache), DECODE_TOKENS)
    report("transformers_decode", context=DECODE_CONTEXT, tokens_per_second=round(1e3 / step, 1))
    ms = median_ms(lambda: run(prefill_tokens), repeats)
    report("transformers_prefill", tokens=prefill_tokens, ms=ms)


def llama_tensor(key: str, tensor: torch.Tensor, config: Any) -> tuple[str, torch.Tensor]:
    if "q_proj" in key or "k_proj" in key:  # There, neighbouring columns rotate together.
        halves = tensor.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
        tensor = halves.transpose(1, 2).reshape(tensor.shape)
    return key, tensor


def qwen_tensor(key: str, tensor: torch.Tensor, config: Any) -> tuple[str, torch.Tensor]:
    if key.endswith("norm.weight") and "linear_attn" not in key:
        return key, tensor + 1
    if key.endswith("A_log"):
        return key, -tensor.exp()
    return key.replace("dt_bias", "dt_proj.bias"), tensor.squeeze()


def describe_qwen(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    pairs = int(config.head_dim * config.rope_parameters["partial_rotary_factor"]) // 2
    writer.add_rope_dimension_count(2 * pairs)
    writer.add_rope_dimension_sections([(pairs + 2 - axis) // 3 for axis in range(3)] + [0])
    writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


def write_gguf(model: Any, path: Path) -> None:
    """Prompts are token ids, so any vocabulary of the right size will do."""
    config, hybrid = model.config, model.config.model_type != "llama"
    kind = gguf.MODEL_ARCH.QWEN35 if hybrid else gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[kind])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if hybrid:
        describe_qwen(writer, config)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([str(token) for token in range(config.vocab_size)])
    writer.add_token_merges(["1 0"])
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for published in model.named_parameters():
        key, tensor = (qwen_tensor if hybrid else llama_tensor)(*published, config)
        name = names.get_name(key, (".weight", ".bias"))
        # The map knows this norm by two names, and this family wants the second.
        name = name.replace("ffn_norm", "post_attention_norm") if hybrid else name
        writer.add_tensor(name, tensor.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama_server(program: str, weights: Path, model: Any, cached: int, repeats: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    threads = len(os.sched_getaffinity(0))
    flags = f"--port {port} -c {cached + 4096} -np 1 -ctk f32 -ctv f32 -t {threads}"
    command = [program, "-m", str(weights), "--host", "127.0.0.1", *flags.split()]

    def complete(prompt: list[int]) -> dict[str, Any]:
        body = {"prompt": prompt, "n_predict": 1, "temperature": 0, "return_tokens": True}
        address = f"http://127.0.0.1:{port}/completion"
        with urllib.request.urlopen(address, json.dumps(body).encode()) as response:
            return json.load(response)

    def draw(length: int) -> list[int]:
        return torch.randint(100, model.config.vocab_size, (length,)).tolist()

    def follow_up() -> None:
        history.extend(draw(NEW_TOKENS))
        if (computed := complete(history)["timings"]["prompt_n"]) > NEW_TOKENS:
            raise SystemExit(f"llama-server computed {computed} tokens: its cache missed.")

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stderr if "server is listening" in line)
            prompt = draw(20) * 3
            expected = model(torch.tensor([prompt])).logits[0, -1].argmax().item()
            if complete(prompt)["tokens"] != [expected]:
                raise SystemExit("llama-server disagrees with transformers: a bad conversion.")
            history = draw(cached)
            report(
                "llama_server_prefill", tokens=cached, ms=median_ms(lambda: complete(history), 1)
            )
            ms = median_ms(follow_up, repeats)
            report("llama_server_follow_up", cached=cached, new=NEW_TOKENS, ms=ms)
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", required=True)
    parser.add_argument("--llama_server")
    parser.add_argument("--prefill_tokens", type=int, default=2048, help="0 skips transformers")
    parser.add_argument("--cached_tokens", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    loader = transformers.AutoModelForCausalLM
    if args.model.endswith(".json"):
        config = transformers.AutoConfig.for_model(**json.loads(Path(args.model).read_bytes()))
        model = loader.from_config(config, dtype=torch.float32).eval()
    else:
        model = loader.from_pretrained(args.model, dtype=torch.float32)
    versions = {module.__name__: module.__version__ for module in (torch, transformers)}
    report("setup", threads=torch.get_num_threads(), **versions)
    if args.prefill_tokens:
        time_transformers(model, args.prefill_tokens, args.repeats)
    if args.llama_server:
        with tempfile.TemporaryDirectory() as folder:
            sizes = args.cached_tokens, args.repeats
            write_gguf(model, Path(folder, "model.gguf"))
            time_llama_server(args.llama_server, Path(folder, "model.gguf"), model, *sizes)


if __name__ == "__main__":
    main()
