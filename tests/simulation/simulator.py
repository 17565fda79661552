"""Drives real engines through faults, from a seed, while checkers watch.

python -m tests.simulation.simulator FIRST_SEED COUNT
"""

import collections
import contextlib
import dataclasses
import errno
import functools
import itertools
import logging
import math
import sys
from pathlib import Path
from unittest import mock

from kapitsa_jax.cache.keys import hash_prefix, root_key
from kapitsa_jax.engine.core import Engine
from kapitsa_jax.interface.options import TierOptions
from kapitsa_jax.interface.requests import Request, Sampling
from kapitsa_jax.tiers.manager import CacheManager
from tests.audit import audit
from tests.simulation.bucket import Bucket
from tests.simulation.world import Crash, Files, Volume, World
from tests.standin import DRAFTING, StandIn, expected, expected_scores, join, tokens

GIB = 1 << 30
PAGE_BYTES = 64
ACTIONS = 200


class Process:
    """An engine, with what it owes."""

    def __init__(self, simulation, namespace):
        self.simulation = simulation
        self.namespace = namespace
        self.owed = {}  # Request id: the request, and its outputs so far.
        self.engine = None
        self.idle_steps = 0  # In a row, with a request waiting and nothing that it may wait for.
        self.inside = False  # Whether a call into the engine is under way.
        world = simulation.world
        self.files = Files(simulation.volume, self._before)
        self.files.misbehave = simulation.chance["misbehave"]
        self.files.written = simulation.check_quota
        executor = functools.partial(world.executor, owner=self)
        self.device = StandIn(clock=world, executor=executor(4), **simulation.sizes)
        self.device.can_pin = lambda: not simulation.happens("no pin")
        with self.calling():
            self.engine = Engine(
                self.device,
                namespace,
                simulation.tiers,
                clock=world,
                files=self.files,
                executor=executor,
                bucket=lambda url: simulation.bucket,
            )
            self.engine.reading = simulation.reading
            self.engine.drafts = simulation.random.choice([None, 3, 15])

    @contextlib.contextmanager
    def calling(self):
        self.inside = True
        with contextlib.suppress(Crash):
            yield
        self.inside = False

    def kill(self):
        self.files.dead = True
        for threads in list(self.simulation.world.threads):
            if threads.owner is self:
                threads.shutdown()

    def step(self):
        with self.calling():
            for output in self.engine.step():
                self._check(output)
            audit(self.engine)
            assert self.engine.busy == bool(self.owed)
            assert self.engine.timeout() is not None or not self.owed, "it would sleep for ever"
            self._check_waiting()

    def _check_waiting(self):
        """An idle device may keep a request waiting for a lookup, but never for a write."""
        threads = [each for each in self.simulation.world.threads if each.owner is self]
        jobs = {job[2].__name__ for each in threads for job in each.next_jobs()}
        looking = jobs & {"is_current", "refresh", "maintain", "touch", "_search"}
        looking = looking or any(each in self.simulation.world.active for each in threads)
        stats = self.engine.stats
        idle = stats.waiting and not stats.running and not looking
        self.idle_steps = self.idle_steps + 1 if idle else 0
        assert self.idle_steps < 4, "a request waits for a write"
        self.simulation.seen["served beside a slow write"] += bool(
            stats.running and "write" in jobs
        )

    def _check(self, output):
        request, outputs = self.owed[output.request]
        outputs.append(output)
        assert (output.reuse is not None) == (len(outputs) == 1)
        if not output.finish:
            return
        del self.owed[output.request]
        reply = [output.token for output in outputs if output.token]
        assert reply == expected(request, self.device.capacity)
        assert outputs[0].scores == expected_scores(request)
        stopped = bool(reply) and reply[-1].id in request.stop_tokens
        assert output.finish == ("stop" if stopped else "length")
        reuse = outputs[0].reuse
        assert min(reuse.device, reuse.host, reuse.disk, reuse.remote) >= 0
        most = self.simulation.most_reusable(self.namespace, request)
        assert reuse.total <= reuse.explanation.matched <= most
        assert most or reuse.explanation.reason in ("complete", "new", "diverged")
        self.simulation.seen[reuse.explanation.reason] += 1

    def _before(self, call, path):
        """Before any call to the file system, anything else may happen."""
        simulation, world = self.simulation, self.simulation.world
        if call == "write":
            simulation.check_privacy(path.removesuffix(".tmp"))
        if simulation.happens("eio"):
            raise OSError(errno.EIO, "Input/output error", path)
        if call in ("write", "overwrite") and simulation.happens("enospc"):
            raise OSError(errno.ENOSPC, "No space left on device", path)
        if not world.active:
            return
        if simulation.happens("crash"):
            self.kill()
        elif len(world.active) < 3 and simulation.happens("interleave"):
            world.run_one()
            for process in simulation.processes:
                if not (process.inside or process.files.dead):
                    process.step()


class Simulation:
    def __init__(self, seed):
        self.world = World(seed)
        self.random = rng = self.world.random
        self.seen = collections.Counter()  # What happened, so that a test can tell that it did.
        self.sizes = self._sizes()
        self.quota = rng.choice([12, 40, 120, 4000]) * 8192
        self.volume = Volume(self.world, total=rng.choice([self.quota * 2, 1 << 40]))
        self.tiers = TierOptions(
            cache_dir=Path("/cache") if rng.random() < 0.9 else None,
            disk_cache_gib=self.quota / GIB,
            host_cache_gib=rng.choice([0, 10, 30, 200]) * PAGE_BYTES / GIB,
            cache_max_days=rng.choice([14, 30 / 86400]),
            disk_write_gb_per_day=rng.choice([None, 1e-3, 0]),
            shutdown_seconds=rng.choice([0.001, 20]),
            remote_cache=rng.choice([None, "s3://bucket"]),
        )
        self.reading = rng.choice(["measured", "always"])
        rates = {"eio": 0.01, "enospc": 0.05, "misbehave": 0.05, "crash": 0.003, "slow": 0.1}
        rates |= {"interleave": 0.1, "damage": 0.8, "power": 0.5, "slow disk": 0.9, "no pin": 0.05}
        rates |= {"refusal": 0.02, "outage": 0.5, "lag": 0.2, "spoil": 0.8, "expiry": 0.5}
        self.chance = {fault: rate * (rng.random() < 0.5) for fault, rate in rates.items()}
        self.world.delay = lambda _: rng.expovariate(3 if self.happens("slow") else 3000)
        self.world.lag = self._lag
        self.bucket = Bucket(self._before_bucket)
        self.bucket.named = self.check_privacy
        self.history = collections.defaultdict(list)  # Requests by namespace and salt.
        self.public = set()  # The keys of the blocks that some request allows to be stored.
        self.prompts = [tokens(seed, rng.randrange(1, 400))]
        self.ids = itertools.count()
        self.processes = []
        for namespace in rng.choice([[b"a"], [b"a", b"a"], [b"a", b"b"]]):
            self.processes.append(Process(self, namespace))

    def _sizes(self):
        rng = self.random
        pages = rng.choice([12, 20, 40, 100])
        return {
            "pages": pages,
            "page_bytes": PAGE_BYTES,
            "snapshot_pages": rng.choice([0, 1, 3, 3]),
            "slots": rng.choice([1, 2, 4, 8]),
            "max_context": min(pages, 16) * 64,
            "step_tokens": rng.choice([64, 192, 1024]),
            "lookahead": rng.choice([1, 3]),
            "least_mixed_rows": rng.choice([0, 1, 1, 2]),
            "step_spans": rng.choice([1, 4]),
            "step_checkpoints": rng.choice([1, 4]),
            "transfer_pages": rng.choice([1, 4, 16]),
            "shares_host_memory": rng.random() < 0.3,
            "token_seconds": rng.choice([1e-9, 25e-6, 1e-3]),
        } | rng.choice([{}, DRAFTING])

    def happens(self, fault):
        happens = self.chance[fault] and self.random.random() < self.chance[fault]
        self.seen[fault] += bool(happens)
        return happens

    def _lag(self, job):
        if job == "remote" and self.happens("lag"):
            return self.random.choice([0.01, 0.3, 10])
        return self.random.choice([2, 60]) if job == "write" and self.happens("slow disk") else 0

    def _before_bucket(self, call):
        assert self.world.active, "the step loop calls the bucket"
        if self.happens("refusal"):
            raise OSError(errno.EIO, "it answered with status 503")

    def counting_heads(self):
        """Notes how each restore from both ends comes to its end."""
        seen, join_ends, free = self.seen, CacheManager.join_ends, CacheManager.free

        def joining(cache, table):
            head, failed = table.head, table.load.failed
            seen["ends met"] += table.plan.base < head.depth < table.plan.depth
            seen["head was whole"] += head.is_whole
            seen["head reached a bad block"] += failed and not head.is_whole
            seen["head stood in for a snapshot"] += failed and head.is_whole
            join_ends(cache, table)

        def freeing(cache, table):
            seen["head interrupted"] += bool(table.head)
            free(cache, table)

        return mock.patch.multiple(CacheManager, join_ends=joining, free=freeing)

    def check_quota(self):
        assert self.volume.used() <= self.quota, "the quota does not hold"

    def check_privacy(self, name):
        if "/kv/" in name and any(key := bytes.fromhex(name[-64:])):  # Zeros probe the bucket.
            assert key in self.public, "a private block leaves the memory"

    def most_reusable(self, namespace, request):
        """Only the same namespace and salt may have given it anything."""
        best, prompt = 0, request.prompt[: (request.score_from or len(request.prompt)) - 1]
        for other in self.history[namespace, request.salt]:
            if other is not request:
                length = min(len(prompt), len(other.prompt))
                differs = prompt[:length] != other.prompt[:length]
                best = max(best, int(differs.argmax()) if differs.any() else length)
        return best

    def run(self):
        weights = {self._submit: 22, self._step: 50, self._wait: 8, self._cancel: 3}
        weights |= {self._pause: 5, self._drop: 4, self._flush: 2, self._restart: 2}
        weights |= {self._damage: 4, self._cut_power: 1, self._crowd_disk: 1, self._upset_bucket: 4}
        for action in self.random.choices(list(weights), list(weights.values()), k=ACTIONS):
            action(self.random.choice(self.processes))
            self._revive()
        self._wind_down()
        return self.seen

    def _request(self):
        rng, longest = self.random, self.sizes["max_context"] - 1
        base = rng.choice(self.prompts[-6:])
        kept = rng.choice([len(base), len(base), rng.randrange(len(base) + 1), 0])
        added = tokens(rng.getrandbits(32), rng.choice([0, -kept % 64, rng.randrange(300)]))
        prompt = join(base[:kept], added)[:longest] if kept + len(added) else base
        self.prompts.append(prompt)
        scoring = len(prompt) > 1 and rng.random() < 0.1
        max_tokens = rng.choice([0, 1, 1, 3, 8, 70 if rng.random() < 0.5 else 2])
        forced = ()
        if rng.random() < 0.15:
            max_tokens = min(rng.choice([1, 2, 17, 150]), longest + 1 - len(prompt))
            forced = tuple(tokens(rng.getrandbits(32), max_tokens).tolist())
        self.seen["forced"] += bool(forced)
        return Request(
            id=next(self.ids),
            prompt=prompt,
            max_tokens=max_tokens,
            forced=forced,
            sampling=Sampling(seed=rng.randrange(3)),
            stop_tokens=frozenset(range(rng.choice([0, 0, 200]))),
            salt=rng.choice(["", "", "", "", "other"]),
            group=rng.choice([None, -1]),
            stable_length=rng.choice([None, rng.randrange(len(prompt) + 1)]),
            hints=tuple(rng.randrange(len(prompt)) for _ in range(rng.randrange(2))),
            score_from=max(len(prompt) - rng.randrange(100), 1) if scoring else None,
            background=rng.random() < 0.1,
            memory_only=rng.random() < 0.1,
        )

    def _submit(self, process):
        request = self._request()
        self.history[process.namespace, request.salt].append(request)
        if not request.memory_only:
            root = root_key(process.namespace, request.salt)
            self.public.update(hash_prefix(root, request.prompt).keys)
        process.owed[request.id] = (request, [])
        process.engine.submit(request)

    def _step(self, process):
        for _ in range(self.random.randrange(1, 5)):
            if not process.files.dead:
                process.step()
                self.world.sleep(0.0003)

    def _wait(self, process):
        self.world.sleep(self.random.choice([0.1, 6, 20]))
        self.volume.sync()

    def _cancel(self, process):
        if process.owed:
            request_id = self.random.choice(list(process.owed))
            process.engine.cancel(request_id)
            del process.owed[request_id]

    def _pause(self, process):
        if process.owed:
            pause = self.random.choice([process.engine.pause, process.engine.suspend])
            pause(self.random.choice(list(process.owed)))

    def _blocking(self, process, call):
        """The engine polls as it blocks, so skip the time in which nothing can happen."""
        sleep, polls = self.world.sleep, itertools.count()

        def skip(seconds):
            if not self.world.active:
                assert next(polls) < 20_000, "a blocking call does not end"
                if process.files.dead:
                    raise Crash
                self.world.hasten()
            sleep(seconds)

        self.world.sleep = skip
        with process.calling():
            call()
        del self.world.sleep

    def _drop(self, process):
        for tier in self.random.choice([["device"], ["host"], ["device", "host"]]):
            self._blocking(process, functools.partial(process.engine.drop, tier))

    def _flush(self, process):
        self._blocking(process, process.engine.flush)

    def _restart(self, process):
        if self.random.random() < 0.7:
            self._blocking(process, process.engine.close)
        process.kill()

    def _damage(self, process):
        while self.happens("damage"):
            self.volume.damage()

    def _cut_power(self, process):
        if self.happens("power"):
            for each in self.processes:
                each.kill()
            self.volume.cut_power()

    def _crowd_disk(self, process):
        self.volume.foreign = self.random.choice([0, self.volume.total - self.quota // 2])

    def _upset_bucket(self, process):
        bucket = self.bucket
        down = self.random.choice([{"put"}, {"get"}, {"has", "get", "put"}])
        bucket.refused = down if self.happens("outage") else set()
        while self.happens("spoil"):
            bucket.spoil(self.random)
        if self.happens("expiry"):  # A lifecycle rule takes the oldest, which others build on.
            for name in list(bucket.objects)[: self.random.randrange(20)]:
                del bucket.objects[name]

    def _revive(self):
        for index, process in enumerate(self.processes):
            if process.files.dead:
                self._count(process)
                self.processes[index] = Process(self, process.namespace)

    def _count(self, process):
        self.seen.update(dataclasses.asdict(process.engine.stats))

    def _wind_down(self):
        """Every request ends, faults or no faults; then the folder holds nothing stray."""
        for turn in itertools.count():
            assert turn < 20_000, "a request does not end"
            busy = [process for process in self.processes if process.owed]
            if not busy:
                break
            busy[0].step()
            if not busy[0].files.dead and busy[0].engine.timeout():
                self.world.hasten()
            self.world.sleep(0.001)
            self._revive()
        for process in self.processes:
            self._count(process)
            self._blocking(process, process.engine.close)
            process.kill()
        unharmed = not any(self.chance[fault] for fault in ("damage", "power", "misbehave"))
        self.chance = dict.fromkeys(self.chance, 0.0)
        last = Process(self, b"a")
        assert self.volume.used() <= last.engine.stats.disk_bytes <= self.quota
        if unharmed:
            assert self.seen["damaged_files"] == 0, "a sound file was taken for damaged"
        assert not any(path.endswith(".tmp") for path in self.volume.files)


def simulate(seed):
    simulation = Simulation(seed)
    rng = simulation.random
    # Sizes that suit gigabytes are shrunk to suit prompts of a few blocks.
    stride = rng.choice([2, 4, 64])
    shrunk = {
        "kapitsa_jax.cache.placement.STRIDE": stride,
        "kapitsa_jax.tiers.saver.STRIDE": stride,
        "kapitsa_jax.tiers.saver._WRITE_BYTES": rng.choice([2, 5, 100]) * PAGE_BYTES,
        "kapitsa_jax.tiers.saver._UPLOAD_PAGES": rng.choice([2, 32]),
        "kapitsa_jax.tiers.remote._MAX_BLOCKS": rng.choice([10, 1000]),
        "kapitsa_jax.tiers.remote._TRUST_SECONDS": rng.choice([10, 3600]),
        "kapitsa_jax.tiers.loader._JOB_BYTES": rng.choice([1, 3]) * PAGE_BYTES,
        "kapitsa_jax.tiers.loader._READ_AHEAD_BYTES": rng.choice([1, 100]) * PAGE_BYTES,
    }
    if rng.random() < 0.8:  # Both ends are used even where that cannot pay.
        shrunk["kapitsa_jax.cache.both_ends._LEAST_SHARE"] = -math.inf
        shrunk["kapitsa_jax.cache.both_ends._LEAST_SECONDS"] = -math.inf
        shrunk["kapitsa_jax.cache.both_ends._MOST_IN_UPPER_TIERS"] = 1
    with contextlib.ExitStack() as stack:
        stack.enter_context(simulation.counting_heads())
        for name, value in shrunk.items():
            stack.enter_context(mock.patch(name, value))
        try:
            return simulation.run()
        except Exception as error:
            error.add_note(f"Replay it with: python -m tests.simulation.simulator {seed} 1")
            raise


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    first, count = map(int, sys.argv[1:])
    seen = collections.Counter()
    for seed in range(first, first + count):
        seen.update(simulate(seed))
    print(f"{count} seeds are clean: {dict(seen)}")
