"""A named tenant keeps its cache when its key changes, until it is erased."""

import subprocess
import sys

from tests.chat.samples import ROOT
from tests.server.harness import Server


def cached(server, key, salt=""):
    body = {"prompt": list(range(480)), "max_tokens": 1, "cache_salt": salt}
    _, answer = server.send("/v1/completions", body, {"X-Api-Key": key})
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_rotated_key_keeps_its_cache_and_a_tenant_can_be_erased(tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("ada sk-old\nadam sk-adam\n")
    with Server(tmp_path, f"--api_key_file={keys}") as server:
        cached(server, "sk-old"), cached(server, "sk-old", "a/b"), cached(server, "sk-adam")
        keys.write_text("ada sk-new\nadam sk-adam\n")
        server.restart()
        assert cached(server, "sk-new") == cached(server, "sk-new", "a/b") == 448
        server.stop()
        before = len(list(server.cache.glob("*/*/*")))
        command = ["cache", "clear", "--tenant=ada", f"--cache_dir={server.cache}"]
        subprocess.run(
            [sys.executable, "-m", "kapitsa_jax.cli.main", *command], cwd=ROOT, check=True
        )
        assert len(list(server.cache.glob("*/*/*"))) == before // 3
        server.start()
        assert cached(server, "sk-new") == cached(server, "sk-new", "a/b") == 0
        assert cached(server, "sk-adam") == 448
