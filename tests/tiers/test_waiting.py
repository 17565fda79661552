"""No request waits for a write, however slow the lower tiers are."""

import random
from pathlib import Path

import pytest

from kapitsa_jax.interface.options import TierOptions
from kapitsa_jax.interface.requests import Reuse
from tests.rig import GIB, Rig
from tests.simulation.world import Files, Volume, World
from tests.standin import join, tokens

HOUR = 3600.0
SIZES = {"pages": 60, "max_context": 2048, "shares_host_memory": False}


def first_tokens(seed, tiers, stuck):
    """When each request of a seeded workload had its first token, on a device that overflows."""
    world, rng = World(seed), random.Random(seed)
    world.delay = lambda threads: 0.0
    world.lag = lambda job: HOUR * (job == stuck)
    rig = Rig(tiers, world=world, files=Files(Volume(world)), **SIZES)
    prompts, times = [tokens(seed, 100)], []
    for turn in range(40):
        kept = rng.choice([*prompts[-5:], prompts[0]])[:1200]
        prompts.append(join(kept, tokens(1000 * seed + turn, rng.randrange(1, 700))))
        request = rig.submit(prompts[-1], 3)
        world.sleep(0)  # The look for other processes' writes.
        start = world.now
        rig.finish(request)
        times.append(round(world.now - start, 6))
        rig.rest(rng.choice([0.01, 0.01, 6]))
    return times, rig.stats


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("tiers", "stuck"),
    [
        (TierOptions(cache_dir=Path("/cache"), host_cache_gib=0), "write"),
        (TierOptions(cache_dir=Path("/cache"), host_cache_gib=1000 * 64 / GIB), "copy"),
    ],
    ids=["disk", "host"],
)
def test_a_tier_whose_writes_hang_is_as_quick_as_none(seed, tiers, stuck):
    times, stats = first_tokens(seed, tiers, stuck)
    assert stats.unsaved_evictions > 10
    assert times == pytest.approx(first_tokens(seed, TierOptions(host_cache_gib=0), None)[0])


def test_news_of_another_process_is_not_awaited_behind_a_write():
    world = World()
    volume, tiers = Volume(world), TierOptions(cache_dir=Path("/cache"))
    rig, other = (Rig(tiers, world=world, files=Files(volume)) for _ in range(2))
    other.ask(tokens(0, 1000))
    other.engine.flush()
    assert rig.ask(tokens(0, 1000)) == Reuse(disk=960)
    other.ask(tokens(1, 1000))
    rig.ask(tokens(2, 1000))
    world.lag = lambda job: HOUR * (job == "write")
    rig.rest(6)
    world.lag = lambda job: 0.0
    other.engine.flush()
    start = world.now
    assert rig.ask(tokens(1, 1000)) == Reuse()
    assert world.now - start < 0.1


def test_a_full_host_tier_does_not_wait_for_the_disk():
    world = World()
    world.lag = lambda job: HOUR * (job == "write")
    tiers = TierOptions(cache_dir=Path("/cache"), host_cache_gib=40 * 64 / GIB)
    rig = Rig(tiers, world=world, files=Files(Volume(world)), **SIZES)
    for seed in range(12):
        rig.ask(tokens(seed, 1000), 20)
    assert rig.ask(tokens(8, 1000)) == Reuse(host=960)


def test_a_read_that_hangs_is_given_up():
    world = World()
    rig = Rig(TierOptions(cache_dir=Path("/cache")), world=world, files=Files(Volume(world)))
    rig.ask(tokens(0, 1000))
    rig.engine.drop("device")
    world.lag = lambda job: HOUR * (job == "_read")
    request = rig.submit(tokens(0, 1000))
    rig.step(20)
    assert not rig.outputs[request.id]
    world.sleep(31)
    rig.step(20)
    assert rig.outputs[request.id]
    [reuse] = rig.finish(request)
    assert (reuse.explanation.reason, rig.stats.damaged_files) == ("unreadable", 0)


def test_a_prompt_waits_for_a_look_at_the_folder_only_if_reading_a_snapshot_could_pay():
    world = World(0)
    world.delay = lambda threads: 0.0
    world.lag = lambda job: HOUR * (job == "is_current")
    sizes = {"page_bytes": 2 << 20, "snapshot_pages": 25, "reading": "measured"}
    rig = Rig(
        TierOptions(cache_dir=Path("/cache")), world=world, files=Files(Volume(world)), **sizes
    )
    rig.ask(tokens(0, 64))  # Times a prefill.

    def waits(length):
        request = rig.submit(tokens(length, length))
        rig.step()
        waiting = rig.stats.waiting
        rig.finish(request)
        return bool(waiting)

    assert [waits(length) for length in (128, 4096, 129)] == [False, True, False]


def test_a_copy_that_ended_while_nobody_stepped_is_found_by_the_next_prompt():
    world = World(0)
    world.lag = lambda job: 1.0 * (job == "copy")
    rig = Rig(TierOptions(host_cache_gib=1000 * 64 / GIB), world=world, transfer_pages=64, **SIZES)
    for seed in range(5):
        rig.ask(tokens(seed, 1000), 1)
    assert rig.stats.device_evictions and not rig.stats.host_bytes
    world.sleep(2)  # As between two calls of the library.
    assert rig.ask(tokens(0, 1000), 1).host == 960


def test_back_to_back_prompts_are_launched_before_copies_start_and_lose_none():
    world = World(0)
    world.delay = lambda threads: 0.0
    world.lag = lambda job: 0.001 * (job == "copy")
    tiers = TierOptions(host_cache_gib=10_000 * 64 / GIB)
    rig = Rig(tiers, world=world, transfer_pages=64, **SIZES | {"pages": 800})
    rig.audit = lambda engine: None
    download, idle = rig.device.download, []
    rig.device.download = lambda pages: idle.append(not rig.stats.running) or download(pages)
    for seed in range(400):
        rig.ask(tokens(seed, 100), 1)
        rig.rest(0.003)
    assert len(idle) > 100 and not any(idle)
    assert rig.stats.device_evictions > 100 and not rig.stats.unsaved_evictions
    rig.rest(0.1)
    assert rig.engine.timeout() is None
