"""Times the first token of a follow-up turn, with the conversation in each tier."""

import dataclasses
import statistics

import numpy as np

from kapitsa_jax.cache.index import Reading
from kapitsa_jax.interface.requests import Tokens
from kapitsa_jax.offline.bench.hardware_limits import evict_from_page_cache
from kapitsa_jax.offline.bench.results import Result, skipped
from kapitsa_jax.offline.bench.roofline import Roofline
from kapitsa_jax.offline.bench.stopwatch import Stopwatch, TimedReply
from kapitsa_jax.offline.bench.workload import TOP_P, Prompts, Sizes

_SECTION = "follow_up"
_REPLY_TOKENS = 8  # Enough to show that decode carries on from the restored state.
_HOW = {"always": "read forced", "never": "recomputed", "measured": "left to choose"}


@dataclasses.dataclass(frozen=True)
class _Turns:
    """Repeats of one measurement; `prompt` and `run` are those of the last."""

    tier: str
    reading: Reading
    seconds: float
    prompt: Tokens
    run: TimedReply


class _Conversation:
    def __init__(self, watch: Stopwatch, sizes: Sizes) -> None:
        self._watch, self._repeats = watch, sizes.repeats
        capacity = watch.engine.capacity
        room = max(capacity.max_context - _REPLY_TOKENS, 2)
        self.new = min(sizes.new_tokens, max(room - sizes.cached_tokens, room // 2))
        self._prompts = Prompts(capacity.vocab_size)
        self.history = self._prompts.draw(min(sizes.cached_tokens, room - self.new))
        self._salt = watch.fresh_salt()
        self.leaves_room = 2 * (len(self.history) + self.new) < room and room > 4 * _REPLY_TOKENS

    def begin(self) -> None:
        self._watch.run(self._watch.request(self.history, 1, salt=self._salt))
        self._watch.engine.flush()

    def lower_tiers(self) -> list[str]:
        self._watch.engine.drop("device")
        stats = self._watch.engine.stats
        return ["host"] * bool(stats.host_bytes) + ["disk"] * bool(stats.disk_bytes)

    def turns(self, tier: str, reading: Reading) -> _Turns:
        watch, seconds = self._watch, []
        for _ in range(self._repeats):
            self._move_to(tier)
            # New tokens each time, or the turn before would have cached them.
            prompt = np.concatenate([self.history, self._prompts.draw(self.new)])
            usual, watch.engine.reading = watch.engine.reading, reading
            run = watch.run(watch.request(prompt, _REPLY_TOKENS, TOP_P, self._salt))
            watch.engine.reading = usual
            seconds.append(run.arrivals[0])
        return _Turns(tier, reading, statistics.median(seconds), prompt, run)

    def slowdown_of_others(self, tier: str) -> float:
        """How much longer another sequence's tokens take while the conversation is read."""
        watch, engine, usual = self._watch, self._watch.engine, self._watch.engine.reading
        alone, beside = [], []
        for _ in range(self._repeats):
            self._move_to(tier)
            other = watch.request(self._prompts.draw(1), engine.capacity.max_context)
            engine.submit(other)
            alone += [watch.next_token(other) for _ in range(3 * _REPLY_TOKENS)][_REPLY_TOKENS:]
            prompt = np.concatenate([self.history, self._prompts.draw(self.new)])
            turn, engine.reading = watch.request(prompt, 1, salt=self._salt), "always"
            steps = engine.stats.prefill_steps
            engine.submit(turn)
            while engine.stats.prefill_steps == steps and engine.locate(other.id):
                beside.append(watch.next_token(other))
            del beside[-1:]  # That one also waited for the turn's own prefill.
            engine.reading = usual
            engine.cancel(other.id)
            engine.run([])
        return statistics.mean(beside or alone) / statistics.mean(alone)

    def _move_to(self, tier: str) -> None:
        if tier != "device":
            self._watch.engine.drop("device")
        if tier == "disk":
            self._watch.engine.drop("host")
            if self._watch.folder:
                evict_from_page_cache(self._watch.folder)


def time_follow_up(watch: Stopwatch, roofline: Roofline, sizes: Sizes) -> list[Result]:
    if watch.engine.capacity.max_context <= 2:
        return [skipped(_SECTION, "Follow-up", "the context has no room for two turns")]
    conversation = _Conversation(watch, sizes)
    conversation.begin()
    measured = [conversation.turns("device", "measured")]
    tiers = conversation.lower_tiers()
    for tier in tiers:
        # Forced reads come first, so that the engine has measured rates when it chooses.
        measured.append(conversation.turns(tier, "always"))
        if tier == "disk":
            measured.append(conversation.turns(tier, "never"))
        measured.append(conversation.turns(tier, "measured"))
    shared = watch.engine.capacity.slots > 1 and conversation.leaves_room
    slowdowns = {tier: conversation.slowdown_of_others(tier) for tier in tiers if shared}
    # Last, so that moving the conversation down never has to move these too.
    colds = [watch.run(watch.request(turns.prompt, _REPLY_TOKENS, TOP_P)) for turns in measured]
    cold_seconds = statistics.median(cold.arrivals[0] for cold in colds)
    work = f"Follow-up, {len(conversation.history):,} + {conversation.new:,} tokens, cold"
    results = [Result(_SECTION, work, cold_seconds * 1e3, "ms")]
    for turns, cold in zip(measured, colds, strict=True):
        result = _result(turns, cold, cold_seconds)
        if turns.tier != "device" and (tokens := getattr(turns.run.reuse, turns.tier)):
            extra = turns.seconds - measured[0].seconds
            result = roofline.restored(result, turns.tier, tokens, extra)
        if turns.reading == "always" and turns.tier in slowdowns:
            result.details["others_decode_slowdown"] = slowdowns[turns.tier]
        if turns.reading == "measured" and turns.tier == "disk":
            alone = (t.seconds for t in measured if t.tier == "disk" and t is not turns)
            result.details["of_the_better_alone"] = turns.seconds / min(alone)
        results.append(result)
    return results


def first_token_seconds(watch: Stopwatch, sizes: Sizes) -> dict[str, float]:
    """By where the conversation is read from, and last with nothing cached."""
    conversation = _Conversation(watch, sizes)
    conversation.begin()
    measured = [conversation.turns("device", "always")]
    measured += [conversation.turns(tier, "always") for tier in conversation.lower_tiers()]
    cold = watch.run(watch.request(measured[0].prompt, 1))
    return {turns.tier: turns.seconds for turns in measured} | {"cold": cold.arrivals[0]}


def _result(turns: _Turns, cold: TimedReply, cold_seconds: float) -> Result:
    how = "" if turns.tier == "device" else f", {_HOW[turns.reading]}"
    return Result(
        _SECTION,
        f"Follow-up from {turns.tier}{how}",
        turns.seconds * 1e3,
        "ms",
        same_bits=turns.run.tokens == cold.tokens,
        details={
            "times_sooner": cold_seconds / turns.seconds,
            "reused_tokens": getattr(turns.run.reuse, turns.tier),
        },
    )
