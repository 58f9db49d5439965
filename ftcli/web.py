"""The package's HTTP client: requests, with one policy for retries, proxies, certificates, keys and error messages.

Importing requests takes a tenth of a second, so modules that `ftcli validate` loads import this one where they use it.
"""

import gzip
import hashlib
import io
import ipaddress
import json
import os
import re
import ssl
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from http.client import responses
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import get_environ_proxies
from urllib3 import exceptions as failures

from ftcli.disk.staging import replacing
from ftcli.errors import RunError, causes, first_line
from ftcli.masking import MASK, masked, without_secrets
from ftcli.version import __version__

T = TypeVar("T")
RETRIES = 5
# It waits 0, 2, 4, 8 and 16 seconds. 501 and 505 say that the server lacks something, which no wait cures.
POLICY = urllib3.Retry(backoff_factor=1, backoff_jitter=0.5, status_forcelist={408, 429, *range(500, 600)} - {501, 505})
SILENCE = 60.0  # seconds without a byte, after which a connection counts as broken. The total time has no limit
_CONNECTING = 20.0  # seconds
_LONGEST_WAIT = 300  # seconds. A server that asks for more is not waited for
_RETRIES_OF_A_NEW_ADDRESS = 2  # an address that has never answered is more often wrong than down
_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")
_BLOCK = 1 << 20  # bytes
_LONGEST_SKIP = 1 << 24  # bytes that a seek may read and discard, on a server that takes no ranges
_AS_STORED = {"Accept-Encoding": "identity"}  # ranges count encoded bytes, and compression may differ each time
_answered: set[str] = set()  # the hosts, with their ports, that this process has had an answer from


class WebError(RunError):
    """A request failed. `cause` follows the server's name in a sentence, and holds no secret."""

    def __init__(self, url: str, cause: str, fix: str, status: int | None = None) -> None:
        super().__init__(url := without_secrets(url), cause, fix, status)
        self.url = url
        self.cause = cause
        self.fix = fix
        self.http_status = status
        self.details: dict[str, Any] = {}  # the error object of a JSON body

    def __str__(self) -> str:
        return f"{self.url} {self.cause.rstrip('.')}.\n  {self.fix}"


class TransientError(WebError):
    """A request failed in a way that may pass."""

    was_received = True  # the server may have acted on the request
    retry_after = 0.0  # seconds
    max_retries = RETRIES


def retried(
    attempt: Callable[[], T], retries: int = RETRIES, repeatable: bool = True, stop: threading.Event | None = None
) -> T:
    """Calls `attempt` until it raises no TransientError, the retries are spent, or `stop` is set.

    An attempt that is not `repeatable` is made again only if the server cannot have acted on it.
    The policy is applied here and not in the adapter, which has returned before a body can break off.
    """
    retry = POLICY.new(total=retries)
    while True:
        try:
            return attempt()
        except TransientError as error:
            retries_made = len(retry.history)
            is_safe = repeatable or not error.was_received
            if is_safe and retries_made < min(retries, error.max_retries):
                retry = retry.increment()
                if not (stop or threading.Event()).wait(max(error.retry_after, retry.get_backoff_time())):
                    continue
            if retries_made:
                error.cause = f"{error.cause.rstrip('.')} (tried {retries_made + 1} times)"
            raise


def fetch(url: str, body: Mapping[str, Any] | None = None, key: str | None = None, silence: float = SILENCE) -> bytes:
    """Returns the whole answer to a POST of `body` as JSON, or to a GET if there is none. It tries once."""
    response = send("GET" if body is None else "POST", url, {}, body, key, silence)
    with response, explained(url, silence):
        return response.content


def send(
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: Mapping[str, Any] | None = None,
    key: str | None = None,
    silence: float = SILENCE,
) -> requests.Response:
    """Returns a successful response, whose body is still to be read. It follows redirects, and tries once."""
    session = requests.Session()  # a session for each request, so that threads share no cookies
    session.trust_env = False  # it would put a login from .netrc in the key's place. The adapter reads the variables
    session.headers["User-Agent"] = f"ftcli/{__version__}"
    for prefix in ("http://", "https://"):
        session.mount(prefix, _adapter(os.getpid()))
    auth = _bearer(url, key) if key else None
    timeout = min(silence, _CONNECTING), silence
    with explained(url, silence):
        response = session.request(
            method, url, headers=dict(headers), json=body, auth=auth, timeout=timeout, stream=True
        )
    _answered.add(_host(url))
    if response.status_code >= 300:
        with response:
            raise _refusal(url, key, response)
    return response


class _Adapter(HTTPAdapter):
    """Chooses the proxy and the certificates anew for each request and each redirect."""

    def send(self, request: requests.PreparedRequest, *arguments: Any, **options: Any) -> requests.Response:
        url = str(request.url)
        bundles = [*map(os.environ.get, _BUNDLE_VARIABLES), ssl.get_default_verify_paths().cafile]
        options["verify"] = next(filter(None, bundles), True)
        options["proxies"] = {} if _is_loopback(url) else get_environ_proxies(url)
        return super().send(request, *arguments, **options)


@cache
def _adapter(process_id: int) -> _Adapter:
    """Returns the process's pool of connections. A forked worker must not use its parent's."""
    return _Adapter(pool_maxsize=1024)


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def _bearer(url: str, key: str) -> Callable[[requests.PreparedRequest], requests.PreparedRequest]:
    """Returns what adds the key to a request. requests takes it off again on a redirect to another host or port."""
    token = key.strip()
    if not (token.isascii() and token.isprintable()):
        raise WebError(url, "cannot be sent a key with a line break or a character outside ASCII", "Copy it again.")

    def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {token}"
        return request

    return authorize


@contextmanager
def explained(url: str, silence: float = SILENCE) -> Iterator[None]:
    """Turns a failure of the connection into a WebError. The libraries' exceptions spell out the URL's secrets."""
    try:
        yield
    except (OSError, ValueError, failures.HTTPError) as error:
        raise _failure(url, silence, error) from None


def _failure(url: str, silence: float, error: Exception) -> WebError:
    chain = causes(error)

    def found(*kinds: type[BaseException]) -> Any:
        return next((link for link in chain if isinstance(link, kinds)), None)

    reasons = [link for link in chain if isinstance(link, OSError) and not isinstance(link, requests.RequestException)]
    reason = _redacted(reasons[0].strerror or first_line(reasons[0]), url) if reasons else "the answer is incomplete"
    if untrusted := found(ssl.SSLCertVerificationError):
        fix = "If you trust its authority, set REQUESTS_CA_BUNDLE to a file with that authority's certificate."
        return WebError(url, f"has a certificate that is not trusted: {untrusted.verify_message}", fix)
    if found(failures.ProxyError, failures.ConnectTimeoutError):  # the second includes a refusal and an unknown name
        if found(failures.ProxyError):
            fix = "Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY."
            unsent = TransientError(url, f"cannot be reached through the proxy: {reason}", fix)
        else:
            unsent = TransientError(url, f"does not answer: {reason}", "Check the URL, the server and the network.")
        unsent.was_received = not found(failures.ConnectTimeoutError)
        unsent.max_retries = RETRIES if _host(url) in _answered else _RETRIES_OF_A_NEW_ADDRESS
        return unsent
    if found(failures.ReadTimeoutError):
        return TransientError(url, f"sent nothing for {silence:g} seconds", "Check the server and the network.")
    if isinstance(error, requests.exceptions.SSLError) and not found(ssl.SSLEOFError):
        return WebError(url, f"made no secure connection: {reason}", "Check whether its URL starts with http://.")
    if found(failures.ProtocolError, failures.SSLError, failures.DecodeError):
        return TransientError(url, f"dropped the connection: {reason}", "Check the server and the network.")
    fix = "Check the URL, and any variables for a proxy or for certificates."
    return WebError(url, f"cannot be asked: {_redacted(first_line(error), url)}", fix)


def _refusal(url: str, key: str | None, response: requests.Response) -> WebError:
    """Returns the error for a status that is no success, with what the server said."""
    status = response.status_code
    text = ""
    with suppress(requests.RequestException, failures.HTTPError):
        text = next(response.iter_content(1 << 16), b"").decode(errors="replace")
    message, details = _error_body(text)
    cause = f"answered {status} {responses.get(status, '')}".rstrip()
    if response.history:
        cause += f" after a redirect to {without_secrets(response.url)}"
    if message := " ".join(_redacted(_redacted(message, response.url), url, key).split())[:300]:
        cause += f": {message}"
    wait = _retry_after(response)
    if not POLICY.is_retry("GET", status):
        error = WebError(url, cause, _fix_for(status), status)
    elif wait > _LONGEST_WAIT:
        error = WebError(url, cause, f"It asks you to try again in {wait / 60:,.0f} minutes.", status)
    else:
        error = TransientError(url, cause, "Try again later.", status)
        error.was_received = status not in (408, 429)
        error.retry_after = wait
    error.details = details
    return error


def _fix_for(status: int) -> str:
    if status == 407:
        return "Check the login in HTTPS_PROXY or HTTP_PROXY."
    return "Check your credentials, and that they have not expired." if status in (401, 403) else "Check the URL."


def _error_body(text: str) -> tuple[str, dict[str, Any]]:
    """Returns the message in an error's body, and the error object if the body is JSON."""
    try:
        document = json.loads(text)
    except ValueError:
        tagged = re.search(r"<(?:message|title)>([^<]+)", text, re.IGNORECASE)  # an object store's XML, or a page
        return tagged[1] if tagged else re.sub(r"<[/!?]?\w[^>]*>", " ", text), {}
    if not isinstance(document, dict):
        return text, {}
    details = document["error"] if isinstance(document.get("error"), dict) else document
    return str(details.get("message") or details.get("error") or details.get("detail") or text), details


def _retry_after(response: requests.Response) -> float:
    """Returns the seconds that the server asks for. Some servers send a fraction, which the standard lacks."""
    value = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    with suppress(failures.InvalidHeader):
        return POLICY.parse_retry_after(value)
    return 0.0


def _redacted(text: str, url: str, key: str | None = None) -> str:
    """Masks the key and the URL's secrets, wherever a server or a library has repeated them."""
    values = set(re.split(r"[/:@?&=]", url)) - set(re.split(r"[/:@?&=]", masked(url)))
    secrets = {spelling for value in values for spelling in (value, unquote(value)) if len(value) > 3}
    for secret in sorted(filter(None, {*secrets, (key or "").strip()}), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return masked(text)


def download(url: str, path: Path) -> dict[str, Any]:
    """Writes the file at `url` to `path`, whole or not at all. Returns its description, as `describe` does.

    It raises a WebError if the download fails, and an OSError if `path` cannot be written.
    """
    with WebFile(url) as file, replacing(path) as partial, partial.open("wb") as copy:
        contents = file.decoded()
        try:
            while block := contents.read(_BLOCK):
                copy.write(block)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise WebError(url, f"sent damaged gzip data: {first_line(error)}", "Try again.") from error
    return file.description


def describe(url: str) -> dict[str, Any]:
    """Returns a file's size, and the headers that tell its versions apart, under the names that fsspec gives them."""

    def ask(method: str) -> dict[str, Any]:
        with send(method, url, _AS_STORED) as response:
            return _description(response)

    with suppress(WebError):  # a signed URL is good for GET alone
        return ask("HEAD")
    return retried(lambda: ask("GET"))


def _description(response: requests.Response) -> dict[str, Any]:
    headers = response.headers
    tags = {name: headers[name] for name in ("ETag", "Content-MD5", "Digest", "Last-Modified") if name in headers}
    return {"size": None if _encoding(response) else _size(response), **tags}


def _encoding(response: requests.Response) -> str:
    return response.headers.get("Content-Encoding", "").lower().replace("identity", "")


def _size(response: requests.Response) -> int | None:
    """Returns the whole file's size as it is sent, if the response gives it."""
    length = response.headers.get("Content-Range" if response.status_code == 206 else "Content-Length", "")
    size = length.rpartition("/")[2]
    return int(size) if size.isdecimal() else None


class WebFile(io.RawIOBase):
    """Reads one version of a file, as the server sends it. After a break, it continues from the same byte."""

    _response: requests.Response | None = None

    def __init__(self, url: str) -> None:
        self._url = url
        self._position = 0  # of the next byte that the caller gets
        self._hashed = 0  # how many of the file's first bytes are in the digest
        self._digest = hashlib.sha256()
        first = retried(lambda: send("GET", url, _AS_STORED))
        self._keep(first)
        self.description = _description(first)
        self._encoding = _encoding(first)
        self._size = _size(first)
        self._version = _version(first)
        self._is_version_strong = _is_strong(first)
        if self._size is None and not first.raw.chunked:  # nothing in this response would show that it was cut short
            with suppress(WebError), send("HEAD", url, _AS_STORED) as head:
                self._size = (_size(head) or None) if _encoding(head) == self._encoding else None

    def decoded(self) -> io.RawIOBase | gzip.GzipFile:
        """Returns the file without its content encoding, which some servers apply even when asked for none."""
        is_gzip = self._encoding in ("gzip", "x-gzip")
        if not self._encoding or (is_gzip and urlsplit(self._url).path.endswith((".gz", ".tgz"))):
            return self
        if not is_gzip:
            raise WebError(self._url, f"is sent with the encoding {self._encoding}", "Download it yourself.")
        return gzip.GzipFile(fileobj=io.BufferedReader(self), mode="rb")

    def close(self) -> None:
        self._disconnect()
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self._size is None:
            self.read(_BLOCK)
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size or 0}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not len(buffer) or (self._size is not None and self._position >= self._size):
            return 0
        block = retried(lambda: self._read(len(buffer)))  # each read gains bytes, so each has all the retries
        if not self._is_version_strong and self._position == self._hashed:
            self._digest.update(block)
            self._hashed += len(block)
        self._position += len(block)
        buffer[: len(block)] = block
        return len(block)

    def _read(self, count: int) -> bytes:
        try:
            is_near = 0 <= self._position - self._received <= _BLOCK
            if self._response is None or self._process_id != os.getpid() or not is_near:
                self._reconnect(after_seek=not is_near)
            for _ in self._blocks_until(self._position):
                pass
            return self._receive(count)
        except WebError:
            self._disconnect()
            raise

    def _reconnect(self, after_seek: bool) -> None:
        """Asks for the rest of the file. Without a strong version, it reads the start again to compare it."""
        self._disconnect()
        compares_start = not self._is_version_strong and self._position == self._hashed
        start = 0 if compares_start else self._position
        try:
            response = send("GET", self._url, _AS_STORED | ({"Range": f"bytes={start}-"} if start else {}))
        except WebError as error:
            raise self._changed() if error.http_status == 416 else error from None
        self._keep(response)
        is_resized = self._size is not None and _size(response) not in (None, self._size)
        if is_resized or _version(response) != self._version or _encoding(response) != self._encoding:
            raise self._changed()
        if self._received > start:
            raise WebError(self._url, "sent another range than was asked for", "Download it yourself.")
        if after_seek and start - self._received > _LONGEST_SKIP:
            raise WebError(self._url, "takes no ranges, which streaming this format needs", "Remove streaming.")
        if compares_start:
            digest = hashlib.sha256()
            for block in self._blocks_until(self._position):
                digest.update(block)
            if digest.digest() != self._digest.digest():
                raise self._changed()

    def _blocks_until(self, position: int) -> Iterator[bytes]:
        while self._received < position:
            if not (block := self._receive(min(_BLOCK, position - self._received))):
                raise self._changed()
            yield block

    def _receive(self, count: int) -> bytes:
        """Returns the response's next bytes, as soon as there are any. They are empty only at the file's end."""
        assert self._response is not None
        with explained(self._url):
            block: bytes = self._response.raw.read1(count, decode_content=False)
        self._received += len(block)
        if not block and self._received < max(self._size or 0, self._position):
            raise TransientError(self._url, f"ended early, after {self._received:,} bytes", "Try again.")
        if not block:
            self._size = self._received
        return block

    def _keep(self, response: requests.Response) -> None:
        start = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        self._response = response
        self._received = int(start[1]) if start else 0  # the position of the response's next byte
        self._process_id = os.getpid()
        if response.status_code == 206 and not start:
            raise WebError(self._url, "sent a part of the file without saying which", "Download it yourself.")

    def _disconnect(self) -> None:
        if self._response is not None and self._process_id == os.getpid():
            self._response.close()
        self._response = None

    def _changed(self) -> WebError:
        return WebError(self._url, "changed while it was being read", "Try again once it no longer changes.")


def _version(response: requests.Response) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified", "")


def _is_strong(response: requests.Response) -> bool:
    """Returns whether an equal version proves equal bytes. A file may be written twice within the present second."""
    version = _version(response)
    return bool(version) and not version.startswith("W/") and version != response.headers.get("Date")
