"""An OpenAI-compatible server on loopback whose answers a test writes."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, finish_reason="stop", **choice):
    return {
        "choices": [{"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason, **choice}]
    }


def question(body):
    content = body["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.heads.append((self.path, dict(self.headers)))
        if self.server.key and self.headers["Authorization"] != self.server.key:
            return self.fail(401, f"wrong: {self.headers['Authorization']}")
        self.send(200, {"data": [{"id": name, "owned_by": self.server.owner} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.heads.append((self.path, dict(self.headers)))
        self.server.bodies.append(body)
        with suppress(OSError):
            if answer := self.server.answer(self, body):
                self.send(200, completion(answer) if isinstance(answer, str) else answer)

    def send(self, status, content, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (
            {"Content-Type": "application/json", "Content-Length": len(data)} | (headers or {})
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def fail(self, status, message="no", **headers):
        self.send(status, {"error": {"message": message}}, {k.replace("_", "-"): v for k, v in headers.items()})

    def trickle(self):
        """Never finish, and never be silent for long."""
        self.send(200, b"", {"Content-Length": 10**6})
        while not self.server.is_closed:
            self.wfile.write(b" ")
            time.sleep(0.05)


@contextmanager
def stand_in(answer=lambda handler, body: "yes", owner="someone", models=("big",), key=None):
    """`answer` returns a text or a completion, or uses the handler. `bodies` and `heads` note the requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        vars(server).update(answer=answer, owner=owner, models=models, key=key, bodies=[], heads=[], is_closed=False)
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.is_closed = True
            server.shutdown()
