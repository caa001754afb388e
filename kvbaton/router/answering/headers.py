"""The response headers that say which workers served a request, how and why. No client's text is in them."""

from kvbaton.router.policy.placement import Worker

Headers = list[tuple[bytes, bytes]]


def of_split(prefill: Worker, decode: Worker, codec: str, reason: str) -> Headers:
    return [
        (b"x-kvbaton-prefill", prefill.id.encode()),
        (b"x-kvbaton-codec", b"none" if decode.descriptor.compatibility.is_upstream else codec.encode()),
        *_common(b"split", prefill, decode, reason),
    ]


def of_whole(worker: Worker, reason: str) -> Headers:
    return _common(b"whole", worker, worker, reason)


def _common(route: bytes, computes: Worker, answers: Worker, reason: str) -> Headers:
    return [
        (b"x-kvbaton-worker", answers.id.encode()),
        (b"x-kvbaton-route", route),
        (b"x-kvbaton-reason", reason.encode()),
        (b"x-kvbaton-placement", b"cache" if computes.held else b"load"),
    ]
