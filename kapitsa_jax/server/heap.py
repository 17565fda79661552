"""Gives freed memory back to the system. glibc would keep what each thread's arena ever held."""

import asyncio
import ctypes

_TRIM_SECONDS = 10.0


async def keep_trimming() -> None:
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.
    while trim:
        await asyncio.sleep(_TRIM_SECONDS)
        await asyncio.to_thread(trim, ctypes.c_size_t(0))
