"""Times one kind of work at a time."""

import asyncio
import dataclasses
import itertools
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable

from kapitsa_jax.offline.bench.results import Result, skipped
from kapitsa_jax.offline.bench.roofline import Roofline
from kapitsa_jax.offline.bench.served.client import Client, Stream, fields_of, fresh_salt
from kapitsa_jax.offline.bench.workload import SAMPLED, TOP_P, Sizes, batch_reply_tokens

_SHORT_PROMPT = 128


async def prefill(client: Client, roofline: Roofline, sizes: Sizes) -> AsyncIterator[Result]:
    """Both lengths send as many tokens, so that the short one meets the copies that it causes."""
    for length in sorted({min(_SHORT_PROMPT, sizes.prefill_tokens), sizes.prefill_tokens}):
        prompt, count = client.ids(length), sizes.repeats * (sizes.prefill_tokens // length)
        _, *seconds = [(await client.complete(prompt)).seconds for _ in range(count + 1)]
        result = roofline.prefill(length, statistics.median(seconds))
        spread = {"mean_ms": 1e3 * statistics.mean(seconds), "slowest_ms": 1e3 * max(seconds)}
        yield dataclasses.replace(result, details=result.details | spread)


async def decode(client: Client, roofline: Roofline, sizes: Sizes) -> AsyncIterator[Result]:
    context = sizes.decode_context
    for name, fields in (("greedy", {}), ("sampled", fields_of(SAMPLED))):
        run = await client.complete(client.ids(context), sizes.decode_tokens + 1, **fields)
        result = roofline.decode("decode", context, [run.arrivals])
        yield dataclasses.replace(result, work=f"{result.work}, {name}")


async def batch(client: Client, roofline: Roofline, sizes: Sizes) -> AsyncIterator[Result]:
    context, steps = sizes.batch_context, sizes.decode_tokens
    runs = [Stream() for _ in range(sizes.batch)]
    reply = batch_reply_tokens(len(runs), context, steps)

    def enough() -> bool:
        return all(len(run.arrivals) > steps for run in runs)

    requests = (
        client.complete(client.ids(context), reply, run, enough, **fields_of(TOP_P, seed))
        for seed, run in enumerate(runs)
    )
    await asyncio.gather(*requests)
    yield roofline.decode("batch", context, [run.arrivals for run in runs])


async def follow_up(client: Client, _: Roofline, sizes: Sizes) -> AsyncIterator[Result]:
    history, salt = (
        [{"role": "user", "content": await client.text(sizes.cached_tokens)}],
        fresh_salt(),
    )
    await client.chat(history, cache_salt=salt)
    history.append({"role": "assistant", "content": "Noted."})
    texts = [await client.text(sizes.new_tokens) for _ in range(sizes.repeats)]

    def as_chat(turn: int, salt: str) -> Awaitable[Stream]:
        return client.chat([*history, {"role": "user", "content": texts[turn]}], cache_salt=salt)

    yield await _follow_ups(client, sizes, "chat", as_chat, salt)
    await client.complete(cached := client.ids(sizes.cached_tokens), cache_salt=salt)
    added = [client.ids(sizes.new_tokens) for _ in range(sizes.repeats)]

    def as_ids(turn: int, salt: str) -> Awaitable[Stream]:
        prompt = cached + added[turn]
        return client.complete(prompt, 8, logprobs=0, cache_salt=salt, **fields_of(SAMPLED))

    yield await _follow_ups(client, sizes, "ids", as_ids, salt)


async def _follow_ups(
    client: Client,
    sizes: Sizes,
    form: str,
    send: Callable[[int, str], Awaitable[Stream]],
    salt: str,
) -> Result:
    """Each turn under `salt`, and the last one again with nothing cached."""
    runs = []
    for turn in (*((n, salt) for n in range(sizes.repeats)), (sizes.repeats - 1, fresh_salt())):
        await client.settle()
        runs.append(await send(*turn))
    warm, cold = runs[-2:]
    seconds = statistics.median(run.seconds for run in runs[:-1])
    new = warm.usage["prompt_tokens"] - warm.cached
    return Result(
        "follow_up",
        f"Follow-up as {form}, {warm.cached:,} + {new:,} tokens",
        seconds * 1e3,
        "ms",
        same_bits=warm.same_as(cold),
        details={"times_sooner": cold.seconds / seconds, "cold_ms": cold.seconds * 1e3},
    )


async def stall(client: Client, _: Roofline, sizes: Sizes) -> AsyncIterator[Result]:
    prompt = client.ids(sizes.stall_tokens)
    alone, crowded, talker = await client.complete(prompt), Stream(), Stream()

    async def interrupt() -> None:
        while len(talker.arrivals) < 2:
            await asyncio.sleep(0.005)
        await client.complete(prompt, stream=crowded)

    context = client.ids(sizes.decode_context)
    interruption = asyncio.create_task(interrupt())
    try:
        await client.complete(context, max(len(prompt), 2), talker, interruption.done)
        outlasted = interruption.done()
        await interruption
    finally:
        interruption.cancel()
    work = f"Largest gap during a {len(prompt):,} prefill"
    gaps = [b - a for a, b in itertools.pairwise(talker.arrivals) if b > crowded.start]
    if not (outlasted and gaps):
        yield skipped("stall", work, "the decoding sequence ended first")
        return
    details = {
        "prefill_slowdown": crowded.seconds / alone.seconds,
        "alone_ms": alone.seconds * 1e3,
        "median_gap_ms": statistics.median(gaps) * 1e3,
    }
    yield Result("stall", work, max(gaps) * 1e3, "ms", details=details)


async def long(client: Client, roofline: Roofline, sizes: Sizes) -> AsyncIterator[Result]:
    length = sizes.long_tokens
    run = await client.complete(client.ids(length), 17)
    yield dataclasses.replace(roofline.prefill(length, run.seconds), section="long")
    yield roofline.decode("long", length, [run.arrivals])


async def context(client: Client, _: Roofline, sizes: Sizes) -> AsyncIterator[Result]:
    for length in (max(sizes.curve_tokens >> shift, 1) for shift in range(5, -1, -1)):
        prompt, salt = client.ids(length), fresh_salt()
        cold = await client.complete(prompt, cache_salt=salt)
        warm = await client.complete(prompt + client.ids(sizes.new_tokens), cache_salt=salt)
        details = {"context": length, "follow_up_ms": warm.seconds * 1e3, "cached": warm.cached}
        work = f"First token, {length:,} context, cold"
        yield Result("context", work, cold.seconds * 1e3, "ms", details=details)
