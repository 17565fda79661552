"""The settings of Python's interpreter that a step loop needs. They hold for the whole process."""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator

# A step often lets go of the interpreter, and may wait this long to get it back from a copy.
_SWITCH_SECONDS = 0.0002
# More than the steps in flight hold, or they alone would bring on collections of the whole cache.
_YOUNG_OBJECTS = 10_000
_NEVER = 2**31 - 1

_lock = threading.Lock()
_steppers = 0
_undo = contextlib.ExitStack()


def dedicate_process() -> None:
    """Sets them for good, in a process that exists to run an engine that has just started."""
    gc.collect()
    gc.freeze()  # Otherwise a collection over start-up's objects would stall a step.
    gc.set_threshold(_YOUNG_OBJECTS)
    sys.setswitchinterval(_SWITCH_SECONDS)


@contextlib.contextmanager
def stepping() -> Iterator[None]:
    """Sets them for a while, in a caller's process. The last thread to leave puts them back.

    Full collections are put off. Freezing will not do: `gc.unfreeze` undoes the caller's own too.
    """
    global _steppers
    with _lock:
        if not _steppers:
            interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
            _undo.callback(_set_interval, interval)
            _undo.callback(gc.set_threshold, *thresholds)
            _set_interval(min(interval, _SWITCH_SECONDS))
            gc.set_threshold(*thresholds[:2], _NEVER)
        _steppers += 1
    try:
        yield
    finally:
        with _lock:
            _steppers -= 1
            if not _steppers:
                _undo.close()


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _set_interval(seconds: float) -> None:
    # Python truncates to microseconds, so a value that it gave could come back one lower.
    sys.setswitchinterval(seconds + 5e-7)
