"""The totals of a file of results."""

import collections
import math
from typing import Any

from kapitsa_jax.offline.evaluation.lines import perplexity


class Summary:
    def __init__(self) -> None:
        self.lines = self.failed = 0
        self._sums: dict[str, float] = collections.defaultdict(int)

    def add(self, result: dict[str, Any]) -> None:
        self.lines += 1
        self.failed += bool(result.get("error"))
        sums, response = self._sums, result.get("response")
        if "correct" in result:
            sums["questions"] += 1
            sums["correct"] += result["correct"]
            sums["correct_norm"] += result["correct_norm"]
        if "perplexity" in result:
            for key in ("logprob", "tokens", "bytes"):
                sums[key] += result[key]
        for reply in response["body"]["choices"] if response else result.get("replies", [result]):
            sums["replies"] += "finish_reason" in reply
            sums["cut"] += reply.get("finish_reason") == "length"

    def __str__(self) -> str:
        sums, lines = self._sums, [f"Lines: {self.lines:,}, of which {self.failed:,} failed"]
        if sums["replies"]:
            lines.append(f"Replies: {sums['replies']:,}, of which {sums['cut']:,} were cut short")
        if count := sums["questions"]:
            lines.append(
                f"Accuracy: {sums['correct'] / count:.4f}, or {sums['correct_norm'] / count:.4f} "
                f"normalised by length, on {count:,} questions"
            )
        if count := int(sums["tokens"]):
            bits = -sums["logprob"] / math.log(2) / sums["bytes"]
            lines.append(
                f"Perplexity: {perplexity(sums['logprob'], count):.4f}, or {bits:.4f} bits a byte, "
                f"on {count:,} tokens"
            )
        return "\n".join(lines)
