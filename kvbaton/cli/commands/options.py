"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvbaton.errors import KvbatonError
from kvbaton.protocol.cluster import API_KEY_VARIABLE
from kvbaton.router.door.keys import read_keys

CODEC_HELP = "How the cache travels: c8 is int8 and lossy, none is bit for bit, auto goes by the link."
CONNECTOR_HELP = "Whose code moves the cache: upstream is the engine's own Mooncake connector."
SPLIT_HELP = "With never, decode engines run whole requests. With auto, they do where that is quicker."
QUEUE_HELP = "Requests that may wait for room on decode. Any more get a 429."
KV_CACHE_HELP = "With c8, decode keeps its cache as int8, which holds twice as much as 16 bits."
KV_SCALES_HELP = "From `kvbaton calibrate`. It implies --decode-kv-cache c8."
STATES_LAYERS_HELP = "Write out these layers' states for each prompt, such as 2,15,27. 0 is the embeddings."
STATES_FOLDER_HELP = "Where prefill writes those states."

Words = Annotated[
    list[str] | None,
    Argument(
        metavar="MODEL [-- VLLM FLAGS]",
        help="A Hugging Face model id or a folder. All after -- goes to vLLM.",
        show_default=False,
    ),
]
File = Annotated[
    Path | None,
    Option("--file", "-f", help="A ModelDeployment, in place of MODEL and the flags that it has fields for."),
]
Deterministic = Annotated[
    bool,
    Option("--deterministic", help="Keep each request's numbers independent of the others. Not on a CPU."),
]
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, metavar="PORT", help="The port to listen on; 0 picks one.")]
# Whoever has set vLLM's variable expects the front door to be locked.
ApiKey = Annotated[
    str | None,
    Option(envvar=[API_KEY_VARIABLE, "VLLM_API_KEY"], metavar="KEY", help="The key that clients must send."),
]
ApiKeyFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="Keys that clients may send, one to a line. A change needs no restart."),
]
Url = Annotated[
    str, Argument(metavar="URL", help="The router, such as http://127.0.0.1:8000.", show_default=False)
]
# Not OpenAI's variable, whose key would go to whatever server is named.
Key = Annotated[
    str | None,
    Option(
        "--api-key", envvar=[API_KEY_VARIABLE, "VLLM_API_KEY"], metavar="KEY", help="The server's API key."
    ),
]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]


def cache_fields(kv_cache: str | None, kv_scales: str | None) -> dict[str, object]:
    if kv_scales is None:
        return {"decode.kvCache": kv_cache}
    return {"decode.kvScales": {"path": kv_scales}, "decode.kvCache": kv_cache or "c8"}


def states_fields(layers: str | None, folder: str | None) -> dict[str, object]:
    if layers is None and folder is None:
        return {}
    if layers is None or folder is None:
        raise KvbatonError("--hidden-states-layers and --hidden-states-folder go together: give both")
    return {"hiddenStates": {"layers": layers.strip("[]").replace(",", " ").split(), "path": folder}}


def check_keys(key: str | None, file: Path | None) -> None:
    if file is not None:
        read_keys(file)
    # An empty key is usually an unset shell variable, and must not leave the door open.
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise KvbatonError("the API key is empty or cannot go in a header: use visible ASCII characters")
