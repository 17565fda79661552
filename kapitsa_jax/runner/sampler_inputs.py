"""Each slot's sampling settings, on the host, and from them the inputs of a step's sampler."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from kapitsa_jax.interface.device import DraftRun
from kapitsa_jax.interface.requests import Sampling
from kapitsa_jax.models import shards
from kapitsa_jax.runner import programs, sampler
from kapitsa_jax.runner.plan import RunnerPlan
from kapitsa_jax.runner.readback import Pending
from pallas_kernels.sampling_settings import Field

_DEFAULT_SETTINGS = sampler.encode(Sampling())


@dataclasses.dataclass(frozen=True)
class SampleRow:
    slot: int
    position: int  # Above 0. It only keys the noise, so any will do for a forced token.
    forced: int = -1
    mask: Any = None


class SamplerInputs:
    def __init__(self, plan: RunnerPlan, keys: Collection[Any]) -> None:
        """`keys` are those of all programs."""
        self.top_logprobs = [0] * plan.slots
        self._plan = plan
        self._settings = np.tile(_DEFAULT_SETTINGS, (plan.slots, 1))
        self._has_lean = True in sampler.variants(plan.config.vocab_size, plan.backend)
        samplers = (key for key in keys if programs.name_of(key) in programs.SAMPLERS)
        kinds = {key: (key[1], programs.is_replayed(plan, key)) for key in samplers}
        masks = {kind: self._lasting_mask(*kind) for kind in set(kinds.values())}
        self._all_allowed = {key: masks[kind] for key, kind in kinds.items()}

    def assign(self, slot: int, sampling: Sampling) -> None:
        self.top_logprobs[slot] = sampling.top_logprobs
        self._settings[slot] = sampler.encode(sampling)

    def for_rows(
        self, name: str, rows: int, wanted: Mapping[int, SampleRow]
    ) -> tuple[Any, np.ndarray, Any]:
        """The key of the program of that name that serves these rows, its settings and its mask."""
        index = list(wanted)
        settings = np.tile(_DEFAULT_SETTINGS, (rows, 1))
        settings[index] = self._settings[[sample.slot for sample in wanted.values()]]
        settings[index, : Field.ADJUSTED] = [
            (p.slot if p.forced < 0 else -1, p.position, p.forced) for p in wanted.values()
        ]
        key = name, rows, self._has_lean and sampler.is_lean(settings)
        masks = {i: sample.mask for i, sample in wanted.items() if sample.mask is not None}
        whole = self._blank_mask(rows) if masks else self._all_allowed[key]
        for i, mask in masks.items():
            whole[i] = mask
        return key, settings, whole

    def _lasting_mask(self, rows: int, replayed: bool) -> Any:
        """One that allows all, and that need not be copied to the device at every step."""
        mask = self._blank_mask(rows)
        mask.flags.writeable = False
        return mask if replayed else shards.everywhere(mask, self._plan.backend.shards)

    def _blank_mask(self, rows: int) -> np.ndarray:
        return np.full(programs.mask_shape(self._plan, rows).shape, 0xFFFFFFFF, np.uint32)


def cycle_rows(runs: Sequence[DraftRun], drafts: Pending | None) -> dict[int, SampleRow]:
    """By row. A row whose mask is not known is left out. `drafts` are needed only for masks."""
    started = [
        run.draft_masks(drafts.wait()[run.slot, : run.drafts].tolist())
        if drafts and run.draft_masks
        else None
        for run in runs
    ]
    samples: dict[int, SampleRow] = {}
    first = 0
    for run, result in zip(runs, started, strict=True):
        rows = [SampleRow(run.slot, 1, mask=run.mask)]
        rows += [SampleRow(run.slot, 1, mask=m) for m in result()] if result else rows * run.drafts
        samples.update(enumerate(rows, first))
        first += run.drafts + 1
    return samples
