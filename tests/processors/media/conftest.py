import functools
import http.server
import os
import threading
from unittest import mock

import pytest


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves a folder, and under a few names misbehaves."""

    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.login = self.headers["Authorization"]
        if self.path not in ("/stall", "/trickle", "/endless", "/huge", "/short"):
            return super().do_GET()
        if self.path == "/stall":
            return self.server.closing.wait(30)
        self.send_response(200)
        if self.path in ("/huge", "/short"):
            self.send_header("Content-Length", str(2**40 if self.path == "/huge" else 100))
        self.end_headers()
        try:
            self.wfile.write(b"x")
            while self.path in ("/trickle", "/endless") and not self.server.closing.wait(0.01):
                self.wfile.write(bytes(1 if self.path == "/trickle" else 2**16))
        except ConnectionError:
            pass


@pytest.fixture
def server(tmp_path):
    """A server for `tmp_path` on loopback, with its `url`, the `requests` that it got and the last one's `login`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as running:
        running.url, running.requests, running.closing = (
            f"http://127.0.0.1:{running.server_port}",
            [],
            threading.Event(),
        )
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.closing.set()
        running.shutdown()


@pytest.fixture(autouse=True)
def _restore_limits():
    with mock.patch.dict(os.environ):
        yield
