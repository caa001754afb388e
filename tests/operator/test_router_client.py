"""What the operator makes of a probe with several codecs."""

import asyncio

import msgspec
import pytest

from kvbaton.operator.router_client import RouterClient
from kvbaton.operator.routers import Router
from kvbaton.operator.trial import ProbeRequest
from kvbaton.protocol.probe import ProbeResult
from kvbaton.spec.deployment import KvTransfer


class Proxy:
    """An API server, with a router behind it whose hand-overs fail with one codec."""

    def __init__(self, broken):
        self.broken, self.asked = broken, []

    async def request(self, method, path, body, seconds):
        self.asked.append(codec := body["codec"])
        verdict = "fail" if codec == self.broken else "pass"
        return msgspec.to_builtins(ProbeResult("p", "d", verdict, None, "tcp", codec, 330))


@pytest.mark.parametrize(
    ("fields", "broken", "asked", "verdict"),
    [
        ({"codec": "auto"}, None, ["none", "c8"], "pass"),
        ({"codec": "auto"}, "none", ["none"], "fail"),
        ({"codec": "auto"}, "c8", ["none", "c8"], "fail"),
        ({"codec": "none"}, "c8", ["none"], "pass"),
        ({"codec": "auto", "connector": "upstream"}, None, ["c8"], "pass"),
    ],
)
def test_every_codec_that_may_serve_must_pass(fields, broken, asked, verdict):
    proxy, request = Proxy(broken), ProbeRequest("pair", "p", "d", KvTransfer(**fields).codecs)
    result = asyncio.run(RouterClient(proxy, None).probe("ns", Router("r", "", True, True), request))
    assert (proxy.asked, result.verdict, result.codec) == (asked, verdict, asked[-1])
