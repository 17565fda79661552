"""A device whose sampled tokens follow a script, around one that does the rest of the work."""

import dataclasses
import json
import time
import types

import numpy as np

from kapitsa_jax.interface.requests import Token


@dataclasses.dataclass
class _Reply:
    rest: list | None  # None leaves the picks to the device.
    seed: int
    prompt: list | None  # Kept only for the journal.
    start: int | None = None
    last: int | None = None


class _Step:
    def __init__(self, step, picks):
        self._step, self._picks = step, picks
        self.ready = step.ready

    def results(self):
        return [
            result
            if id is None
            else dataclasses.replace(result, token=Token(id, result.token.logprob))
            for result, id in zip(self._step.results(), self._picks, strict=True)
        ]


class Scripted:
    """The script is a JSON file, read as each sequence starts.

    `replies` maps a cue to a reply's text or ids, and the cue that comes last in the prompt wins.
    Where a mask forbids the script's token, or the script has run out, an allowed one is drawn.
    `thought` goes before a reply if the prompt opens the reasoning.
    `pause` slows each step. If `journal.jsonl` is beside the script, it gets each prompt that is
    answered, with the position at which the device began to compute it.
    """

    def __init__(self, device, model, path):
        self._device, self._model, self._path = device, model, path
        self._journal = path.with_name("journal.jsonl")
        self._replies = {}
        self._pause = 0

    def __getattr__(self, name):
        return getattr(self._device, name)

    def assign(self, slot, sampling, prompt, generated):
        script = json.loads(self._path.read_text())
        self._pause = script["pause"]
        rest = None
        if replies := script["replies"]:
            text = self._model.tokenizer.decode(prompt.tolist())
            reply = replies[max(replies, key=lambda cue: text.rfind(cue) if cue else -0.5)]
            if script["thought"] and text.rstrip().endswith("<think>"):
                reply = script["thought"] + reply
            ids = self._model.tokenizer.encode(reply).tolist() if isinstance(reply, str) else reply
            rest = [*ids, min(self._model.stop_tokens)][len(generated) :]
        seed = sampling.seed % 2**32 + sampling.choice + len(generated)
        self._replies[slot] = _Reply(
            rest, seed, prompt.tolist() if self._journal.exists() else None
        )
        self._device.assign(slot, sampling, prompt, generated)

    def prefill(self, spans):
        time.sleep(self._pause)
        for span in spans:
            self._note(span)
        return _Step(self._device.prefill(spans), [self._pick(span) for span in spans])

    def decode(self, rows):
        return _Step(self._device.decode(self._fed(rows)), [self._pick(row) for row in rows])

    def forward(self, rows):
        forward = self._device.forward(self._fed(rows))

        def sample(masks):
            picks = [self._pick(dataclasses.replace(rows[i], mask=masks[i])) for i in masks]
            return _Step(forward.sample(masks), picks)

        return types.SimpleNamespace(sample=sample)

    def _fed(self, rows):
        time.sleep(self._pause)
        return [
            dataclasses.replace(row, token=self._replies[row.slot].last)
            if row.token is None
            else row
            for row in rows
        ]

    def _note(self, span):
        reply = self._replies[span.slot]
        reply.start = span.start if reply.start is None else reply.start
        if span.sample and reply.prompt:
            with self._journal.open("a") as journal:
                print(json.dumps([reply.prompt, reply.start]), file=journal)

    def _pick(self, work):
        if not work.sample:
            return None
        reply, mask = self._replies[work.slot], work.mask
        reply.last = reply.rest.pop(0) if reply.rest else None
        reply.seed += 1
        if mask is not None:
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
            if reply.last not in allowed:
                reply.last = int(np.random.default_rng(reply.seed).choice(allowed))
        return reply.last
