import asyncio
import contextlib
import platform

import psutil
import pytest

from kapitsa_jax.server import heap


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_memory_freed_between_live_blocks_goes_back(monkeypatch):
    monkeypatch.setattr(heap, "_TRIM_SECONDS", 0.01)
    blocks = [b"a" * size for size in [64 << 10] * 1024]
    del blocks[::2]
    before = psutil.Process().memory_info().rss
    with contextlib.suppress(TimeoutError):
        asyncio.run(asyncio.wait_for(heap.keep_trimming(), 0.3))
    assert psutil.Process().memory_info().rss < before - (16 << 20)
