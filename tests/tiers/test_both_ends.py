"""Computing the head of a prefix while its tail is read, in simulated time."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest

from kapitsa_jax.cache.rates import Meter
from kapitsa_jax.interface.images import Image
from kapitsa_jax.interface.options import TierOptions
from kapitsa_jax.interface.requests import Reuse
from tests.audit import audit
from tests.rig import GIB, Rig
from tests.simulation.bucket import Bucket
from tests.simulation.world import Files, Volume, World
from tests.standin import DRAFTING, SEEING, join, tokens

both_kinds = pytest.mark.parametrize("snapshot_pages", [6, 0], ids=["hybrid", "attention"])
CACHED = 8192
PROMPT = tokens(0, CACHED + 50)
BLOCK_SECONDS = 0.004  # To compute one. So the prefix takes as long as 32K of the 4B on an H200.
SLOWER, QUICKER = 1.4 * BLOCK_SECONDS, 0.7 * BLOCK_SECONDS  # To read a page.


class Believed(Meter):
    def add(self, units, start, end):
        pass


@pytest.fixture(autouse=True)
def a_job_a_page(monkeypatch):
    monkeypatch.setattr("kapitsa_jax.tiers.loader._JOB_BYTES", 64)


class Stored(Rig):
    """An engine with `PROMPT` on a disk that reads a page at a time, beside the device's work."""

    def __init__(self, page_seconds, believed=None, host_pages=0, images=(), **sizes):
        self.world, self.page_seconds = World(), page_seconds
        self.volume = Volume(self.world)
        tiers = TierOptions(cache_dir=Path("/cache"), host_cache_gib=host_pages * 64 / GIB)
        sizes = {"snapshot_pages": 6, "step_tokens": 1024, "thorough": False} | sizes
        sizes |= {"token_seconds": BLOCK_SECONDS / 64, "shares_host_memory": False}
        super().__init__(tiers, world=self.world, files=Files(self.volume), **sizes)
        self.engine.reading, self.audit = "measured", lambda engine: None
        self.ask(PROMPT, images=images)
        self.engine.flush()
        self.engine.drop("device")
        self.engine._cache.rates.read = Believed(1, 64, believed or page_seconds)
        self.world.delay, self.world.lag = lambda threads: 0.0, self._lag
        self.before = dataclasses.replace(self.stats)

    def _lag(self, job):
        if job != "_read":
            return 0.0
        readers = self.engine._cache._tiers.disk._readers
        readers.jobs[:] = [job for job in readers.jobs if not job[1].cancelled()]
        free = readers.jobs[-1][0] if readers.jobs else 0.0
        return max(free - self.world.now, 0.0) + self.page_seconds

    def first_token_seconds(self, reading):
        self.engine.clear()
        self.world.sleep(10)
        start, self.engine.reading = self.world.now, reading
        self.ask(PROMPT, 1)
        return self.world.now - start

    def since(self, counter):
        return getattr(self.stats, counter) - getattr(self.before, counter)

    def begin(self, **fields):
        """Submits the prompt, and steps until some of its head is computed."""
        self.audit, asked = audit, self.submit(PROMPT, **fields)
        self.until(lambda: self.since("prefill_steps") == 2)
        assert self.engine.locate(asked.id) is None, "it is not loading"
        return asked


@both_kinds
@pytest.mark.parametrize("page_seconds", [SLOWER, QUICKER])
def test_the_first_token_comes_in_0_7_of_the_better_time(page_seconds, snapshot_pages):
    rig = Stored(page_seconds, snapshot_pages=snapshot_pages)
    read, recomputed, both = map(rig.first_token_seconds, ["always", "never", "measured"])
    assert read > 128 * page_seconds and recomputed > 128 * BLOCK_SECONDS
    assert both < 0.7 * min(read, recomputed)


@pytest.mark.parametrize("page_seconds", [0.0003, 0.0015, 0.015, 10])
def test_a_wrong_rate_costs_little(page_seconds):
    rig = Stored(page_seconds, believed=BLOCK_SECONDS)
    best = min(134 * page_seconds, 128 * BLOCK_SECONDS) + 2 * BLOCK_SECONDS
    assert rig.first_token_seconds("measured") < best + 0.06


def test_beside_a_stalled_read_the_head_takes_whole_steps():
    rig = Stored(10, believed=QUICKER)
    assert rig.ask(PROMPT) == Reuse()
    assert rig.since("prefill_steps") <= 128 / 7 + 2  # Seven blocks take 30 ms.


@both_kinds
def test_recomputed_tokens_are_not_cached_but_their_blocks_are_shared(snapshot_pages):
    rig = Stored(SLOWER, snapshot_pages=snapshot_pages, **DRAFTING)
    rig.engine.drafts = 3
    first, second = rig.begin(max_tokens=20), rig.submit(PROMPT)
    reuse, follower = rig.finish(first, second)
    assert 0.3 * CACHED < reuse.disk == reuse.total == rig.since("reused_disk") < 0.5 * CACHED
    assert (reuse.explanation.tier, reuse.explanation.reason) == ("disk", "recomputing_was_faster")
    assert follower == Reuse(device=CACHED)
    assert rig.since("tokens_computed") == 2 * len(PROMPT) - reuse.total - follower.total
    assert rig.since("bytes_read") == reuse.disk + 64 * snapshot_pages


def test_the_head_starts_from_what_the_device_has_and_leaves_its_anchors():
    rig = Stored(SLOWER)
    rig.ask(join(PROMPT[:200], tokens(1, 100)))
    reuse = rig.ask(PROMPT, hints=(1000,))
    assert reuse.device == 192 and 0 < reuse.disk < CACHED / 2
    assert rig.ask(join(PROMPT[:1000], tokens(2, 100))) == Reuse(device=960)


def test_a_request_that_parts_within_the_head_gets_a_checkpoint():
    rig = Stored(SLOWER)
    first, second = rig.begin(), rig.submit(join(PROMPT[:3300], tokens(1, 100)))
    assert rig.finish(first, second)[1] == Reuse(device=3264)


@both_kinds
@pytest.mark.parametrize("action", ["cancel", "pause", "suspend"])
def test_it_can_be_interrupted(action, snapshot_pages):
    rig = Stored(SLOWER, snapshot_pages=snapshot_pages)
    asked = rig.begin()
    computed = rig.since("tokens_computed")
    getattr(rig.engine, action)(asked.id)
    if action == "cancel":
        rig.step(3)
        assert not rig.engine.busy
        assert rig.ask(PROMPT).disk
    else:
        assert 0 < rig.finish(asked)[0].total < CACHED - computed


@pytest.mark.parametrize(("kind", "reused"), [("kv", 1024), ("st", 0)])
def test_the_head_goes_on_to_a_page_that_cannot_be_read(kind, reused):
    rig = Stored(QUICKER)
    paths = [path for path in rig.volume.files if f"/{kind}/" in path]
    for path in paths if kind == "st" else paths[-17:-16]:
        del rig.volume.files[path]
    reuse = rig.ask(PROMPT)
    assert (reuse.total, reuse.explanation.reason) == (reused, "unreadable")
    assert rig.since("tokens_computed") == len(PROMPT) - reused
    assert rig.ask(PROMPT) == Reuse(device=CACHED)


@pytest.mark.parametrize(("page_seconds", "reused"), [(SLOWER, 0), (QUICKER, CACHED)])
def test_a_busy_device_reads_or_recomputes(page_seconds, reused):
    rig = Stored(page_seconds)
    rig.submit(tokens(1, 10), 2000)
    assert rig.ask(PROMPT).total == reused


@pytest.mark.parametrize("page_seconds", [SLOWER, QUICKER])
def test_the_head_yields_to_a_newcomer_if_reading_alone_is_the_quicker(page_seconds):
    rig = Stored(page_seconds)
    asked = rig.begin()
    head = rig.since("tokens_computed")
    rig.submit(tokens(1, 10), 2000)
    assert (rig.finish(asked)[0].disk == CACHED - head) == (page_seconds == QUICKER)


def test_a_much_quicker_tier_is_only_read():
    assert Stored(0.1 * BLOCK_SECONDS).ask(PROMPT) == Reuse(disk=CACHED)
    assert Stored(SLOWER, host_pages=200).ask(PROMPT) == Reuse(host=CACHED)


def test_no_image_is_encoded_for_a_head():
    images = (Image.of(np.zeros((10, 20, 1, 1, 3), np.uint8), 100),)
    rig = Stored(QUICKER, images=images, **SEEING)
    assert rig.ask(PROMPT, images=images) == Reuse(disk=CACHED)


def test_the_tail_may_come_from_the_bucket():
    world, bucket, tiers = World(), Bucket(), TierOptions(remote_cache="s3://bucket")
    sizes = {"token_seconds": BLOCK_SECONDS / 64, "thorough": False, "reading": "measured"}
    rig = Rig(tiers, world=world, bucket=lambda url: bucket, **sizes)
    rig.ask(PROMPT)
    rig.engine.drop("device")
    rig.engine._cache.rates.fetch = Believed(1, 1, SLOWER)
    turns = itertools.count(1)
    world.lag = lambda job: next(turns) * SLOWER if job == "remote" else 0
    reuse = rig.ask(PROMPT)
    assert 0.2 * CACHED < reuse.remote == reuse.total < 0.5 * CACHED
