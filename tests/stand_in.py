"""An HTTP server on loopback, whose answers come from a function."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def stand_in(answer, port=0, tls=None):
    """Yields its URL. `answer(method, path, headers, body)` gives a status, a document or bytes, and any headers.

    A Content-Length among the headers may promise more than is sent. An answer of None drops the connection.
    """

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if not (answered := answer(self.command, self.path, self.headers, body)):
                return
            status, content, *more = answered
            is_json = not isinstance(content, bytes)
            content = json.dumps(content).encode() if is_json else content
            self.send_response(status)
            headers = {"Content-Type": "application/json" if is_json else "text/html", "Content-Length": len(content)}
            for name, value in (headers | dict(*more)).items():
                if value is not None:
                    self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_GET = do_HEAD = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *request):
            if not isinstance(sys.exception(), ConnectionError):  # a client may stop waiting
                super().handle_error(*request)

    with Server(("127.0.0.1", port), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
