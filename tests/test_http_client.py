"""The HTTP client's retries, messages, keys, proxies and certificates, against servers on loopback."""

import multiprocessing
import os
import pickle
import shutil
import socket
import ssl
import subprocess
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from stand_in import stand_in

from ftcli import http_client
from ftcli.http_client import WebError, fetch, retried
from ftcli.processes import free_port

OK = 200, b"fine"


class Script:
    """Gives its answers in turn, and keeps each request's path and headers."""

    def __init__(self, *answers):
        self.answers, self.requests = answers, []

    def __call__(self, method, path, headers, body):
        self.requests.append((path, headers))
        return self.answers[min(len(self.requests), len(self.answers)) - 1]


def failure(url, **options):
    with pytest.raises(WebError) as raised:
        retried(lambda: fetch(url, **options))
    return str(pickle.loads(pickle.dumps(raised.value)))  # as a worker passes it on


def test_what_may_pass_is_tried_again_after_the_wait_that_the_server_asks_for(monkeypatch):
    monkeypatch.setattr(http_client, "POLICY", http_client.POLICY.new(backoff_factor=1))
    answers = [
        (429, b"", {"Retry-After": "7.5"}),
        None,
        (503, b"", {"Retry-After": formatdate(time.time() + 200, usegmt=True)}),
        (200, b"fi", {"Content-Length": 4}),
        (502, b"", {"Retry-After": "soon"}),
    ]
    waits = []
    with stand_in(Script(*answers, OK)) as url:
        assert retried(lambda: fetch(url, {}), stop=SimpleNamespace(wait=waits.append)) == b"fine"
    assert waits == [7.5, 2, pytest.approx(170, abs=30), 8, 16]


@pytest.mark.parametrize(("first", "requests"), [(None, 1), ((500, b""), 1), ((429, b""), 2)])
def test_an_unsafe_request_is_repeated_only_if_the_server_did_not_act(first, requests):
    with stand_in(script := Script(first, (400, b""))) as url, pytest.raises(WebError):
        retried(lambda: fetch(url, {}), repeatable=False)
    assert len(script.requests) == requests


@pytest.mark.parametrize(
    ("answer", "words", "requests"),
    [
        ((401, {"error": {"message": "Bad key sk-12345"}}), "answered 401 Unauthorized: Bad key ***.", 1),
        ((403, b"<Error><Message>a/b+c= is old</Message><Key>x</Key></Error>"), "403 Forbidden: *** is old.", 1),
        ((503, b"<html><title>Down</title>"), "503 Service Unavailable: Down. It was tried 6 times.", 6),
        ((429, {"detail": "Quota"}, {"Retry-After": 3600}), "Quota.\n  It asks you to try again in 60 minutes", 1),
        (None, "dropped the connection", 6),
    ],
)
def test_a_failure_has_its_cause_the_servers_words_and_no_secret(answer, words, requests):
    with stand_in(script := Script(answer)) as url:
        said = failure(url.replace("//", "//me:hunter2@") + "/a?signature=a%2Fb%2Bc%3D", key="sk-12345\n")
    assert words in said and said.startswith(f"{url}/a ") and len(script.requests) == requests
    assert script.requests[0][1]["Authorization"] == "Bearer sk-12345"


def test_failures_without_an_answer():
    assert "does not answer: Connection refused. It was tried 3 times" in failure(f"http://127.0.0.1:{free_port()}")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        assert "sent nothing for 0.01 seconds" in failure(url, silence=0.01)
        assert "sk-1" not in failure(url, key="sk-1\n2")


def test_a_key_follows_no_redirect_to_another_server_and_netrc_never_replaces_it(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password hunter2\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with stand_in(other := Script(OK)) as elsewhere:
        first = Script((307, b"", {"Location": "/moved"}), (307, b"", {"Location": elsewhere}))
        with stand_in(first) as url:
            assert fetch(url, {}, key="sk-1") == b"fine"
    keys = [headers["Authorization"] for _, headers in first.requests + other.requests]
    assert keys == ["Bearer sk-1", "Bearer sk-1", None]


def test_a_proxy_is_used_except_for_no_proxy_and_loopback(monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *more: resolve("127.0.0.1", *more))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with stand_in(direct := Script(OK)) as url, stand_in(proxy := Script((302, b"", {"Location": url}))) as proxy_url:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, proxy_url.replace("//", "//me:hunter2@"))
        monkeypatch.setenv("NO_PROXY", "near.test")
        for host in ("far.test", "near.test", "localhost", "127.0.0.1"):
            assert fetch(url.replace("127.0.0.1", host)) == b"fine"
        said = failure(url.replace("http://127.0.0.1", "https://far.test"))  # the stand-in makes no tunnels
    assert [path for path, _ in proxy.requests] == [url.replace("127.0.0.1", "far.test") + "/"]
    assert [headers["Proxy-Authorization"] for _, headers in direct.requests] == [None] * 4
    assert "through the proxy: Tunnel connection failed: 501" in said and "hunter2" not in said


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_certificate_is_trusted_only_if_a_variable_names_its_authority(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    variables = "SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"
    for name in (*variables, "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    with stand_in(Script(OK), tls=tls) as url:
        assert "certificate that is not trusted" in failure(url)
        for name in variables:
            with monkeypatch.context() as patch:
                patch.setenv(name, str(certificate))
                assert fetch(url) == b"fine"


def test_a_connection_is_kept_and_a_forked_worker_makes_another():
    ports = []

    class KeepAlive(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            ports.append(self.client_address[1])
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    with ThreadingHTTPServer(("127.0.0.1", 0), KeepAlive) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        fetch(url := f"http://127.0.0.1:{server.server_port}")
        (worker := multiprocessing.get_context("fork").Process(target=fetch, args=[url])).start()
        worker.join()
        fetch(url)
        server.shutdown()
    assert ports[0] == ports[2] != ports[1]
