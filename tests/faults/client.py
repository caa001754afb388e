"""One client's request, on a thread of its own, and whether what it got is the baseline's."""

import contextlib
import http.client
import json
import socket
import threading
import uuid

from tests.engines import MODEL, until
from tests.faults.baselines import ANSWER_TOKENS

# Silence for this long is a hang. It is longer than two of the product's deadlines in a row.
PATIENCE_SECONDS = 90
# A penalty rules out an exact resume. This one is far below the baselines' margin, so it changes no token.
UNRESUMABLE = {"presence_penalty": 1e-4}


class Request:
    """`ending` becomes served, left, failed (with an explicit error), broken (without one) or hung."""

    def __init__(self, url, baseline, stream=True, headers=None, leave_after=None, **fields):
        """It leaves by itself after `leave_after` pieces of text. By default no cache has seen its prompt."""
        self.baseline, self.stream = baseline, stream
        self.text, self.pieces = "", 0
        self.ending = self.error = self.usage = self.finish_reason = None
        self._ids, self._leave_after, self._left = set(), leave_after, False
        self.body = {"model": MODEL, "max_tokens": ANSWER_TOKENS, "temperature": 0, "stream": stream}
        self.body |= {"cache_salt": uuid.uuid4().hex, **fields}
        if stream:
            self.body["stream_options"] = {"include_usage": True}
        if baseline.chat:
            self.body["messages"] = [{"role": "user", "content": baseline.prompt}]
        else:
            self.body["prompt"] = baseline.prompt
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE_SECONDS)
        path = "/v1/chat/completions" if baseline.chat else "/v1/completions"
        headers = {"content-type": "application/json", **(headers or {})}
        self._connection.request("POST", path, json.dumps(self.body), headers)
        self._socket = self._connection.sock
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def __repr__(self):
        kind = f"{'chat' if self.baseline.chat else 'completion'}, {'streamed' if self.stream else 'whole'}"
        return f"<{kind}, {self.baseline.prompt_tokens} tokens: {self.ending} {self.error} {self.text!r}>"

    @property
    def resumable(self):
        return not (self.stream and UNRESUMABLE.items() <= self.body.items())

    def leave(self):
        self._left = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def under_way(self):
        until(lambda: self.pieces >= 2 or self.ending, "a stream's first tokens")
        assert not self.ending, self
        return self

    def wait(self, seconds=None):
        self._thread.join(seconds)
        return self

    def is_right(self):
        """A whole answer has the baseline's text and usage. Any other has the beginning of that text."""
        given, made = self.baseline.prompt_tokens, self.body["max_tokens"]
        text = "".join(self.baseline.pieces[:made])
        if self.ending != "served":
            return text.startswith(self.text) and len(self._ids) <= 1
        usage = [(self.usage or {}).get(f"{kind}_tokens") for kind in ("prompt", "completion", "total")]
        expected = (text, "length", [given, made, given + made], 1)
        return (self.text, self.finish_reason, usage, len(self._ids)) == expected

    def check(self, ending="served"):
        assert self.wait().ending == ending, self
        assert self.is_right(), (self, self.usage, self.finish_reason, self._ids, self.baseline.pieces)

    def _run(self):
        ending = "broken"
        try:
            with contextlib.closing(self._connection), self._connection.getresponse() as response:
                ending = self._read(response)
        except TimeoutError:
            ending = "hung"
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.error = repr(error)
        finally:
            self.ending = "left" if self._left and ending == "broken" else ending

    def _read(self, response):
        if response.status != 200 or not self.stream:
            self._take(json.load(response))
            return "failed" if self.error else "served"
        done = False
        for line in response:
            if line == b"data: [DONE]\n":
                done = True
            elif line.strip():
                self._take(json.loads(line.removeprefix(b"data: ")))
            if self.pieces == self._leave_after:
                self.leave()
        return "failed" if self.error else "served" if done else "broken"

    def _take(self, document):
        if "error" in document:
            self.error = document["error"]["message"]
            return
        self._ids.add(document["id"])
        self.usage = document.get("usage") or self.usage
        for choice in document["choices"]:
            text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content")
            self.text += text or ""
            self.pieces += bool(text)
            self.finish_reason = choice["finish_reason"] or self.finish_reason
