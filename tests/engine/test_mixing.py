"""Replies that decode inside prefill steps."""

import numpy as np
import pytest

from kapitsa_jax.interface.device import Row
from tests.rig import Rig
from tests.simulation.world import World
from tests.standin import DRAFTING, Parity, tokens


def talking(count, length=400, **sizes):
    """An engine that mixes from two rows on, in which so many replies are under way."""
    rig = Rig(world=World(), slots=8, least_mixed_rows=2, **sizes)
    talkers = [rig.submit(tokens(seed, 20), length) for seed in range(count)]
    rig.step(5)
    return rig, talkers


def kinds_during(rig, request):
    """The steps that are launched until its first token is read."""
    before = len(rig.device.log)
    rig.until(lambda: rig.outputs[request.id])
    return [kind for kind, _ in rig.device.log[before:]]


def riders(rig):
    return [sum(isinstance(item, Row) for item in step) for step in rig.launched("mixed")]


def test_replies_ride_in_every_step_of_a_prompt():
    rig, talkers = talking(3)
    long = rig.submit(tokens(9, 1500), 3)
    assert kinds_during(rig, long)[:3] == ["mixed"] * 3
    rig.finish(long, *talkers)
    assert riders(rig) == [3, 3, 3] and rig.stats.mixed_steps == 3


def test_too_few_replies_keep_their_own_steps():
    rig, talkers = talking(1)
    long = rig.submit(tokens(9, 1500), 3)
    assert kinds_during(rig, long)[:4] == ["prefill", "decode"] * 2
    rig.finish(long, *talkers)


@pytest.mark.parametrize("fields", [{"grammar": "varying"}, {"forced": (5,) * 300}], ids=min)
def test_a_reply_that_cannot_ride_is_not_starved(fields):
    rig, talkers = talking(2)
    rig.engine.use_grammars(Parity)
    other = rig.submit(tokens(8, 20), 300, **fields)
    rig.until(lambda: len(rig.outputs[other.id]) > 2)
    long, before = rig.submit(tokens(9, 4096), 1), len(rig.outputs[other.id])
    assert kinds_during(rig, long).count("mixed") == 8
    assert len(rig.outputs[other.id]) - before >= 6
    rig.finish(long, other, *talkers)


def test_replies_go_from_cycles_to_mixed_steps_and_back():
    rig, talkers = talking(2, **DRAFTING)
    for seed, drafts in enumerate([3, 0, 3, 0], 10):
        rig.engine.drafts = drafts
        rig.step()
        kinds = kinds_during(rig, rig.submit(tokens(seed, 2400), 1))
        assert ("cycle" if drafts else "mixed") in kinds
    rig.finish(*talkers)


def test_a_mixed_step_is_as_short_as_a_prefill_beside_replies():
    rig, talkers = talking(2, step_tokens=4096, token_seconds=1e-4)
    long, times = rig.submit(tokens(9, 12000), 1), []
    while not rig.outputs[long.id]:
        before = len(rig.outputs[talkers[0].id])
        rig.step()
        times += [rig.clock.now] * (len(rig.outputs[talkers[0].id]) - before)
    assert max(np.diff(times)) < 0.1 and times[-1] - times[0] < 1.1 * 12000 * 1e-4


def test_mixed_steps_leave_the_rates_of_prefill_and_decode_alone():
    rig, _ = talking(3)
    rates = rig.engine._cache.rates
    for seed in range(10, 30):
        rig.ask(tokens(seed, 64), 1)
    assert rig.stats.mixed_steps == 20
    assert rates.token_seconds(0) == pytest.approx(25e-6)
    assert rates.decode.seconds(1) == pytest.approx(0.003)
    assert rates.token_seconds(0, mixed=True) > 2 * 25e-6


@pytest.mark.parametrize(("every", "prompts_a_step", "most_wait"), [(3, 2, 8), (12, 1, 0)])
def test_a_prompt_waits_for_another_only_where_they_come_often(every, prompts_a_step, most_wait):
    rig, _ = talking(2, length=2000)
    arrivals = {}
    for seed in range(10, 110):
        arrivals[seed] = len(rig.device.log)
        rig.submit(np.full(64, seed, np.int32), 1)
        rig.step(every)
    steps = [
        [index - arrivals[item.tokens[0]] for item in items if not isinstance(item, Row)]
        for index, (kind, items) in enumerate(rig.device.log)
        if kind == "mixed"
    ]
    assert {len(waits) for waits in steps[-20:]} == {prompts_a_step}
    rig.until(lambda: rig.stats.running == 2 and not rig.stats.waiting)
    lone = rig.submit(tokens(0, 64), 1)
    assert kinds_during(rig, lone).index("mixed") == most_wait


def test_a_prompt_that_has_begun_waits_for_no_other():
    rig, _ = talking(2, length=2000)
    rig.submit(tokens(8, 20), 2000, forced=(5,) * 2000)  # Its own steps come between the mixed.
    for seed in range(10, 70):
        rig.submit(tokens(seed, 64), 1)
        rig.step(3)
    rig.until(lambda: rig.stats.running == 3 and not rig.stats.waiting)
    kinds = kinds_during(rig, rig.submit(tokens(9, 576), 1))
    first, second = (index for index, kind in enumerate(kinds) if kind == "mixed")
    assert second - first == 2
