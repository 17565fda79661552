"""Starts the engine's process. That imports JAX while the server loads its code and tokenizer."""

import contextlib
import resource
import signal
import socket
import subprocess
import sys
from typing import Self

from kapitsa_jax.children import child_environment


class EngineProcess:
    """It waits to be told what to open. Unless it has been taken, leaving its context kills it."""

    def __init__(self, *modules: str) -> None:
        """It imports `modules` first."""
        _raise_file_limit()
        self._taken = False
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = _spawn(theirs, modules)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def discard(self) -> None:
        """Kills it, unless it has been taken."""
        if not self._taken:
            self._process.kill()
            self._process.wait()
            self._socket.close()

    def take(self) -> tuple[socket.socket, subprocess.Popen[bytes]]:
        """From now on it ends when the socket closes, and saves its cache first."""
        self._taken = True
        return self._socket, self._process


def _raise_file_limit() -> None:
    """For both processes. The usual 1,024 are less than a queue."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS reports no limit, and refuses that.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _spawn(connection: socket.socket, modules: tuple[str, ...]) -> subprocess.Popen[bytes]:
    imports = "".join(f"import {module}; " for module in modules)
    # Imports leave hardly any garbage, and searching for it would take a quarter of their time.
    imports = f"import gc; gc.disable(); {imports}gc.freeze(); gc.enable(); "
    code = f"{imports}from kapitsa_jax.server.worker import main; main()"
    # Ctrl-C and service managers signal both processes. The engine inherits these signals blocked,
    # so that it stops only when the server says so, or is gone, and always saves its cache first.
    previous = signal.pthread_sigmask(
        signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    )
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", code, str(connection.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[connection.fileno()],
            env=child_environment(),
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
