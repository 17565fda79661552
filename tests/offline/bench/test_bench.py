"""The bench's sections, on the real engine over the stand-in device."""

import contextlib
import dataclasses

import pytest

from kapitsa_jax.engine.core import Engine
from kapitsa_jax.interface.options import TierOptions
from kapitsa_jax.offline.bench.load_generator import LoadGenerator
from kapitsa_jax.offline.bench.roofline import Roofline
from kapitsa_jax.offline.bench.run import TIMINGS, run_bench
from kapitsa_jax.offline.bench.traces import read_trace
from kapitsa_jax.offline.bench.workload import CPU_SIZES
from tests.offline.bench.trace_files import claude_code
from tests.offline.faulty import OffInACrowd, OffWhenRestored
from tests.rig import Rig
from tests.simulation.world import World
from tests.standin import DRAFTING, StandIn

SIZES = dataclasses.replace(CPU_SIZES, cached_tokens=1000, decode_tokens=8, repeats=2)


def bench(device, tiers=None, sections=TIMINGS, traces=()):
    with contextlib.closing(Engine(device, b"n" * 32, tiers or TierOptions())) as engine:
        results = run_bench(engine, Roofline(), SIZES, sections, traces)
        return {result.work: result for result in results}


def test_each_tier_serves_its_own_follow_up(tmp_path):
    tiers = TierOptions(cache_dir=tmp_path, host_cache_gib=0.01)
    results = bench(StandIn(shares_host_memory=False), tiers, ["follow_up"])
    for source in ("device", "host, read forced", "disk, read forced"):
        result = results[f"Follow-up from {source}"]
        assert (result.details["reused_tokens"], result.same_bits) == (960, True)
    for source in ("host", "disk"):
        assert results[f"Follow-up from {source}, left to choose"].same_bits
    read, recomputed, chosen = (r for work, r in results.items() if "from disk" in work)
    assert (recomputed.details["reused_tokens"], recomputed.same_bits) == (0, True)
    ratio = chosen.value / min(read.value, recomputed.value)
    assert chosen.details["of_the_better_alone"] == pytest.approx(ratio)


def test_a_tier_that_is_off_gets_no_row():
    results = bench(StandIn(), sections=["follow_up"])
    assert list(results) == ["Follow-up, 1,000 + 200 tokens, cold", "Follow-up from device"]


def test_cold_prefill_computes_every_token_of_every_repeat():
    device = StandIn()
    bench(device, sections=["prefill"])
    assert sum(len(span.tokens) for _, spans in device.log for span in spans) == 3 * 2048


def test_the_batch_is_full_for_all_the_timed_steps():
    device = StandIn(slots=6, step_tokens=64)
    assert bench(device, sections=["batch"])["Decode, batch 6, 512 context"].same_bits
    assert sum(kind == "decode" and len(rows) == 6 for kind, rows in device.log) >= 8


@pytest.mark.parametrize(
    ("device", "section"), [(OffWhenRestored, "follow_up"), (OffInACrowd, "batch")]
)
def test_a_last_bit_that_differs_is_noticed(device, section):
    results = bench(device()).values()
    assert {result.section for result in results if result.same_bits is False} == {section}


def test_a_cycle_is_timed_with_every_draft_and_plain_decode_with_none():
    device = StandIn(**DRAFTING)
    device.right_drafts = lambda _: 0
    bench(device, sections=["decode"])
    assert {kind for kind, _ in device.log} == {"prefill", "decode"}
    cycle = bench(device, sections=["speculation"])["Cycle of 16 tokens, 512 context"]
    assert cycle.same_bits and cycle.details["tokens_a_cycle"] == 1


@pytest.mark.parametrize("max_context", [2, 3, 100, 600])
def test_sizes_shrink_to_a_short_context(max_context):
    results = bench(StandIn(max_context=max_context, **DRAFTING))
    assert {result.section for result in results.values()} == set(TIMINGS)
    assert f"Cold prefill, {max_context - 1} tokens" in results


def test_a_replay_counts_what_was_computed_and_keeps_files_apart(tmp_path):
    # The third request leaves the first two at block 5, and can resume only at the hint, block 2.
    turns = [(650, 40, range(10)), (900, 1, range(14)), (400, 1, [*range(5), 99])]
    turns += [(64 * 300, 1, range(300))]
    trace = read_trace(claude_code(tmp_path / "t.json", turns, tool_tokens=100, system_tokens=30))
    device = StandIn()
    results = bench(device, sections=[], traces=[trace, trace])
    total, computed, ideal = results["All traces"], 650 + 260 + 272, 650 + 260 + 80
    assert total.value == computed / ideal
    assert (total.details["computed"], total.details["ideal"]) == (2 * computed, 2 * ideal)
    assert (total.details["requests"], total.details["left_out_as_too_long"]) == (6, 2)
    written = sum(len(span.checkpoints) for _, spans in device.log for span in spans)
    assert total.details["checkpoints_a_request"] == written / 6
    assert results["Replies prefilled again"].value == pytest.approx(100 * 40 / computed)


def test_clients_and_agents_run_on_a_cache_that_has_spilled_into_every_tier(tmp_path):
    tiers = TierOptions(cache_dir=tmp_path, host_cache_gib=64 * 100 / 2**30)
    rig = Rig(tiers, world=World(), shares_host_memory=False, pages=300, thorough=False)
    load = LoadGenerator(rig.engine, SIZES, rig.clock)
    results = [*load.time_clients(), *load.time_agents()]
    assert [result.work.partition(", ")[2] for result in results] == [
        *("empty cache", "full cache"),
        *("empty cache", "full cache, wave 1", "full cache, wave 2"),
    ]
    assert all(result.same_bits for result in results)
    assert rig.stats.device_evictions and rig.stats.host_evictions and rig.stats.bytes_written
