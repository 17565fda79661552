"""Trials that fail as a process does. They import no JAX, so a worker starts in a moment."""

import dataclasses
import os
import signal
import sys
import threading
import types

_poisoned = False


@dataclasses.dataclass(frozen=True)
class Planted:
    key: str  # Its fault.
    stage: str = "does not run"

    step = types.SimpleNamespace(name="decode")

    @property
    def ops(self):
        return (f"op {self.key}",)


def compare(trial, backend, begin):
    global _poisoned
    begin(trial.stage, 0.01 if trial.key == "hang" else 600)
    if _poisoned:
        raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS, as in every call after a fault")
    _poisoned = not trial.key.startswith("sound")
    match trial.key:
        case "wrong":
            return "differs from XLA"
        case "raise":
            raise ValueError("no such instruction in /home/someone/kernel.py\nand much more")
        case "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        case "hang":
            threading.Event().wait()
        case "full":
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2 GiB")
        case "driver":
            raise RuntimeError("Unable to initialize backend 'cuda': no supported devices found")
        case "bad_alloc":
            print("terminate called after throwing std::bad_alloc", file=sys.stderr, flush=True)
            os.abort()
        case "killed":
            os.kill(os.getpid(), signal.SIGKILL)
    return ""
