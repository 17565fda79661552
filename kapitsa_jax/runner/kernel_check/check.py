"""Decides which portable kernels a start may use: from earlier verdicts, or by trying them."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Mapping, Sequence

import tqdm

from kapitsa_jax.console import say
from kapitsa_jax.errors import StartupError
from kapitsa_jax.interface.options import ModelOptions
from kapitsa_jax.models.config import Config
from kapitsa_jax.models.loading.weight_files import WeightFiles
from kapitsa_jax.models.shards import divide
from kapitsa_jax.runner import compile_cache, cuda
from kapitsa_jax.runner.hardware import (
    Verdicts,
    peek_gpu,
    programs_folder,
    unclaimed_gpu_bytes,
    unusable_device,
)
from kapitsa_jax.runner.kernel_check.compare import COMPILING, RUNNING, compare
from kapitsa_jax.runner.kernel_check.trials import Trial, list_trials
from kapitsa_jax.runner.kernel_check.verdicts import VerdictFile
from kapitsa_jax.runner.kernel_check.worker import TaskError, Worker
from kapitsa_jax.runner.kernels import choose_kernels
from kapitsa_jax.runner.plan import choose_dtype, make_plan, plain_shapes, wants_fp8_cache
from kapitsa_jax.runner.system import describe_system
from pallas_kernels.backend import Backend, Kernels, Op

# Named, so that the worker fails rather than falls back to the CPU.
_ON_GPU = {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_SHORTAGE = re.compile(
    r"out.of.memory|MemoryError|bad_alloc|cannot allocate|no space left|too many open files"
    r"|temporarily unavailable|can't start new thread",
    re.IGNORECASE,
)
_NO_BACKEND = "Unable to initialize backend"
_PATH = re.compile(r"\S*[/\\]\S*")


def check_kernels(config: Config, options: ModelOptions, files: WeightFiles | None) -> Verdicts:
    """Empty unless portable kernels are chosen. Call it before the GPU's memory is claimed."""
    count, utilization = options.tensor_parallel, options.gpu_memory_utilization
    if (gpu := peek_gpu(count, utilization)) is None:
        return ()
    if choose_kernels(choose_dtype(options, gpu), options.kernels, gpu) is not Kernels.PORTABLE:
        return ()
    if (free := unclaimed_gpu_bytes(count, utilization)) is not None:
        make_plan(config, options, gpu, free, files)  # What does not fit is refused at once.
        cuda.release(count)  # A GPU in exclusive mode serves one process at a time.
    backend, params = Backend.portable(gpu.cores), plain_shapes(config, options, gpu, files)
    flags = {k: v for k, v in sorted(os.environ.items()) if k.startswith(("XLA_FLAGS", "MOSAIC_"))}
    system = describe_system() | flags | {"source": compile_cache.SOURCE_HASH}
    own = dataclasses.replace(divide(config, count), fp8_cache=wants_fp8_cache(options))
    trials = list_trials(own, params, backend)
    return find_verdicts(trials, backend, VerdictFile(programs_folder(), system), _ON_GPU)


def find_verdicts(
    trials: Sequence[Trial], backend: Backend, known: VerdictFile, environment: Mapping[str, str]
) -> Verdicts:
    """Runs the trials that have no verdict yet, and says which ops XLA takes."""
    failures: dict[Op, str] = {}

    def note(trial: Trial) -> None:
        if failure := known.get(trial.key):
            for op in trial.ops:
                failures.setdefault(op, failure)

    def is_open(trial: Trial) -> bool:
        return known.get(trial.key) is None and not failures.keys() >= set(trial.ops)

    for trial in trials:
        note(trial)
    if pending := list(filter(is_open, trials)):
        say("Comparing the portable kernels with XLA, once for this GPU, build and model.")
        with (
            contextlib.closing(Worker(environment)) as worker,
            tqdm.tqdm(pending, "Checking kernels", unit=" trials") as progress,
        ):
            for trial in filter(is_open, progress):
                known.put(trial.key, _judge(worker, trial, backend))
                note(trial)
    ops = dict.fromkeys(op for trial in trials for op in trial.ops)
    for op in filter(failures.__contains__, ops):
        say(f"XLA runs {op}, since its portable kernel {failures[op]}.")
    if failures and known.path:
        say(f"Please report this with `kapitsa verify`. To check again, delete {known.path}.")
    return tuple((op, failures.get(op, "")) for op in ops)


def _judge(worker: Worker, trial: Trial, backend: Backend) -> str:
    """Raises StartupError for a cause that may pass: it must not choose a kernel, nor so a bit."""
    try:
        failure = worker.run(functools.partial(compare, trial, backend))
    except TaskError as error:
        shortage = _SHORTAGE.search(error.output)
        if not shortage and _NO_BACKEND in error.output:
            raise unusable_device(error.reason) from error
        stalled = error.timed_out and error.stage == COMPILING  # As on a machine that swaps.
        if shortage or stalled or error.interrupted or error.stage not in (COMPILING, RUNNING):
            cause = error.reason + (f"; {shortage[0]}" if shortage else "")
            raise StartupError(
                f"The portable kernel of {trial.ops[0]} could not be checked ({cause}). "
                "Start again with the machine less busy and the GPU's memory free, or give "
                "--kernels=xla. If this process holds that memory, load the model once in a "
                "process of its own: the verdicts are kept."
            ) from error
        # Without paths, since `kapitsa verify` prints it for others to read.
        return f"{error.stage} in {trial.step.name} ({_PATH.sub('...', error.reason)[:200]})"
    if failure:
        worker.close()  # It may have written where it should not.
    return failure and f"{failure} in {trial.step.name}"
