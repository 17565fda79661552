"""The S3 client against a server of our own that misbehaves. tests/fleet has a real one."""

import http.server
import socket
import threading

import numpy as np
import pytest

from kapitsa_jax.errors import StartupError
from kapitsa_jax.store.s3 import S3Bucket
from tests.fleet.programs import isolate_aws

SECRET = "secret-session-token"


class _Quoting(http.server.BaseHTTPRequestHandler):
    """Answers with the status that ends the path, and quotes the request, as S3's errors do."""

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.paths.append(self.path)
        body = str(self.headers).encode()
        self.send_response(int(self.path[-3:]))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), _Quoting) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        isolate_aws(monkeypatch, server.url)
        monkeypatch.setenv("AWS_SESSION_TOKEN", SECRET)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "cause"),
    [(400, "status 400"), (403, "denied"), (404, "bucket does not exist"), (503, "status 503")],
)
def test_an_error_names_its_cause_and_quotes_no_credentials(server, status, cause):
    with pytest.raises(OSError, match=cause) as caught:
        S3Bucket(f"{server.url}/bucket").put(str(status), [np.zeros(8, np.uint8)])
    assert SECRET not in repr(caught.value) and caught.value.__suppress_context__


def test_an_s3_url_takes_its_endpoint_from_the_environment(server):
    with pytest.raises(FileNotFoundError):
        S3Bucket("s3://bucket/some/prefix/").get("404", 100)
    assert server.paths == ["/bucket/some/prefix/404"]


def test_an_endpoint_in_the_url_wins_over_the_environments(server, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match="cannot be reached"):
            S3Bucket(f"http://127.0.0.1:{closed.getsockname()[1]}/bucket").has(["a", "b"])
    assert server.paths == []


@pytest.mark.parametrize(
    "url",
    ["bucket", "s3://", "{}", "{}/bucket/../up", "{}/bucket?key=hush", "s3://ada:hush@bucket"],
)
def test_a_bad_url_is_refused_and_not_shown(server, url):
    with pytest.raises(StartupError, match="must be s3://") as caught:
        S3Bucket(url.format(server.url))
    assert "hush" not in str(caught.value)


def test_without_credentials_the_metadata_service_is_not_asked_if_it_is_disabled(
    server, monkeypatch
):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StartupError, match="needs AWS_ACCESS_KEY_ID"):
        S3Bucket("s3://bucket")
    assert server.paths == []
