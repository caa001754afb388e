"""A proxy in front of a real worker, which ends each stream where a test says and not where chance does."""

import contextlib
import http.server
import threading
from types import SimpleNamespace

import httpx

from kvbaton.protocol.routes import FEED_PATH


class Breaks:
    """Inside the event that follows every `stride` whole ones. At an answer's end, after each last event."""

    def __init__(self, stride):
        self._stride = stride
        self.endings = [2, 1]  # events to leave out: the usage and `DONE`, then `DONE` alone

    def __call__(self, stream):
        events = [event + b"\n\n" for event in stream.split(b"\n\n")[:-1]]
        if len(events) > self._stride + 2:
            half = events[self._stride]
            return b"".join(events[: self._stride]) + half[: len(half) // 2]
        return b"".join(events[: -self.endings.pop(0)]) if self.endings else stream


@contextlib.contextmanager
def breaking(engine, shorten):
    """Yields what stands for the engine in a router's list."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            if self.path == FEED_PATH:  # which never ends
                self.send_response_only(404)
                self.end_headers()
                return
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            answer = client.request(self.command, self.path, content=body, headers=dict(self.headers))
            kind = answer.headers.get("content-type", "")
            with contextlib.suppress(ConnectionError):  # a poll that the router has given up
                self.send_response_only(answer.status_code)
                self.send_header("content-type", kind)
                self.end_headers()
                self.wfile.write(shorten(answer.content) if "event-stream" in kind else answer.content)

        do_GET = do_POST = forward

    with (
        httpx.Client(base_url=engine.url, timeout=120, verify=False) as client,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        server.daemon_threads = False  # so that they have ended before the client is closed
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()
