"""Replays traces through the real scheduler and cache, with no model, to compare eviction."""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from kapitsa_jax.cache.eviction import ComputePerByte, LeastRecentlyUsed, Policy
from kapitsa_jax.cache.keys import BLOCK_TOKENS
from kapitsa_jax.cache.return_times import ReturnTimes
from kapitsa_jax.engine.core import Engine
from kapitsa_jax.interface import device
from kapitsa_jax.interface.options import TierOptions
from kapitsa_jax.interface.requests import Request
from kapitsa_jax.offline.bench.results import Result, skipped
from kapitsa_jax.offline.bench.traces import Trace, TraceRequest

_SECTION = "policy"
# Qwen3.5-4B in bfloat16.
_PAGE_BYTES = 2 << 20
_SNAPSHOT_PAGES = 25
_VOCAB_SIZE = 248320


@dataclasses.dataclass(frozen=True)
class Simulated:
    reused: list[int]  # Tokens, for each request in the order of time.
    held_bytes: int  # By all replicas, at the end.


@dataclasses.dataclass(frozen=True)
class _Done:
    spans: int

    def ready(self) -> bool:
        return True

    def results(self) -> list[device.Result]:
        return [device.Result(None)] * self.spans


class _NoModel:
    """A device for requests that only prefill, with no tier below it."""

    def __init__(self, pages: int) -> None:
        self.capacity = device.Capacity(
            pages=pages,
            page_bytes=_PAGE_BYTES,
            snapshot_pages=_SNAPSHOT_PAGES,
            slots=1,
            max_context=pages * BLOCK_TOKENS,
            vocab_size=_VOCAB_SIZE,
            step_tokens=8192,
            step_spans=1,
            step_checkpoints=4,
            transfer_pages=1,
            shares_host_memory=True,
        )

    def prefill(self, spans: Sequence[device.Span]) -> _Done:
        return _Done(len(spans))

    def _ignore(self, *arguments: object, **named: object) -> None:
        pass

    def _refuse(self, *arguments: object, **named: object) -> NoReturn:
        raise AssertionError("a replay neither decodes nor copies")

    assign = restore = release_host_pages = _ignore
    encode = decode = sync_drafter = speculate = download = host_pages = stage = place = _refuse
    suspend = resume = force = forward = mixed = _refuse


class _TraceClock:
    now = 0.0

    def time(self) -> float:
        return self.now

    def monotonic(self) -> float:
        return self.now

    def sleep(self, seconds: float, /) -> None:
        self.now += seconds


def compare_policies(traces: Sequence[Trace], sizes_gib: Sequence[float]) -> Iterator[Result]:
    """For each cache size, the share of prompt tokens reused, beside plain LRU's."""
    for gib in sizes_gib:
        work, longest = f"Eviction in {gib:g} GiB", _pages(gib) * BLOCK_TOKENS
        fitting = [
            dataclasses.replace(t, requests=tuple(r for r in t.requests if r.length <= longest))
            for t in traces
        ]
        total = sum(request.length for trace in fitting for request in trace.requests)
        if not total:
            yield skipped(_SECTION, work, "every prompt is larger than the cache")
            continue
        details: dict[str, float] = {
            "with_lru": 100
            * sum(simulate(fitting, gib, lambda _: LeastRecentlyUsed()).reused)
            / total,
            "ideal": 100 - 100 * sum(trace.ideal_tokens() for trace in fitting) / total,
        }
        if left_out := sum(request.length > longest for t in traces for request in t.requests):
            details["left_out_as_too_long"] = left_out
        ours = 100 * sum(simulate(fitting, gib).reused) / total
        yield Result(_SECTION, work, ours, "% reused", details=details)


def simulate(
    traces: Sequence[Trace],
    gib: float,
    policy: Callable[[ReturnTimes], Policy] = ComputePerByte,
    route: Callable[[int, TraceRequest], int] = lambda trace, request: 0,
) -> Simulated:
    """All traces start together, each under its own salt, and keep to their own times.

    `route` gives a request's replica, from its trace's index. Each replica has a cache of `gib`.
    """
    clock, model, reused = _TraceClock(), _NoModel(_pages(gib)), []
    replicas: dict[int, Engine] = collections.defaultdict(
        lambda: Engine(model, b"", TierOptions(), clock=clock, policy=policy)
    )
    streams = [zip(trace.requests, itertools.repeat(n)) for n, trace in enumerate(traces)]
    for traced, number in heapq.merge(*streams, key=lambda pair: pair[0].time):
        clock.now = max(clock.now, traced.time)
        trace = traces[number]
        # A trace shows a match only in whole blocks, so a next turn always leaves after the last.
        stable = traced.length // trace.block_tokens * trace.block_tokens
        request = Request(0, trace.prompt(traced, _VOCAB_SIZE), 0, salt=str(number))
        request = dataclasses.replace(request, stable_length=stable, hints=traced.hints)
        [output] = replicas[route(number, traced)].run([request])[request.id]
        reused.append(output.reuse.total if output.reuse else 0)
    return Simulated(reused, sum(engine.stats.device_bytes for engine in replicas.values()))


def _pages(gib: float) -> int:
    return int(gib * 2**30) // _PAGE_BYTES
