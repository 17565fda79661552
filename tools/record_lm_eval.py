"""Records what lm-eval's `hf` model answers on the tasks in tests/fixtures/lm-eval.

    python tools/record_lm_eval.py

Needs torch, transformers, accelerate and lm-eval, and nothing of this project.
"""

import contextlib
import importlib.metadata
import json
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

FOLDER = Path(__file__).parent.parent / "tests" / "fixtures" / "lm-eval"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each run's tasks, options for lm-eval, and context. The short one cuts prompts and texts.
RUNS: dict[str, tuple[list[str], dict[str, Any], int]] = {
    "plain": (["letters", "words", "texts", "endings"], {}, 512),
    "short": (["letters", "texts"], {"limit": 2}, 24),
    "chat": (["words", "endings"], {"limit": 1, "apply_chat_template": True}, 512),
}


def answers(model: Any, run: str) -> dict[str, Any]:
    """For each task, its metrics and every request with its answer."""
    tasks, options, _ = RUNS[run]
    with contextlib.chdir(FOLDER):
        manager = TaskManager(include_path=str(FOLDER), include_defaults=False)
        found = lm_eval.simple_evaluate(
            model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options
        )
    return {
        task: {
            "metrics": {
                name.removesuffix(",none"): float(value)
                for name, value in found["results"][task].items()
                if name.endswith(",none") and "stderr" not in name
            },
            "answers": [
                [list(arguments)[1 if len(sample["arguments"]) > 1 else 0], answer]
                for sample in found["samples"][task]
                for arguments, [answer] in zip(sample["arguments"], sample["resps"], strict=True)
            ],
        }
        for task in tasks
    }


def main() -> None:
    packages = ("lm_eval", "transformers", "torch")
    record: dict[str, Any] = {"made_with": {p: importlib.metadata.version(p) for p in packages}}
    for run, (_, _, context) in RUNS.items():
        model = get_model("hf")(MODEL, dtype="float32", device="cpu", max_length=context)
        record[run] = answers(model, run)
    (FOLDER / "hf.json").write_text(json.dumps(record, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
