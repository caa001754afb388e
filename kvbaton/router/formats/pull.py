"""The legs of a hand-over between workers that run the engine's own Mooncake pull connector."""

from typing import Any

import msgspec

from kvbaton.protocol.descriptor import ASCEND_PULL
from kvbaton.router.formats.body import raw
from kvbaton.router.formats.legs import Request
from kvbaton.router.policy.placement import Worker

_ENDINGS = ("stop", "stop_token_ids", "ignore_eos")


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Reply(msgspec.Struct):
    usage: msgspec.Raw
    choices: tuple[_Choice, ...] = ()  # a message has none, and its worker sees to how it ends
    status: str = ""  # a response's
    kv_transfer_params: dict[str, Any] | None = None


def for_prefill(request: Request) -> Request:
    """Prefill keeps the blocks only of a request that ends by its length, so it must have no other end."""
    kept = {name: value for name, value in request.fields.items() if name not in _ENDINGS}
    return Request(request.path, kept | {"ignore_eos": raw(True)}, request.headers)


def decode_params(prefill: Worker, transfer_id: str, reply: bytes) -> dict[str, Any] | None:
    """Decode's `kv_transfer_params`. None if prefill kept nothing, for which decode would wait minutes."""
    try:
        answer = msgspec.json.decode(reply, type=_Reply)
    except ValueError:
        return None
    source = prefill.descriptor
    if source.compatibility.protocol == ASCEND_PULL:
        params = answer.kv_transfer_params
        return params if params and params.get("do_remote_prefill") else None
    if answer.status == "completed" or any(
        choice.finish_reason in ("stop", "abort") for choice in answer.choices
    ):
        return None
    return {
        "transfer_id": transfer_id,
        "do_remote_prefill": True,
        "remote_bootstrap_addr": source.endpoints[prefill.rank],
        "remote_engine_id": source.boot_id + (f"_dp{prefill.rank}" if len(source.endpoints) > 1 else ""),
    }
