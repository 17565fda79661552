"""The disk's write budget, in simulated time."""

import bisect
import itertools
from pathlib import Path

import pytest

from kapitsa_jax.interface.options import TierOptions
from kapitsa_jax.store.write_budget import WriteBudget
from tests.rig import Rig
from tests.simulation.world import EPOCH, Files, Volume, World, room
from tests.standin import join, tokens

HOUR, DAY = 3600, 86400
PROMPT_BYTES = 4 * 8192 + 8192 + 8192  # The blocks, snapshot and entry of 300 tokens.
BUDGET = 36 * PROMPT_BYTES


class Folder:
    """Counts what all its engines write."""

    def __init__(self):
        self.world = World()
        self.volume = Volume(self.world)
        self.writes = []  # When, and how many bytes.

    def start(self, budget=BUDGET, **sizes):
        files = Files(self.volume)
        write = files.write

        def counted(path, buffers):
            self.writes.append((self.world.now, room(sum(map(len, buffers)))))
            write(path, buffers)

        files.write = counted
        tiers = TierOptions(cache_dir=Path("/cache"), disk_write_gb_per_day=budget and budget / 1e9)
        return Rig(tiers, world=self.world, files=files, **sizes)

    def written(self, since=0.0):
        return sum(size for when, size in self.writes if when >= since)

    def busiest_day(self):
        times = [when for when, _ in self.writes]
        totals = [0, *itertools.accumulate(size for _, size in self.writes)]
        return max(totals[bisect.bisect(times, t + DAY)] - totals[i] for i, t in enumerate(times))


def talk(rig, seed):
    """A conversation that comes back."""
    rig.ask(tokens(seed, 100))
    rig.ask(prompt := join(tokens(seed, 100), tokens(seed + 1, 200)))
    return prompt


def test_no_24_hours_take_more_whatever_restarts_and_it_never_runs_out():
    folder = Folder()
    for start in range(6):  # Each is killed. Only the first is given the budget.
        rigs = [folder.start(None if start else BUDGET) for _ in range(2)]
        for turn in range(24):
            talk(rig := rigs[turn % 2], 1000 * start + 2 * turn)
            rig.rest(HOUR / 3)
    assert 0.8 * BUDGET < folder.busiest_day() <= BUDGET
    times = [when for when, _ in folder.writes]
    assert max(b - a for a, b in itertools.pairwise([*times, folder.world.now])) < 3 * HOUR


def test_one_off_prompts_leave_most_to_conversations_and_shared_prefixes():
    folder = Folder()
    rig = folder.start()
    for seed in range(40):
        rig.ask(tokens(seed, 300))
        rig.rest(10)
    assert 0 < folder.written() <= BUDGET / 10
    conversation, system = talk(rig, 100), tokens(200, 256)
    for seed in range(3):
        rig.ask(join(system, tokens(300 + seed, 100)))
    rig.rest(60)
    after_a_crash = folder.start()
    assert after_a_crash.ask(conversation).disk == 256
    assert after_a_crash.ask(join(system, tokens(400, 100))).disk == 256
    assert after_a_crash.ask(tokens(39, 300)).disk == 0


def test_saving_is_less_frequent_as_the_budget_runs_low():
    folder, waits = Folder(), []
    rig = folder.start()
    for seed in range(0, 20, 2):
        talk(rig, seed)
        start = folder.world.now
        while not folder.written(since=start):
            rig.rest(1)
        waits.append(folder.world.now - start)
    assert waits == sorted(waits) and waits[0] < 7 and waits[-1] > 60


def test_saving_at_shutdown_is_exempt_and_costs_the_next_start_nothing():
    folder = Folder()
    rig = folder.start()
    for seed in range(20):
        rig.ask(tokens(seed, 300))
    full = rig.stats.disk_budget_bytes
    rig.engine.close()
    assert folder.written() == 20 * PROMPT_BYTES > full
    assert folder.start().stats.disk_budget_bytes == full


def test_a_budget_of_nothing_saves_only_at_shutdown():
    folder = Folder()
    prompt = talk(rig := folder.start(0), 0)
    rig.rest(DAY)
    assert folder.written() == 0 and rig.engine.timeout() is None
    rig.engine.close()
    assert folder.start(0).ask(prompt).disk == 256


def test_the_default_is_300_gb():
    assert "300 GB a day" in Folder().start(None).engine.summary[1]


def exhaust(rig):
    for seed in range(0, 30, 2):
        talk(rig, seed)
        rig.rest(310)
    assert rig.stats.disk_budget_bytes < PROMPT_BYTES


def writes_within(folder, rig, seconds):
    start = folder.world.now
    for turn in range(4):
        talk(rig, 100 + 2 * turn)
        rig.rest(seconds / 4)
    return folder.written(since=start) > 0


def test_it_refills_after_the_clock_is_set_back():
    folder = Folder()
    exhaust(rig := folder.start())
    folder.world.time = lambda: EPOCH - 365 * DAY + folder.world.now
    assert writes_within(folder, rig, 4 * HOUR)


def left_after_upkeep(rig):
    rig.engine.flush()
    return rig.stats.disk_budget_bytes


@pytest.mark.parametrize("newcomer", [False, True])
def test_deleting_the_lock_file_refills_nothing(newcomer):
    folder = Folder()
    folder.start().engine.close()
    exhaust(rig := folder.start(None))
    del folder.volume.files["/cache/v1.lock"]
    if newcomer:  # It makes a new record, with a full budget.
        folder.start()
    assert left_after_upkeep(rig) < PROMPT_BYTES
    assert folder.start(None).stats.disk_budget_bytes < PROMPT_BYTES


def test_a_clock_that_jumps_ahead_refills_nothing_and_time_still_does():
    folder = Folder()
    rigs = [folder.start(), folder.start()]
    exhaust(rigs[0])
    folder.world.time = lambda: EPOCH + 2 * DAY + folder.world.now
    assert max(map(left_after_upkeep, rigs)) < PROMPT_BYTES
    assert folder.start().stats.disk_budget_bytes < PROMPT_BYTES
    assert writes_within(folder, rigs[0], 4 * HOUR)


def test_a_lowered_budget_is_back_in_about_a_day():
    lower = WriteBudget(BUDGET / 100, spent=BUDGET / 3, time=EPOCH)
    assert lower.left(EPOCH + DAY - 1) < 0 < lower.left(EPOCH + DAY + 1)


def test_machines_whose_clocks_differ_get_no_more():
    budget, written = WriteBudget(1000), 0
    for minute in range(24 * 60 - 10):
        now = EPOCH + 60 * minute + 600 * (minute % 2)
        written += (size := budget.left(now))
        budget = budget.spend(size, now)
    assert 990 < written <= 1000
