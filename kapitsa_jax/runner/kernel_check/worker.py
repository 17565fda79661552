"""Runs tasks in another process, which may crash or hang. It imports only what a task needs."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any

from kapitsa_jax.children import child_environment

# A task calls it as it begins each stage, with the stage's name and the seconds that it may take.
type Begin = Callable[[str, float], None]

_START_SECONDS, _EXIT_SECONDS = 300, 60
# Any other signal came from outside, as when the system is out of memory.
_FAULTS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


@dataclasses.dataclass
class TaskError(Exception):
    stage: str
    reason: str  # One line.
    output: str = ""  # The whole error, or the end of what the process printed.
    interrupted: bool = False  # By something other than the task.
    timed_out: bool = False


class Worker:
    """After a task has failed, the next gets a new process: a CUDA fault poisons the old one."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = {**child_environment(), **environment}
        self._process: subprocess.Popen[bytes] | None = None
        self._resources = contextlib.ExitStack()

    def run[T](self, task: Callable[[Begin], T]) -> T:
        """`task` and its result are pickled. Raises TaskError."""
        process = self._process or self._start()
        stage, seconds = "starting", float(_START_SECONDS)
        try:
            self._connection.send(task)
            while self._connection.poll(seconds):
                match self._connection.recv():
                    case "begin", stage, seconds:
                        pass
                    case "result", result:
                        return result
                    case "raised", text:
                        raise TaskError(stage, text.partition("\n")[0], text)
            raise TaskError(stage, f"no answer in {seconds:g} seconds", timed_out=True)
        except (EOFError, ConnectionError):
            raise self._describe_exit(process, stage) from None
        finally:
            if sys.exception():
                self.close()

    def close(self) -> None:
        process, self._process = self._process, None
        with self._resources:
            if process:
                process.kill()
                # Its memory is free once it has gone. A stuck driver may never let it go.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_EXIT_SECONDS)

    def _start(self) -> subprocess.Popen[bytes]:
        ours, theirs = Pipe()
        self._connection = self._resources.enter_context(ours)
        self._output = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with theirs:
            # Not `multiprocessing.Process`, which would import the caller's main module again.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=self._environment,
            )
        assert self._process.stdin
        self._resources.enter_context(self._process.stdin)
        return self._process

    def _describe_exit(self, process: subprocess.Popen[bytes], stage: str) -> TaskError:
        status = process.wait()
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 4096))
        output = self._output.read().decode(errors="replace")
        if status >= 0:
            return TaskError(stage, f"the process ended with status {status}", output)
        reason = f"the process ended on {signal.Signals(-status).name}"
        return TaskError(stage, reason, output, interrupted=-status not in _FAULTS)


def serve(descriptor: int) -> None:
    def leave_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    connection: Any = Connection(descriptor)
    while True:
        try:
            task = connection.recv()
            connection.send(("result", task(lambda *stage: connection.send(("begin", *stage)))))
        except Exception as error:
            connection.send(("raised", f"{type(error).__name__}: {error}"))
