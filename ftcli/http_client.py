"""Sends all of ftcli's HTTP requests, with one policy for retries, proxies, certificates, keys and error messages.

Importing requests is slow, so modules that `ftcli validate` loads import this one where they use it.
"""

import ipaddress
import json
import os
import re
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from http.client import responses
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import get_environ_proxies
from urllib3 import exceptions as failures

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
_LONGEST_ERROR = 1 << 16  # bytes of an error's body that are read
_RETRIES_OF_A_NEW_ADDRESS = 2  # an address that has never answered is more often wrong than down
_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")
_answered: set[str] = set()  # the hosts, with their ports, that this process has had an answer from


class WebError(RunError):
    """A request failed. `cause` follows the server's name in a sentence, and holds no secret."""

    def __init__(self, url: str, cause: str, fix: str, status: int | None = None) -> None:
        url = without_secrets(url)
        super().__init__(url, cause, fix, status)
        self.url = url
        self.cause = cause
        self.fix = fix
        self.http_status = status
        self.details: dict[str, Any] = {}  # the error object of a JSON body

    def __str__(self) -> str:
        return self.message(self.url)

    def message(self, server: str, fix: str | None = None) -> str:
        """Returns the cause and the fix, in a sentence that begins with `server`."""
        return f"{server} {self.cause.rstrip('.')}.\n  {fix or self.fix}"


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
                delay = max(error.retry_after, retry.get_backoff_time())
                is_stopped = (stop or threading.Event()).wait(delay)
                if not is_stopped:
                    continue
            if retries_made:
                error.cause = f"{error.cause.rstrip('.')}. It was tried {retries_made + 1} times"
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
    """Returns the WebError for a failed connection. It is a TransientError if another try may succeed."""
    chain = causes(error)

    def found(*kinds: type[BaseException]) -> Any:
        return next((link for link in chain if isinstance(link, kinds)), None)

    reasons = [link for link in chain if isinstance(link, OSError) and not isinstance(link, requests.RequestException)]
    reason = "the answer is incomplete"
    if reasons:
        reason = _redacted(reasons[0].strerror or first_line(reasons[0]), url)
    untrusted = found(ssl.SSLCertVerificationError)
    if untrusted:
        fix = "If you trust its authority, set REQUESTS_CA_BUNDLE to a file with that authority's certificate."
        return WebError(url, f"has a certificate that is not trusted: {untrusted.verify_message}", fix)
    if found(failures.ProxyError, failures.ConnectTimeoutError):  # the second includes a refusal and an unknown name
        if found(failures.ProxyError):
            fix = "Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY."
            unsent = TransientError(url, f"cannot be reached through the proxy: {reason}", fix)
        else:
            unsent = TransientError(url, f"does not answer: {reason}", "Check the URL, the server and the network.")
        unsent.was_received = not found(failures.ConnectTimeoutError)
        if _host(url) not in _answered:
            unsent.max_retries = _RETRIES_OF_A_NEW_ADDRESS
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
    """Returns the WebError for a response whose status is no success, after reading the start of its body."""
    body = b""
    with suppress(requests.RequestException, failures.HTTPError):
        for block in response.iter_content(1 << 10):
            body += block
            if len(body) > _LONGEST_ERROR:
                break
    text = body.decode(errors="replace")
    redirect = ""
    if response.history:
        text = _redacted(text, response.url)  # the new URL may be signed too
        redirect = f" after a redirect to {without_secrets(response.url)}"
    return status_error(url, key, response.status_code, text, response.headers.get("Retry-After", ""), redirect)


def status_behind(error: BaseException) -> WebError | None:
    """Returns a WebError for the HTTP status behind another client's exception, such as the Hub's, or else None."""
    for link in causes(error):
        response: Any = getattr(link, "response", None)
        if getattr(response, "status_code", 0) >= 400:
            message = getattr(link, "server_message", None) or ""
            return status_error(str(response.url), None, response.status_code, message)
    return None


def status_error(
    url: str, key: str | None, status: int, body: str, retry_after: str = "", redirect: str = ""
) -> WebError:
    """Returns the error for a status that is no success, with what the server said."""
    message, details = _error_body(body)
    cause = f"answered {status} {responses.get(status, '')}".rstrip() + redirect
    message = " ".join(_redacted(message, url, key).split())[:300]
    if message:
        cause += f": {message}"
    wait = _seconds(retry_after)
    if not POLICY.is_retry("GET", status):
        error = WebError(url, cause, _fix_for(status), status)
    elif wait > _LONGEST_WAIT:
        error = WebError(url, cause, f"It asks you to try again in {wait / 60:,.0f} minutes.", status)
    else:
        error = TransientError(url, cause, "Try again later.", status)
        error.was_received = status not in (408, 429, 503)
        error.retry_after = wait
    error.details = details
    return error


def _fix_for(status: int) -> str:
    if status == 407:
        return "Check the login in HTTPS_PROXY or HTTP_PROXY."
    if status in (401, 403):
        return "Check your credentials, and that they have not expired."
    return "Check the URL."


def _error_body(text: str) -> tuple[str, dict[str, Any]]:
    """Returns the message in an error's body, and the error object if the body is JSON."""
    try:
        document = json.loads(text)
    except ValueError:
        tagged = re.search(r"<(?:message|title)>([^<]+)", text, re.IGNORECASE)  # an object store's XML, or a page
        if tagged:
            return tagged[1], {}
        return re.sub(r"<[/!?]?\w[^>]*>", " ", text), {}
    if not isinstance(document, dict):
        return text, {}
    details = document["error"] if isinstance(document.get("error"), dict) else document
    return str(details.get("message") or details.get("error") or details.get("detail") or text), details


def _seconds(retry_after: str) -> float:
    """Returns the wait that a Retry-After header asks for. Some servers send a fraction, which the standard lacks."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after.strip()):
        return float(retry_after)
    with suppress(failures.InvalidHeader):
        return POLICY.parse_retry_after(retry_after)
    return 0.0


def _redacted(text: str, url: str, key: str | None = None) -> str:
    """Masks the key and the URL's secrets, wherever a server or a library has repeated them."""
    # The URL's secrets are those of its words that masking takes out.
    values = set(re.split(r"[/:@?&=]", url)) - set(re.split(r"[/:@?&=]", masked(url)))
    secrets = {spelling for value in values for spelling in (value, unquote(value)) if len(value) > 3}
    for secret in sorted(filter(None, {*secrets, (key or "").strip()}), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return masked(text)
