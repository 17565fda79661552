"""Runs the recipe's S3 server and router, from configs/, on free ports of loopback."""

import contextlib
import os
import socket
import subprocess

import numpy as np
import psutil

from kapitsa_jax.store.s3 import S3Bucket
from tests.chat.samples import ROOT
from tests.server.harness import wait_for

_SEAWEED_PORTS = [
    f"{p}.port{g}" for p in ("s3", "master", "volume", "filer") for g in ("", ".grpc")
]


def isolate_aws(monkeypatch, endpoint):
    """Dummy credentials, and no address but `endpoint` for any part of the client to call."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_METADATA_ENDPOINT"):
        monkeypatch.setenv(name, endpoint)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in taken]


class _Program:
    def __init__(self, command, log, env=None):
        self._log = log
        with log.open("w") as output:
            self.process = psutil.Popen(
                command, stdout=output, stderr=subprocess.STDOUT, env=os.environ | (env or {})
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.kill()
            self.process.wait()

    def listening(self):
        assert self.process.poll() is None, self._log.read_text()
        return {c.laddr for c in self.process.net_connections() if c.status == "LISTEN"}


class Seaweed(_Program):
    def __init__(self, folder, monkeypatch):
        ports = dict(zip(_SEAWEED_PORTS, free_ports(len(_SEAWEED_PORTS)), strict=True))
        isolate_aws(monkeypatch, f"http://127.0.0.1:{ports['s3.port']}")
        self.url = f"http://127.0.0.1:{ports['s3.port']}/kapitsa"
        flags = [f"-{name}={port}" for name, port in ports.items()]
        flags += [f"-{part}.localSocket={folder / part}.sock" for part in ("s3", "filer")]
        script = ROOT / "configs" / "seaweedfs.sh"
        super().__init__(["sh", script, folder / "s3", *flags], folder / "s3.log")

    def wait_ready(self):
        """It takes one write at once, and holds up the next until its volumes are there."""
        bucket, page = S3Bucket(self.url), np.zeros(1 << 16, np.uint8)

        def takes_writes():
            self.listening()
            with contextlib.suppress(OSError):
                for number in range(3):
                    bucket.put(f"ready/{number}", [page])
                return True
            return False

        wait_for(takes_writes)


class Router(_Program):
    def __init__(self, folder, replica_ports):
        self.port, self.metrics_port = free_ports(2)
        names = ["ROUTER", "ROUTER_METRICS", "REPLICA_1", "REPLICA_2"]
        ports = [self.port, self.metrics_port, *replica_ports]
        env = {f"KAPITSA_{n}": f"127.0.0.1:{port}" for n, port in zip(names, ports, strict=True)}
        command = ["haproxy", "-f", ROOT / "configs" / "haproxy.cfg"]
        super().__init__(command, folder / "router.log", env)
        self.url = f"http://127.0.0.1:{self.port}"
        wait_for(lambda: len(self.listening()) == 2)
