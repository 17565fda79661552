"""Speculation on the stand-in device, whose cycles accept what a test tells them to."""

import pytest

from tests.rig import Rig, request
from tests.simulation.world import World
from tests.standin import DRAFTING, Parity, expected, tokens


def drafting_rig(right=None, drafts=None, **sizes):
    rig = Rig(world=World(0), **DRAFTING | {"lookahead": 3} | sizes)
    rig.engine.drafts = drafts
    if right is not None:
        rig.device.right_drafts = right
    return rig


def seconds_a_token(rig, sequences=1, length=1500):
    start = rig.clock.monotonic()
    rig.finish(*(rig.submit(tokens(i, 10), length) for i in range(sequences)))
    return (rig.clock.monotonic() - start) / length


@pytest.mark.parametrize("right", range(16))
def test_any_accepted_length_gives_the_plain_reply(right):
    rig = drafting_rig(lambda _: right, drafts=15, lookahead=1)
    rig.ask(tokens(0, 60), 200)
    assert rig.stats.tokens_generated == 200
    assert rig.stats.drafts_accepted / rig.stats.draft_cycles == pytest.approx(right, rel=0.1)


def test_a_stop_token_among_accepted_drafts_ends_the_reply():
    rig = drafting_rig(lambda _: 15, drafts=15)
    reply = expected(rig.submit(tokens(0, 60), 40))
    rig.ask(tokens(0, 60), 40, stop_tokens=frozenset([reply[6].id]))
    rig.until(lambda: not rig.engine.busy)
    assert rig.stats.tokens_generated == 40 + 7


def test_a_reply_runs_to_the_end_of_the_context():
    drafting_rig(lambda _: 15, drafts=15, max_context=128).ask(tokens(0, 100), 1000)


def test_the_next_cycle_is_launched_before_this_one_is_read():
    rig = drafting_rig(lambda _: 3, drafts=7, lookahead=1)
    rig.submit(tokens(0, 60), 200)
    rig.step(7)
    assert len(rig.launched("cycle")) == 5 and rig.stats.draft_cycles == 4


@pytest.mark.parametrize("neighbours", [0, 1])
def test_a_first_token_is_read_before_its_sequence_drafts(neighbours):
    rig = drafting_rig(lambda _: 3, drafts=3)
    others = [rig.submit(tokens(1, 10), 200) for _ in range(neighbours)]
    rig.step(5)
    asked = rig.submit(tokens(0, 128), 20)
    rig.until(lambda: rig.outputs[asked.id])
    assert all(len(runs) == neighbours for runs in rig.launched("cycle"))
    rig.finish(asked, *others)
    assert max(map(len, rig.launched("cycle"))) == neighbours + 1 and not rig.launched("decode")


@pytest.mark.parametrize(("seconds", "unread"), [(0.003, 3), (0.02, 1)])
def test_short_steps_are_queued_further_ahead(seconds, unread):
    rig = drafting_rig(lambda _: 0, drafts=1)
    rig.device.draft_seconds = seconds - 0.003
    rig.submit(tokens(0, 60), 200)
    rig.step(20)
    assert len(rig.launched("cycle")) - rig.stats.draft_cycles == unread


def test_drafts_pause_nobody():
    """Both replies end just short of a page that there is no room for."""
    rig = drafting_rig(lambda _: 3, 15, pages=5, snapshot_pages=0, max_context=256)
    asked = [request(tokens(i, 70), 100) for i in range(2)]
    stops = [frozenset([expected(each)[53].id]) for each in asked]
    rig.finish(*(rig.submit(tokens(i, 70), 100, stop_tokens=stops[i]) for i in range(2)))
    assert max(map(len, rig.launched("cycle"))) == 2 and rig.stats.tokens_generated == 108
    assert rig.stats.pauses == 0


@pytest.mark.parametrize("neighbours", [0, 2])
def test_a_grammar_gets_drafts_each_under_its_own_mask(neighbours):
    rig = drafting_rig(lambda _: 15, thorough=False)
    rig.engine.use_grammars(Parity)
    bound = rig.submit(tokens(9, 10), 600, grammar="varying")
    rig.finish(bound, *(rig.submit(tokens(i, 10), 1500) for i in range(neighbours)))
    masked = [run for runs in rig.launched("cycle") for run in runs if run.mask is not None]
    assert 600 / 7 < len(masked) < 600 / 4 and rig.stats.decode_steps < 400


def test_one_stall_does_not_end_the_trials():
    rig, stalls = drafting_rig(lambda slot: 15 * (slot.position > 300), thorough=False), [3.0]
    rig.device.launch_seconds = lambda kind: stalls.pop() if stalls and kind == "cycle" else 0
    assert 6000 * seconds_a_token(rig, length=6000) < 3 + 6000 * 0.003 / 2


@pytest.mark.parametrize("sequences", [1, 3, 8])
@pytest.mark.parametrize("draft_seconds", [0.0002, 0.002, 0.03])
def test_a_useless_drafter_costs_under_three_percent(sequences, draft_seconds):
    rig = drafting_rig(lambda _: 0, slots=8, thorough=False)
    rig.device.draft_seconds = draft_seconds
    plain = Rig(world=World(0), slots=8, thorough=False)
    assert seconds_a_token(rig, sequences) < 1.03 * seconds_a_token(plain, sequences)


@pytest.mark.parametrize("plain_launch", [0.002, 0.004])
def test_so_it_does_when_launches_are_slow_and_uneven(plain_launch):
    def timed(drafts):
        rig = drafting_rig(lambda _: 0, drafts, thorough=False)

        def launch_seconds(kind):
            switching = 0.004 * any(kind != earlier for earlier, _ in rig.device.log[-5:])
            usual = plain_launch * (1 if kind == "decode" else 2.5)
            return usual * rig.clock.random.uniform(0.7, 1.3) + switching

        rig.device.launch_seconds = launch_seconds
        return seconds_a_token(rig, length=3000)

    assert timed(None) < 1.03 * timed(0)


def test_a_good_drafter_gets_the_length_that_suits_the_load():
    for sequences, drafts in ((1, 15), (4, 7)):
        rig = drafting_rig(lambda _: 12, thorough=False)
        assert seconds_a_token(rig, sequences) < 0.003 / 4
        lengths = [runs[0].drafts for runs in rig.launched("cycle")]
        assert lengths.count(drafts) > 0.7 * len(lengths)


def test_drafting_follows_a_drafter_that_turns_right_and_wrong():
    rig = drafting_rig(lambda slot: 15 * (1000 < slot.position < 3000), thorough=False)
    assert 4000 * seconds_a_token(rig, length=4000) < 0.003 * 2000 * 1.25
    assert sum(kind == "cycle" for kind, _ in rig.device.log[-500:]) < 30
