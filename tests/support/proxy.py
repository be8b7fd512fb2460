"""A loopback HTTP proxy that adds latency and faults in front of a real server."""

import http.client
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes
    client_port: int
    answered: int = 0  # bytes in the body of the answer


class Proxy(ThreadingHTTPServer):
    """Records ``requests``, and asks ``rule(request)`` what to do with each.

    The rule may block, or change the request. It returns None to pass it on, a status to answer with,
    a whole answer as (status, headers, body), "drop" to hang up before the server sees it, or "cut" to hang
    up halfway through the server's answer.
    """

    request_queue_size = 128

    def __init__(self, target, latency):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = urlsplit(target).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.latency = latency
        self.rule = lambda request: None
        self.requests = []


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # tests kill their clients
            super().handle()

    def relay(self):
        size = int(self.headers.get("Content-Length", 0))
        headers = {name.lower(): value for name, value in self.headers.items() if name.lower() != "expect"}
        request = Request(self.command, self.path, headers, self.rfile.read(size), self.client_address[1])
        if headers.pop("transfer-encoding", None):  # as requests sends an empty file
            while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
                request.body += chunk
        self.server.requests.append(request)
        time.sleep(self.server.latency)
        verdict = self.server.rule(request) if len(request.body) >= size else "drop"
        if verdict == "drop":
            self.close_connection = True
            return
        answer = (verdict, [], b"") if isinstance(verdict, int) else verdict
        status, headers, body = answer if isinstance(answer, tuple) else self.forward(request)
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        if not any(name.lower() == "content-length" for name, _ in headers):
            self.send_header("Content-Length", len(body))
        self.end_headers()
        if verdict == "cut":
            body, self.close_connection = body[: len(body) // 2], True
        request.answered = len(body)
        self.wfile.write(body)

    def forward(self, request):
        connection = http.client.HTTPConnection(self.server.target)
        try:
            connection.request(request.method, request.path, request.body, request.headers)
            answer = connection.getresponse()
            return answer.status, answer.getheaders(), answer.read()
        finally:
            connection.close()

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = relay


@contextmanager
def fault_proxy(target, latency=0.0):
    """A `Proxy` for the server at the URL ``target``, which delays each request by ``latency`` seconds."""
    with Proxy(target, latency) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def first(count, verdict, when=lambda request: True):
    """A rule that gives the verdict to the first few requests that match."""
    left = threading.Semaphore(count)
    return lambda request: verdict if when(request) and left.acquire(blocking=False) else None
