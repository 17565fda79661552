"""A `Bucket` in S3-compatible storage.

obstore signs and moves bytes outside the interpreter's lock, which the step loop needs.
"""

import contextlib
import datetime
import errno
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from kapitsa_jax.errors import StartupError
from kapitsa_jax.store.files import Buffer

_URL = re.compile(
    r"(?:s3:/|(?P<endpoint>https?://(?:[\w.-]+|\[[\da-f:]+\])(?::\d{1,5})?))"
    r"/(?P<bucket>\w[\w.-]*)(?P<prefix>(?:/[\w=-][\w.=-]*)*)/?",
    re.ASCII | re.IGNORECASE,
)
# With none of these sets of variables, the client asks the machine's metadata service.
_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_TIMEOUT = datetime.timedelta(seconds=10)
_RETRY_WITHIN = datetime.timedelta(seconds=2)  # So a dropped connection is retried, and no stall.
_THREADS = 64


class S3Bucket:
    def __init__(self, url: str) -> None:
        """Checks the URL and the environment, and contacts nothing. Raises StartupError."""
        parts = _URL.fullmatch(url)
        if parts is None:  # It may hold a secret, so it is not shown.
            raise StartupError(
                "--remote_cache must be s3://BUCKET/PREFIX or http(s)://HOST:PORT/BUCKET/PREFIX. "
                "Credentials go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        try:
            from obstore import exceptions, store
        except ImportError:
            raise StartupError("--remote_cache needs the extra: kapitsa-jax[s3].") from None
        endpoint = parts["endpoint"] or next(filter(None, map(os.environ.get, _ENDPOINTS)), "")
        _check_credentials(elsewhere=bool(parts["endpoint"]))
        config: Any = {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint} if endpoint else {}
        self._errors = exceptions
        try:
            self._store = store.S3Store(
                parts["bucket"],
                prefix=parts["prefix"].strip("/") or None,
                config=config,
                client_options={
                    "allow_http": endpoint.lower().startswith("http:"),
                    "timeout": _TIMEOUT,
                },
                retry_config={"max_retries": 2, "retry_timeout": _RETRY_WITHIN},
            )
        except (exceptions.BaseError, ValueError):
            raise StartupError("--remote_cache: an AWS_* variable has a wrong value.") from None
        self._threads = ThreadPoolExecutor(_THREADS, "s3")

    def has(self, names: Sequence[str]) -> list[bool]:
        return list((self._threads.map if len(names) > 1 else map)(self._has, names))

    def get(self, name: str, limit: int) -> Buffer:
        with self._plain_errors():
            result = self._store.get(name)
            return np.frombuffer(result.bytes() if result.meta["size"] <= limit else b"", np.uint8)

    def put(self, name: str, buffers: Sequence[Buffer]) -> None:
        try:
            with self._plain_errors():
                self._store.put(name, np.concatenate(buffers).data, use_multipart=False)
        except FileNotFoundError:
            raise OSError(errno.EIO, "the bucket does not exist") from None

    def _has(self, name: str) -> bool:
        try:
            with self._plain_errors():
                self._store.head(name)
        except FileNotFoundError:
            return False
        return True

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        """The client's messages quote the server's, which may quote a key or a session token."""
        try:
            yield
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "no such object") from None
        except (self._errors.PermissionDeniedError, self._errors.UnauthenticatedError):
            raise OSError(errno.EACCES, "access was denied") from None
        except (self._errors.BaseError, OSError, ValueError) as error:
            raise OSError(errno.EIO, _cause(str(error))) from None


def _check_credentials(elsewhere: bool) -> None:
    if any(all(map(os.environ.get, names)) for names in _CREDENTIALS):
        return
    if elsewhere or os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise StartupError("--remote_cache needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")


def _cause(message: str) -> str:
    if status := re.search(r"status code: (\d{3})\b", message):
        return f"it answered with status {status[1]}"
    if "redirect" in message:
        return "it redirects, so AWS_REGION may be wrong"
    return "it timed out" if re.search("timed ?out", message, re.I) else "it cannot be reached"
