"""One attempt at a hand-over, as the router sees it: what goes with each leg, and how it ended."""

from typing import Annotated, Literal

import msgspec

Codec = Literal["c8", "none"]
# What a deployment asks of its routers. Under auto they choose for each request, and workers never see it.
CodecSetting = Literal["c8", "none", "auto"]
Split = Literal["always", "never", "auto"]
TransferId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9A-Za-z_-]{1,64}\Z")]

# Decode's words, in a receipt, for a prefill that it cannot reach. The router avoids such a pair for a while.
UNANSWERED, STALLED, UNREADABLE = UNREACHED = ("did not answer for", "nothing arrived from", "could not read")

# In `kv_transfer_params` of prefill's reply: the file of the prompt's hidden states, or why there is none.
STATES_PATH, STATES_ERROR = "hidden_states_path", "hidden_states_error"


def codecs_of(setting: CodecSetting) -> tuple[Codec, ...]:
    """All that may carry a request's cache, and so must each pass a probe. The lossy one comes last."""
    return ("none", "c8") if setting == "auto" else (setting,)


class ExportParams(msgspec.Struct, frozen=True):
    """`kv_transfer_params` of a request to prefill that only asks for its prompt's hidden states."""

    export_id: TransferId  # names the file


class PrefillParams(msgspec.Struct, frozen=True):
    """`kv_transfer_params` of the prefill leg."""

    transfer_id: TransferId
    collector: str = ""  # any name for the decode worker's data-parallel rank; each has its share of prefill
    do_remote_decode: Literal[True] = True  # vLLM's own name; its request validation reads it
    export_id: TransferId | msgspec.UnsetType = msgspec.UNSET  # as in `ExportParams`


class DecodeParams(msgspec.Struct, frozen=True):
    """`kv_transfer_params` of the decode leg. It is built from prefill's descriptor, never from its reply."""

    transfer_id: TransferId
    endpoint: Annotated[str, msgspec.Meta(pattern=r"\Atcp://[0-9A-Za-z.:\[\]-]{1,255}:[0-9]{1,5}\Z")]
    boot_id: str
    codec: Codec
    measure: bool = False  # have prefill work out the codec's error, which is slow: for the probe
    do_remote_prefill: Literal[True] = True  # vLLM's own name; its clean-up of rejected requests reads it


class Receipt(msgspec.Struct, frozen=True):
    """How a hand-over ended on decode, summed over its ranks."""

    failure: str | None = None
    wire_bytes: int = 0
    raw_bytes: int = 0  # the same rows in the cache's own dtype
    wire_seconds: float = 0.0  # with a read in flight, on the rank that had most
    error_energy: float = 0.0  # the sum of squared codec errors, under `measure`
    signal_energy: float = 0.0  # the sum of squared values, under `measure`
    stall_seconds: float | None = None  # that those of its size add to other answers, if that is known
