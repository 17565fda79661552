"""A grammar's life in the engine: masks that come late, errors, and every way to end."""

import functools
import random

import numpy as np
import pytest

from kapitsa_jax.engine.core import Engine
from kapitsa_jax.interface.options import TierOptions
from kapitsa_jax.interface.requests import Request
from tests.rig import Rig
from tests.simulation.world import World
from tests.standin import DRAFTING, Parity, StandIn, expected, tokens


class SlowConstraint:
    """Each mask is ready only when the test says so, and names the tokens that it follows."""

    def __init__(self):
        self.seen, self.mask, self.error, self.closed = [], None, None, False

    def advance(self, token):
        self.seen.append(token)
        self.mask = None

    def wait(self, seconds):
        pass

    def close(self):
        self.closed = True

    def release(self):
        self.mask = np.array([*[0xFFFFFFFF] * 32, len(self.seen)], np.uint32)


def test_a_row_waits_for_its_mask_and_nobody_waits_for_the_row():
    device, constraint = StandIn(), SlowConstraint()
    engine = Engine(device, b"", TierOptions())
    engine.use_grammars(lambda *_: constraint)
    slow, free = Request(0, tokens(0, 100), 6, grammar="slow"), Request(1, tokens(1, 70), 30)
    engine.submit(slow), engine.submit(free)
    replies = {0: [], 1: []}

    def settle():
        for _ in range(100):
            for output in engine.step():
                replies[output.request].append(output.token)

    settle()
    assert replies == {0: [], 1: expected(free)}
    for count in range(1, 7):
        assert engine.timeout() > 0  # It does not spin.
        if count == 4:
            engine.pause(0)
        constraint.release()
        settle()
        assert replies[0] == expected(slow)[:count]
    masks = [
        int(work.mask[-1])
        for kind, step in device.log
        for work in step
        if kind != "forward" and work.sample and work.mask is not None
    ]
    assert masks == list(range(6))
    assert constraint.seen == [token.id for token in replies[0][:-1]]
    assert constraint.closed


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("ending", ["error", "cancel", "close"])
def test_a_grammar_is_closed_however_its_request_ends(compiled, ending):
    engine, constraint = Engine(StandIn(), b"", TierOptions()), SlowConstraint()
    engine.use_grammars(lambda *_: constraint)
    engine.submit(Request(0, tokens(0, 100), 6, grammar="slow"))
    if compiled:
        constraint.release()
    assert len([output for _ in range(20) for output in engine.step()]) == compiled
    assert engine.busy and engine.stats.running == compiled  # Compiling takes no slot.
    if ending == "error":
        constraint.error = "too many states"
        [output] = engine.step()
        assert output.is_last and "too many states" in str(output.error)
    elif ending == "cancel":
        engine.cancel(0)
    else:
        engine.close()
    assert constraint.closed and not engine.busy and engine.step() == []


def timed_rig(mask_seconds, seed=0, **sizes):
    """A step takes the device 3 ms and the host 2.3, of which the sampler's launch is 0.3."""
    rig = Rig(world=World(seed), **{"lookahead": 3, "slots": 8} | sizes)
    launches = {"decode": 0.0023, "forward": 0.002, "sample": 0.0003}
    rig.device.launch_seconds = lambda kind: launches.get(kind, 0)
    rig.engine.use_grammars(functools.partial(Parity, clock=rig.clock, seconds=mask_seconds))
    return rig


def rates(grammar, others, mask_seconds):
    """Tokens a second of one reply, and of a neighbour meanwhile."""
    rig = timed_rig(lambda: mask_seconds, thorough=False)
    asked = [rig.submit(tokens(9, 10), 200, grammar=grammar)]
    asked += [rig.submit(tokens(i, 10), 2000) for i in range(others)]
    start = rig.clock.monotonic()
    rig.finish(asked[0])
    return [len(rig.outputs[asked[i].id]) / (rig.clock.monotonic() - start) for i in (0, -1)]


@pytest.mark.parametrize("others", [0, 7])
def test_a_mask_is_computed_while_its_step_runs(others):
    free, _ = rates(None, others, 0)
    assert min(rates("varying", others, 0.0005)) > 0.97 * free


@pytest.mark.parametrize("mask_seconds", [0.0015, 0.004, 0.02])
def test_slow_masks_hardly_slow_the_others(mask_seconds):
    assert rates("varying", 7, mask_seconds)[1] > 0.85 * rates(None, 7, 0)[1]


@pytest.mark.parametrize("salts", ["aaaa", "abcd"])
def test_late_masks_keep_no_newcomer_from_its_turn(salts):
    rng = random.Random(0)
    rig = timed_rig(lambda: rng.uniform(0.004, 0.006), slots=4, thorough=False)
    for seed, salt in enumerate(salts):
        rig.submit(tokens(seed, 10), 2000, grammar="varying", salt=salt)
    rig.until(lambda: rig.stats.tokens_generated > 400)
    start, newcomer = rig.clock.monotonic(), rig.submit(tokens(7, 10), 2, salt="z")
    rig.until(lambda: rig.outputs[newcomer.id] or rig.clock.monotonic() - start > 1)
    assert rig.outputs[newcomer.id] and not rig.stats.pauses


def test_a_lone_reply_with_slow_masks_still_drafts():
    rig = timed_rig(lambda: 0.003, thorough=False, **DRAFTING)
    rig.engine.drafts = None
    rig.finish(rig.submit(tokens(0, 10), 200, grammar="varying"))
    assert rig.stats.draft_cycles


def test_without_masks_a_step_is_not_split():
    rig = timed_rig(lambda: 0)
    free = rig.submit(tokens(0, 10), 40)
    rig.finish(rig.submit(tokens(1, 10), 10, grammar="even"), free)
    assert len(rig.launched("forward")) <= 10 and len(rig.launched("decode")) >= 29


@pytest.mark.parametrize("seed", range(40))
def test_late_masks_change_no_reply_whatever_comes_between(seed):
    rng = random.Random(seed)
    sizes = {"slots": rng.choice([2, 4]), "pages": rng.choice([12, 100]), "max_context": 512}
    rig = timed_rig(
        lambda: rng.choice([0, 0, 0.0005, 0.002, 0.03]), seed, **sizes, **rng.choice([{}, DRAFTING])
    )
    asked = {}
    for turn in range(60):
        if rng.random() < 0.2:
            fields = {"grammar": rng.choice([None, "varying", "varying"]), "salt": rng.choice("ab")}
            fields["stop_tokens"] = frozenset(range(rng.choice([0, 50])))
            each = rig.submit(tokens(turn, rng.randint(1, 200)), rng.randint(1, 70), **fields)
            asked[each.id] = each
        if asked and rng.random() < 0.3:
            rng.choice([rig.engine.pause, rig.engine.suspend])(rng.choice(list(asked)))
        if asked and rng.random() < 0.05:
            rig.engine.cancel(asked.pop(rng.choice(list(asked))).id)
        rig.engine.drafts = rng.choice([0, 0, 3, None])
        rig.step(rng.randint(1, 4))
    rig.finish(*asked.values())
    rig.step(3)
    assert rig.engine.timeout() is None
