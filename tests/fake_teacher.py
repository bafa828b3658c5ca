"""An OpenAI-compatible endpoint on loopback, which records what it is asked."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def links(**causes):
    return json.dumps({"links": [{"effect": effect, "causes": own} for effect, own in causes.items()]})


class Fake(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"object": "list", "data": [{"id": "/models/fake"}]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        number = int(json.loads(body["messages"][-1]["content"])["problem"].split()[1])
        with server.lock:
            server.asked.append((number, time.monotonic(), body, self.headers["Authorization"]))
            server.open, server.headers = server.open + 1, self.headers
            server.busiest = max(server.busiest, server.open)
        reply = server.script(number, body) or links(**{str(number + 100): [f"{number} cats", "dogs"]})
        with server.lock:
            server.open -= 1
        usage = {"prompt_tokens": 100, "completion_tokens": 10}
        self.send(
            *(200, {"choices": [{"message": {"content": reply}}], "usage": usage})
            if isinstance(reply, str)
            else reply
        )

    def send(self, status, body, headers=()):
        try:
            self.send_response(status)
            for header in [("Content-Type", "application/json"), *headers]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())
        except OSError:  # the client gave up
            pass

    def log_message(self, *unused):
        pass


@contextmanager
def teaching():
    with ThreadingHTTPServer(("127.0.0.1", 0), Fake) as server:
        server.asked, server.open, server.busiest, server.lock = [], 0, 0, threading.Lock()
        server.script, server.address = lambda *_: None, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
