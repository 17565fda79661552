"""Turns times into results, each with its share of the limit that bounds such work."""

import bisect
import dataclasses
from collections.abc import Sequence

from kapitsa_jax.interface.costs import Costs
from kapitsa_jax.offline.bench.hardware_limits import HardwareLimits
from kapitsa_jax.offline.bench.results import Result, skipped


@dataclasses.dataclass(frozen=True)
class Roofline:
    costs: Costs = dataclasses.field(default_factory=Costs)
    limits: HardwareLimits = dataclasses.field(default_factory=HardwareLimits)

    def limit_results(self) -> list[Result]:
        rates = [
            ("Device memory, read and written", self.limits.memory, 1e9, "GB/s"),
            ("Matmul", self.limits.matmul, 1e12, "TFLOP/s"),
            ("Pinned host memory to device", self.limits.host, 1e9, "GB/s"),
            ("Disk, direct read", self.limits.disk, 1e9, "GB/s"),
        ]
        return [
            Result("limits", work, rate / scale, unit) for work, rate, scale, unit in rates if rate
        ]

    def prefill(self, tokens: int, seconds: float) -> Result:
        rate = tokens / seconds
        result = Result(
            "prefill",
            f"Cold prefill, {tokens:,} tokens",
            seconds * 1e3,
            "ms",
            details={"tokens_per_second": rate},
        )
        return self._with_share(result, rate * self.costs.flops_per_token, "matmul")

    def decode(self, section: str, context: int, arrivals: Sequence[Sequence[float]]) -> Result:
        """Counts only the time in which every sequence decodes, from when their tokens arrived."""
        batch = len(arrivals)
        work = f"Decode, batch {batch}, {context:,} context"
        start, end = max(times[0] for times in arrivals), min(times[-1] for times in arrivals)
        if end <= start:
            return skipped(section, work, "the sequences never all ran at once")
        spans = [(bisect.bisect(times, start), bisect.bisect(times, end)) for times in arrivals]
        rate = sum(last - first for first, last in spans) / (end - start)
        mean_context = context + sum(first + last for first, last in spans) / (2 * batch)
        costs = self.costs
        # A step must read each recurrent state, but need not write it.
        own_bytes = mean_context * costs.kv_bytes_per_token + costs.state_bytes
        result = Result(section, work, rate, "tok/s", details={"step_ms": batch / rate * 1e3})
        token_bytes = costs.step_weight_bytes(batch) / batch + own_bytes
        return self._with_share(result, rate * token_bytes, "memory")

    def restored(self, result: Result, tier: str, tokens: int, seconds: float) -> Result:
        """Adds the bandwidth of a restore that made a turn take `seconds` longer."""
        if seconds <= 0:
            return result
        rate = (tokens * self.costs.kv_bytes_per_token + self.costs.state_bytes) / seconds
        details = result.details | {"restore_GB/s": rate / 1e9}
        return self._with_share(dataclasses.replace(result, details=details), rate, tier)

    def _with_share(self, result: Result, rate: float, limit: str) -> Result:
        best = getattr(self.limits, limit)
        return dataclasses.replace(result, share=rate / best, limit=limit) if best else result
