"""Tries the promise on this device: one prompt whole, split, batched, mixed and speculated."""

import dataclasses
import itertools

import numpy as np

from kapitsa_jax.interface.device import DraftRun, ImageInputs, Row, Span, Step
from kapitsa_jax.interface.images import Image, rotary_positions
from kapitsa_jax.interface.requests import MAX_TOP_LOGPROBS, Sampling, Token
from kapitsa_jax.models.fingerprint import fingerprint
from kapitsa_jax.runner.runner import Runner
from pallas_kernels import GRID, gdn_log

_SAMPLING = Sampling(temperature=1.0, top_p=0.9, top_logprobs=MAX_TOP_LOGPROBS)
_LENGTH = GRID + 7
_DRAFTS = 3
# Plain steps before a cycle, which then has a recurrence write its matrix sooner than they would.
_LEAD = gdn_log.CAPACITY - _DRAFTS + 1


@dataclasses.dataclass(frozen=True)
class Probe:
    bits: str
    invariant: bool


def run_probe(runner: Runner) -> Probe:
    plan = runner.plan
    prompt = ((np.arange(_LENGTH) * 7919 + 13) % runner.capacity.vocab_size).astype(np.int32)
    for slot in (0, 1):
        runner.assign(slot, _SAMPLING, prompt, prompt[:0])
    whole = Span(slot=0, start=0, tokens=prompt, pages=[0, 1], sample=True)
    head = Span(slot=0, start=0, tokens=prompt[:GRID], pages=[0])
    tail = dataclasses.replace(whole, start=GRID, tokens=prompt[GRID:])
    other = Span(slot=1, start=0, tokens=prompt[3:8], pages=[0], sample=True)
    row, other_row = Row(0, _LENGTH, [0, 1]), Row(1, 5, [0])
    # In the batch it takes the far end of the pool, where an address would overflow first.
    far = [runner.capacity.pages - 1, runner.capacity.pages - 2]
    far_whole, far_row = dataclasses.replace(whole, pages=far), dataclasses.replace(row, pages=far)

    def answer(steps: list[list[Span]], rows: list[Row], size: int = 0) -> list[Token | None]:
        padded = [
            sizes[min(size, len(sizes) - 1)] for sizes in (plan.prefill_rows, plan.decode_rows)
        ]
        launched = [runner.prefill(spans, padded[0]) for spans in steps]
        last = (launched[-1], runner.decode(rows, padded[1]))
        return [step.results()[-1].token for step in last]

    answers = [answer([[whole]], [row]), answer([[head], [tail]], [row])]
    for size in range(max(len(plan.prefill_rows), len(plan.decode_rows))):
        answers.append(answer([[other, far_whole]], [other_row, far_row], size))
    for size in plan.mixed_rows:  # As the span of one mixed step, and the row of the next.
        runner.prefill([other])
        first = runner.mixed([far_whole], [other_row], size).results()[0].token
        answers.append([first, runner.mixed([other], [far_row], size).results()[1].token])
    speculates = _speculates_alike(runner, whole)
    seen = fingerprint(_with_image(runner, whole))
    runner.assign(0, Sampling(), prompt, prompt[:0])
    speculates &= _speculates_alike(runner, whole)
    for size in plan.decode_rows:  # A program's first launch is slow; the others have had theirs.
        runner.decode([row], size).results()
    bits = [fingerprint(answer) for answer in answers]
    return Probe(bits[0] + seen, invariant=speculates and len(set(bits)) == 1)


def _speculates_alike(runner: Runner, span: Span) -> bool:
    """A cycle of each size whose last draft is wrong, then a plain step, against plain steps."""
    plan, drafts = runner.plan, min(runner.capacity.most_drafts, _DRAFTS)
    if not drafts:
        return True
    start = _LENGTH + _LEAD

    def decode(positions: range) -> list[Step]:
        return [runner.decode([Row(0, position, span.pages)]) for position in positions]

    steps = [runner.prefill([span]), *decode(range(_LENGTH, start + drafts + 1))]
    plain = [token for step in steps if (token := step.results()[0].token)]
    history = np.array([*span.tokens, *(token.id for token in plain[:-1])], np.int32)
    history[-1] = not history[-1]
    alike, runs = True, [DraftRun(0, drafts, span.pages)]
    for sequences, rows in itertools.zip_longest(
        plan.cycle_sequences, plan.cycle_rows, fillvalue=0
    ):
        steps = [runner.prefill([span]), *decode(range(_LENGTH, start))]
        runner.sync_drafter(0, history[:start], span.pages, 0)
        runner.draft(runs, sequences)
        runner.set_history(0, history, start)
        steps += [runner.verify(runs, rows), *decode(range(start + drafts, start + drafts + 1))]
        results = [step.results()[0] for step in steps]
        alike &= fingerprint(
            [t for result in results for t in (result.token, *result.more)]
        ) == fingerprint(plain)
    return alike


def _with_image(runner: Runner, span: Span) -> Token | None:
    """An image is always encoded in the same way, so this only adds the tower's bits."""
    if (tower := runner.plan.config.tower) is None:
        return None
    shape, rows = (2, 3, tower.cell, tower.cell, 3), np.arange(6, dtype=np.int32)
    cells = np.resize(np.arange(251, dtype=np.uint8), shape)
    encoding = runner.encode(cells, rows)
    while not encoding.done:
        encoding.advance(runner.capacity.step_tokens)
    rotary = rotary_positions([Image.of(cells, 0)], 0, _LENGTH)
    image_inputs = ImageInputs(
        np.pad(rows, (0, _LENGTH - len(rows)), constant_values=-1), rotary, 0
    )
    return runner.prefill([dataclasses.replace(span, image_inputs=image_inputs)]).results()[0].token
