from pathlib import Path

import psutil
import pytest

from kapitsa_jax.interface.costs import Costs
from kapitsa_jax.offline.bench.hardware_limits import HardwareLimits, evict_from_page_cache
from kapitsa_jax.offline.bench.results import Result
from kapitsa_jax.offline.bench.roofline import Roofline

COSTS = Costs(weight_bytes=1000, kv_bytes_per_token=2, state_bytes=50, flops_per_token=300)
ROOFLINE = Roofline(COSTS, HardwareLimits(memory=10_000, matmul=60_000, host=500))


def test_prefill_is_a_share_of_the_matmul_rate():
    result = ROOFLINE.prefill(200, 2.0)
    assert (result.value, result.share, result.limit) == (2000, 0.5, "matmul")


def test_decode_counts_only_the_time_when_all_sequences_run():
    early, late = [0, 3, 6, 10, 10.5, 11], [10, 10.5, 11, 11.1, 11.2]
    result = ROOFLINE.decode("batch", 100, [early, late])
    assert (result.value, result.details["step_ms"]) == (4, 500)
    step_bytes = 1000 + 2 * (105 + 102) + 2 * 50
    assert result.share == pytest.approx(2 * step_bytes / 10_000)


@pytest.mark.parametrize(("batch", "experts"), [(1, 2), (2, 3.5), (200, 8)])
def test_a_step_counts_each_expert_that_its_rows_are_expected_to_choose(batch, experts):
    two_of_eight = Costs(weight_bytes=1000 + 2 * 100, unchosen_bytes=6 * 100, chosen_share=2 / 8)
    result = Roofline(two_of_eight, HardwareLimits(memory=10_000)).decode("", 0, [[0, 1]] * batch)
    assert result.share == pytest.approx((1000 + experts * 100) / 10_000)


def test_sequences_that_took_turns_give_no_batch_rate():
    result = ROOFLINE.decode("batch", 100, [[0, 1], [2, 3]])
    assert result.value is None
    assert "never all ran at once" in result.line()


def test_a_restore_is_a_share_of_its_own_tier_if_that_was_measured():
    turn = Result("follow_up", "Turn", 1.0)
    assert ROOFLINE.restored(turn, "host", 100, 2.0).share == 0.25
    assert ROOFLINE.restored(turn, "disk", 100, 2.0).share is None
    assert ROOFLINE.restored(turn, "host", 100, -0.1) == turn


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's I/O counters")
def test_an_evicted_file_is_read_from_the_disk(tmp_path):
    def bytes_from_disk():
        before = psutil.Process().io_counters().read_bytes
        path.read_bytes()
        return psutil.Process().io_counters().read_bytes - before

    mounts = [p for p in psutil.disk_partitions(all=True) if tmp_path.is_relative_to(p.mountpoint)]
    if max(mounts, key=lambda mount: len(mount.mountpoint)).fstype not in ("ext4", "xfs"):
        pytest.skip("needs a temporary folder on a plain disk")
    path = tmp_path / "kv" / "block"
    path.parent.mkdir()
    path.write_bytes(b"x" * (1 << 20))
    assert bytes_from_disk() < 1 << 20
    evict_from_page_cache(tmp_path)
    assert bytes_from_disk() >= 1 << 20
