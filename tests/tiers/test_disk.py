"""The cache folder through real engines, on real files, and mostly on real threads."""

import errno
import logging
import os
import shutil
import stat
import time

import pytest

from kapitsa_jax.cache.keys import salt_tenant
from kapitsa_jax.interface.options import TierOptions
from kapitsa_jax.interface.requests import Reuse
from kapitsa_jax.store.files import LocalFiles, Space
from tests.rig import GIB, Rig
from tests.simulation.world import World
from tests.standin import join, tokens

both_kinds = pytest.mark.parametrize("snapshot_pages", [3, 0], ids=["hybrid", "attention"])
PROMPT = tokens(0, 1000)
FILE = 8192  # What each of the stand-in's small files takes.
ONE_PROMPT = (15 + 1) * FILE + 12288  # Blocks, a snapshot and an entry.


@pytest.fixture
def start(tmp_path):
    """Starts engines on one folder."""
    rigs = []

    def start(quota=GIB, **arguments):
        rigs.append(Rig(TierOptions(cache_dir=tmp_path, disk_cache_gib=quota / GIB), **arguments))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.engine.close()


def save(rig, *prompts, **fields):
    for prompt in prompts:
        rig.ask(prompt, **fields)
        rig.engine.flush()
    return rig


def stored(folder, kind="*"):
    return sorted(path for path in folder.glob(f"v1-*/{kind}/*") if path.is_file())


def size(folder):
    return sum(-(-path.stat().st_size // 4096) * 4096 for path in stored(folder))


@both_kinds
@pytest.mark.parametrize("page_bytes", [64, 1 << 18], ids=["buffered", "direct"])
def test_a_conversation_continues_after_a_restart(start, snapshot_pages, page_bytes):
    sizes = {"snapshot_pages": snapshot_pages, "page_bytes": page_bytes}
    first = start(**sizes)
    first.ask(PROMPT)
    first.engine.close()
    again = start(reading="measured", **sizes)
    assert again.ask(join(PROMPT, tokens(1, 100))) == Reuse(disk=960)


@both_kinds
def test_a_chain_larger_than_the_write_queue_is_saved_in_pieces(
    start, tmp_path, snapshot_pages, monkeypatch
):
    monkeypatch.setattr("kapitsa_jax.tiers.saver._WRITE_BYTES", 4 * 64)
    save(start(snapshot_pages=snapshot_pages), PROMPT)
    assert len(stored(tmp_path, "e")) == 1
    assert start(snapshot_pages=snapshot_pages).ask(PROMPT).disk == 960


def test_another_namespace_or_salt_reuses_nothing(start):
    save(start(namespace=b"bfloat16"), PROMPT)
    assert start(namespace=b"float32").ask(PROMPT).total == 0
    assert start(namespace=b"bfloat16").ask(PROMPT, salt="other").total == 0
    assert start(namespace=b"bfloat16").ask(PROMPT).total == 960


def test_only_the_owner_can_read_it_and_start_up_says_where_it_is(tmp_path):
    folder = tmp_path / "new" / "cache"
    rig = save(Rig(TierOptions(cache_dir=folder)), PROMPT)
    rig.engine.close()
    assert {stat.S_IMODE(p.stat().st_mode) for p in [folder, *folder.rglob("*")]} == {0o600, 0o700}
    assert str(folder) in rig.engine.summary[1] and "unencrypted" in rig.engine.summary[1]


def test_a_folder_that_cannot_be_made_costs_only_the_disk_tier(tmp_path):
    (tmp_path / "file").touch()
    rig = save(Rig(TierOptions(cache_dir=tmp_path / "file" / "cache")), PROMPT)
    assert "off; cannot make" in rig.engine.summary[1]
    assert rig.ask(PROMPT).device == 960


def flip(path, offset=-1):
    data = bytearray(path.read_bytes())
    data[offset] ^= 4
    path.write_bytes(data)


DAMAGE = {
    "payload bit": flip,
    "header bit": lambda path: flip(path, 2000),
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path: os.truncate(path, 0),
    "removed": os.unlink,
    "another's bytes": lambda path: shutil.copy(
        next(other for other in path.parent.iterdir() if other != path), path
    ),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "a link": lambda path: (path.unlink(), path.symlink_to("nowhere")),
}


@pytest.mark.parametrize("kind", ["e", "kv", "st"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_costs_a_recompute_from_the_deepest_sound_point(
    start, tmp_path, kind, damage
):
    first = save(start(), PROMPT[:500])
    sound = stored(tmp_path)
    save(first, PROMPT).engine.close()
    DAMAGE[damage](next(path for path in stored(tmp_path, kind) if path not in sound))
    second = start()
    assert second.ask(PROMPT) == Reuse(disk=448)
    second.engine.close()
    assert second.stats.damaged_files == ((kind, damage) != ("e", "removed"))
    assert start().ask(PROMPT) == Reuse(disk=960)


def test_without_snapshots_all_before_a_damaged_block_is_used(start, tmp_path):
    save(start(snapshot_pages=0), PROMPT)
    key = stored(tmp_path, "e")[0].read_bytes()[4096 + 48 + 10 * 32 :][:32]
    flip(next(tmp_path.glob(f"*/kv/{key.hex()}")))
    assert start(snapshot_pages=0).ask(PROMPT) == Reuse(disk=640)


def test_what_a_crash_left_is_removed_and_nothing_else_is(start, tmp_path):
    save(start(), PROMPT).engine.close()
    ours, directory = stored(tmp_path), next(tmp_path.glob("v1-*"))
    strays = [directory / "kv" / ("a" * 64), directory / "st" / ("b" * 64 + ".tmp")]
    foreign = [tmp_path / "notes", directory / "kv" / "notes.tmp", directory / "e" / ("A" * 64)]
    foreign += [tmp_path / name / "kv" / ("c" * 64) for name in ("v2-" + "0" * 32, "elsewhere")]
    for path in strays + foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    (tmp_path / ("v1-" + "1" * 32)).symlink_to("elsewhere")
    (tmp_path / ("v1-" + "2" * 32)).mkdir()
    (tmp_path / ("v1-" + "2" * 32) / "kv").symlink_to("../elsewhere/kv")
    start()
    assert all(path.exists() for path in ours + foreign)
    assert not any(path.exists() for path in strays)


@pytest.mark.parametrize("stamp", [None, bytes(37)], ids=["sound", "zeroed"])
def test_the_files_of_an_entry_removed_by_hand_go_too(start, tmp_path, stamp):
    watcher = start()
    save(start(), PROMPT)
    stored(tmp_path, "e")[0].unlink()
    if stamp:
        (tmp_path / "v1.lock").write_bytes(stamp)
    watcher.engine.flush()
    assert stored(tmp_path) == []


def test_the_folder_may_be_removed_under_a_running_engine(start, tmp_path):
    rig = save(start(), PROMPT)
    rig.engine.drop("device")
    shutil.rmtree(tmp_path)
    assert rig.ask(PROMPT).total == 0
    rig.engine.flush()
    assert start().ask(PROMPT).disk == 960


def test_the_quota_covers_all_namespaces(start, tmp_path):
    quota = 3 * ONE_PROMPT
    for seed in range(6):
        rig = save(start(quota, namespace=b"%d" % (seed % 2)), tokens(seed, 1000))
        assert rig.stats.disk_bytes == size(tmp_path) == min(seed + 1, 3) * ONE_PROMPT
        rig.engine.close()
    assert start(quota, namespace=b"1").ask(tokens(5, 1000)).disk == 960


def test_a_prompt_too_large_for_the_quota_evicts_nothing(start):
    rig = save(start(2 * ONE_PROMPT), PROMPT, tokens(1, 3000))
    assert (rig.stats.skipped_writes, rig.stats.disk_evictions) == (1, 0)


def test_a_hit_in_memory_refreshes_the_entry_and_that_survives_a_restart(start):
    world, quota = World(), 2 * ONE_PROMPT
    first = start(quota, world=world)
    for prompt in (PROMPT, tokens(1, 1000), PROMPT):
        save(first, prompt).rest(3600)
    first.engine.close()
    save(start(quota, world=world), tokens(2, 1000))
    last = start(quota, world=world)
    assert [last.ask(prompt).disk for prompt in (PROMPT, tokens(1, 1000))] == [960, 0]


def test_entries_unused_for_too_long_go(start, tmp_path):
    save(start(), PROMPT).engine.close()
    [old] = stored(tmp_path, "e")
    save(start(), tokens(1, 1000)).engine.close()
    os.utime(old, (0, time.time() - 15 * 86400))
    rig = start()
    assert size(tmp_path) == ONE_PROMPT
    assert [rig.ask(prompt).disk for prompt in (PROMPT, tokens(1, 1000))] == [0, 960]


def test_an_entry_dated_in_the_future_does_not_block_writes(start, tmp_path):
    save(start(), PROMPT).engine.close()
    os.utime(stored(tmp_path, "e")[0], (0, time.time() + 10**8))
    assert save(start(ONE_PROMPT), tokens(1, 1000)).stats.skipped_writes == 0


class SmallDisk(LocalFiles):
    """Ten prompts large, and shared with another program."""

    def __init__(self, folder):
        self.folder, self.foreign, self.hidden = folder, 0, 0

    def space(self, path):
        return Space(10 * ONE_PROMPT, max(10 * ONE_PROMPT - self.foreign - size(self.folder), 0))

    def write(self, path, buffers):
        if self.space(path).free - self.hidden < FILE:
            super().write(path, buffers[:1])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        super().write(path, buffers)


def test_when_the_disk_fills_space_is_given_back_and_it_is_said_once(start, tmp_path, caplog):
    disk = SmallDisk(tmp_path)
    rig = save(start(files=disk), *(tokens(seed, 1000) for seed in range(4)))
    disk.foreign = 6 * ONE_PROMPT
    rig.engine.drop("device")
    rig.engine.flush()
    assert size(tmp_path) == 3 * ONE_PROMPT  # A tenth of the disk stays free.
    disk.foreign = 10 * ONE_PROMPT
    save(rig, tokens(10, 1000), tokens(11, 1000))
    assert size(tmp_path) == 0 and rig.stats.skipped_writes >= 2
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    disk.foreign = 0
    rig.engine.flush()
    assert start().ask(tokens(11, 1000)).disk == 960


def test_a_write_that_fails_halfway_leaves_nothing(start, tmp_path):
    disk = SmallDisk(tmp_path)
    disk.hidden = 9 * ONE_PROMPT + 8 * FILE
    rig = save(start(files=disk), PROMPT)
    assert (stored(tmp_path), rig.stats.skipped_writes) == ([], 1)


def test_each_of_two_engines_sees_what_the_other_writes(start):
    first, second = start(), start()
    save(first, PROMPT)
    longer = join(PROMPT, tokens(1, 500))
    assert second.ask(longer) == Reuse(disk=960)
    second.engine.flush()
    assert first.ask(longer) == Reuse(device=960, disk=512)


def test_what_is_being_read_is_not_evicted(start):
    world = World()
    rig = save(start(ONE_PROMPT, world=world), PROMPT)
    rig.engine.drop("device")
    world.delay = lambda threads: 60.0 * (threads > 4)  # Only reads are slow.
    reader = rig.submit(PROMPT)
    rig.rest(1)
    rig.ask(tokens(1, 1000))
    rig.rest(10)
    assert rig.stats.skipped_writes == 1
    world.sleep(60)
    assert rig.finish(reader) == [Reuse(disk=960)]


def test_the_eviction_of_another_engine_does_not_break_a_read(start):
    world = World()
    save(start(ONE_PROMPT), PROMPT).engine.close()
    rig = start(ONE_PROMPT, world=world)
    reader = rig.submit(PROMPT)
    world.sleep(0.01)
    rig.engine.step()
    assert rig.stats.running == 1
    save(start(ONE_PROMPT), tokens(1, 1000))
    assert rig.finish(reader) == [Reuse()]
    assert rig.stats.damaged_files == 0


@pytest.mark.parametrize("kind", ["e", "kv", "st"])
def test_a_file_that_was_missing_and_has_been_written_again_stays(start, tmp_path, kind):
    rig = save(start(world=World()), PROMPT)
    rig.engine.drop("device")
    before = {path: path.read_bytes() for path in stored(tmp_path)}
    with LocalFiles().lock(str(tmp_path / "v1.lock")):  # Another process evicts, then writes.
        for path in stored(tmp_path, kind):
            path.unlink()
        assert rig.ask(PROMPT, memory_only=kind != "e").disk == 960 * (kind == "e")
        rig.rest(1)
        for path, data in before.items():
            path.write_bytes(data)
    save(rig, tokens(1, 10))
    assert (stored(tmp_path), rig.stats.damaged_files) == ([*before], 0)


def test_a_lock_that_is_never_given_up_stops_only_writes(start, tmp_path):
    save(start(), PROMPT).engine.close()
    with LocalFiles().lock(str(tmp_path / "v1.lock")):
        rig = start(world=World())
        assert rig.ask(PROMPT).disk == 960
        assert save(rig, tokens(1, 1000)).stats.skipped_writes == 1


class Hiccups(LocalFiles):
    """Reads of some files fail, though the files are sound."""

    def __init__(self, number):
        self.number, self.part = number, None

    def read(self, path, offset, buffers):
        if self.part and self.part in path:
            raise OSError(self.number, os.strerror(self.number), path)
        return super().read(path, offset, buffers)


@pytest.mark.parametrize("number", [errno.EMFILE, errno.EIO, errno.ESTALE, errno.EACCES])
@pytest.mark.parametrize("part", ["/e/", "/kv/", "/st/", ".lock"])
def test_a_read_that_fails_deletes_nothing(start, tmp_path, number, part):
    save(start(), PROMPT, join(PROMPT, tokens(1, 500))).engine.close()
    before, files = stored(tmp_path), Hiccups(number)
    files.part = part
    rig = start(files=files, world=World())
    assert rig.ask(PROMPT).total == 0
    rig.engine.drop("device")
    rig.engine.flush()
    assert (stored(tmp_path), rig.stats.damaged_files) == (before, 0)
    files.part = None
    assert rig.ask(join(PROMPT, tokens(1, 500))) == Reuse(disk=1472)


def test_an_entry_that_stays_unreadable_goes_and_writes_go_on(start, tmp_path):
    save(start(), PROMPT).engine.close()
    [entry], files, other = stored(tmp_path, "e"), Hiccups(errno.EIO), tokens(1, 1000)
    save(start(), other).engine.close()
    files.part = entry.name
    rig = start(files=files, world=World())
    for _ in range(20):  # Many tries are not enough, in a short time.
        rig.engine.flush()
    assert entry.exists()
    rig.clock.sleep(60)
    save(rig, tokens(2, 1000))
    assert not entry.exists() and size(tmp_path) == 2 * ONE_PROMPT
    assert (rig.stats.damaged_files, rig.stats.skipped_writes) == (1, 0)
    later = start(world=rig.clock)
    assert later.ask(other).disk == later.ask(tokens(2, 1000)).disk == 960


@pytest.mark.parametrize("number", [errno.EIO, errno.EMFILE])
def test_a_long_outage_deletes_nothing(start, tmp_path, number):
    save(start(), *(tokens(seed, 300) for seed in range(3))).engine.close()
    before, files = stored(tmp_path), Hiccups(number)
    files.part = "/e/"
    rig = start(files=files, world=World())
    for _ in range(12):
        rig.clock.sleep(10)
        rig.engine.flush()
    assert stored(tmp_path) == before


class Unstamped(LocalFiles):
    """The next so many writes to the lock file fail."""

    failures, before_entry = 0, None

    def write(self, path, buffers):
        if "/e/" in path and self.before_entry:
            self.before_entry()
        super().write(path, buffers)

    def overwrite(self, path, offset, data):
        if self.failures:
            self.failures -= 1
            raise OSError(errno.ENOSPC, "No space left on device", path)
        super().overwrite(path, offset, data)


def test_an_entry_whose_last_stamp_fails_is_not_swept_by_a_process_that_looked_too_early(start):
    files = Unstamped()
    writer, other = start(files=files), start()

    def look_and_fail():
        other.ask(tokens(1, 200), memory_only=True)
        files.failures, files.before_entry = 100, None

    files.before_entry = look_and_fail
    save(writer, PROMPT)
    save(other, tokens(2, 200))
    assert start().ask(PROMPT).disk == 960


def test_nobody_builds_on_blocks_that_were_erased_while_the_stamp_failed(start, tmp_path):
    files, world = Unstamped(), World()
    eraser, other = start(files=files, world=world), start(world=world)
    save(other, PROMPT)
    files.failures = 2
    eraser.until(eraser.engine.erase(salt_tenant("")).done)
    assert not stored(tmp_path)
    save(other, join(PROMPT, tokens(1, 500)))
    assert (len(stored(tmp_path, "kv")), other.stats.damaged_files) == (23, 0)


def test_two_failed_reads_far_apart_delete_nothing(start, tmp_path):
    save(start(), PROMPT).engine.close()
    before, files = stored(tmp_path), Hiccups(errno.EIO)
    files.part = "/e/"
    rig = start(files=files, world=World())
    rig.clock.sleep(3600)
    rig.engine.flush()
    assert stored(tmp_path) == before


@pytest.fixture
def small_default(monkeypatch):
    """The default limit is two prompts."""
    for module in ("store.folder_limits", "tiers.disk_writer"):
        monkeypatch.setattr(f"kapitsa_jax.{module}.DEFAULT_SIZE", 2 * ONE_PROMPT)


def test_a_default_never_lowers_the_limit_that_a_folder_was_given(
    start, tmp_path, small_default, caplog
):
    default = Rig(TierOptions(cache_dir=tmp_path), namespace=b"another model")
    save(start(5 * ONE_PROMPT), *(tokens(seed, 1000) for seed in range(4))).engine.close()
    save(default, PROMPT).engine.close()
    Rig(TierOptions(cache_dir=tmp_path)).engine.close()
    assert (size(tmp_path), caplog.text) == (5 * ONE_PROMPT, "")
    start(3 * ONE_PROMPT)
    assert size(tmp_path) == 3 * ONE_PROMPT
    assert "Removed" in caplog.text and str(tmp_path) in caplog.text


def test_a_large_folder_that_records_no_limit_is_not_trimmed(start, tmp_path, small_default):
    save(start(), *(tokens(seed, 1000) for seed in range(4))).engine.close()
    os.truncate(tmp_path / "v1.lock", 37)  # As the first release left it.
    for _ in range(2):
        Rig(TierOptions(cache_dir=tmp_path)).engine.close()
        assert size(tmp_path) == 4 * ONE_PROMPT


def test_a_folder_that_the_first_release_goes_on_filling_is_not_trimmed(
    start, tmp_path, small_default
):
    lock = tmp_path / "v1.lock"
    Rig(TierOptions(cache_dir=tmp_path)).engine.close()
    record = lock.read_bytes()[37:]
    save(start(), *(tokens(seed, 1000) for seed in range(4))).engine.close()
    lock.write_bytes(lock.read_bytes()[:37] + record)  # That release writes only the stamp.
    Rig(TierOptions(cache_dir=tmp_path)).engine.close()
    assert size(tmp_path) == 4 * ONE_PROMPT


@pytest.mark.parametrize(("days", "kept"), [((0, 30, 60), 2), ((20, 25, 30), 0)])
def test_without_a_record_the_entries_show_the_age_that_it_was_given(start, tmp_path, days, kept):
    save(start(), *(tokens(seed, 1000) for seed in range(3))).engine.close()
    for entry, idle in zip(stored(tmp_path, "e"), days, strict=True):
        os.utime(entry, (0, time.time() - (idle + 1) * 86400))
    os.truncate(tmp_path / "v1.lock", 37)
    for _ in range(2):
        Rig(TierOptions(cache_dir=tmp_path)).engine.close()
        assert size(tmp_path) == kept * ONE_PROMPT


def test_a_default_never_shortens_the_age_that_a_folder_was_given(tmp_path):
    save(Rig(TierOptions(cache_dir=tmp_path, cache_max_days=90)), PROMPT).engine.close()
    os.utime(stored(tmp_path, "e")[0], (0, time.time() - 30 * 86400))
    Rig(TierOptions(cache_dir=tmp_path)).engine.close()
    assert size(tmp_path) == ONE_PROMPT
