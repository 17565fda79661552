"""Times a speculative cycle against a plain step, and decode with the draft length left free."""

import dataclasses
import statistics

from kapitsa_jax.engine.requests import Sampling, Token
from kapitsa_jax.offline.results import Result, skipped
from kapitsa_jax.offline.stopwatch import Stopwatch
from kapitsa_jax.offline.workload import TOP_P, Prompts, Sizes

_SECTION = "speculation"


@dataclasses.dataclass(frozen=True)
class _Timed:
    tokens: list[Token]
    token_seconds: float
    step_seconds: float
    tokens_a_step: float


def time_speculation(watch: Stopwatch, sizes: Sizes) -> list[Result]:
    capacity = watch.engine.capacity
    if not capacity.most_drafts:
        return [skipped(_SECTION, "Speculation", "there is no drafter")]
    if capacity.max_context < 8:
        return [skipped(_SECTION, "Speculation", "the context has no room for a draft")]
    reply = min(4 * sizes.decode_tokens, capacity.max_context // 2)
    prompt = Prompts(capacity.vocab_size).draw(min(sizes.decode_context, capacity.max_context // 2))

    def timed(drafts: int | None, sampling: Sampling, length: int = reply) -> _Timed:
        engine, runs = watch.engine, []
        usual, engine.drafts = engine.drafts, drafts
        for _ in range(sizes.repeats):
            steps = engine.stats.decode_steps
            run = watch.run(watch.request(prompt, length, sampling))
            seconds, steps = run.arrivals[-1] - run.arrivals[0], engine.stats.decode_steps - steps
            runs.append((seconds, steps))
        engine.drafts = usual
        (seconds, steps), made = statistics.median_low(runs), len(run.tokens) - 1
        return _Timed(run.tokens, seconds / made, seconds / steps, made / steps)

    short = min(reply, sizes.decode_tokens + 1)
    plain, cycle = (timed(drafts, Sampling(), short) for drafts in (0, capacity.most_drafts))
    sampled, free = (timed(drafts, TOP_P) for drafts in (0, None))
    return [
        Result(
            _SECTION,
            f"Cycle of {capacity.most_drafts + 1} tokens, {len(prompt):,} context",
            cycle.step_seconds * 1e3,
            "ms",
            same_bits=cycle.tokens == plain.tokens,
            details={
                "plain_steps": cycle.step_seconds / plain.step_seconds,
                "tokens_a_cycle": cycle.tokens_a_step,
            },
        ),
        Result(
            _SECTION,
            "Decode, top-p, drafts left to choose",
            1 / free.token_seconds,
            "tok/s",
            same_bits=free.tokens == sampled.tokens,
            details={
                "times_plain": sampled.token_seconds / free.token_seconds,
                "tokens_a_step": free.tokens_a_step,
            },
        ),
    ]
