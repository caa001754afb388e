"""`kvbaton serve`."""

from typing import Annotated

from typer import Option

from kvbaton.cli import logs
from kvbaton.cli.addresses import LOOPBACK
from kvbaton.cli.commands.options import (
    CODEC_HELP,
    CONNECTOR_HELP,
    KV_CACHE_HELP,
    KV_SCALES_HELP,
    QUEUE_HELP,
    SPLIT_HELP,
    STATES_FOLDER_HELP,
    STATES_LAYERS_HELP,
    ApiKey,
    ApiKeyFile,
    Deterministic,
    File,
    Host,
    Port,
    Words,
    cache_fields,
    check_keys,
    states_fields,
)
from kvbaton.cli.commands.telemetry import LogFormatFlag
from kvbaton.cli.description import described
from kvbaton.protocol.cluster import MAX_QUEUE
from kvbaton.protocol.transfer import CodecSetting, Split
from kvbaton.spec.deployment import Connector, KvCache


def serve(
    words: Words = None,
    file: File = None,
    prefill: Annotated[int | None, Option(metavar="N", help="Prefill engines.", show_default="1")] = None,
    decode: Annotated[int | None, Option(metavar="N", help="Decode engines.", show_default="1")] = None,
    prefill_tp: Annotated[
        int | None, Option(metavar="T", help="Prefill's TP size.", show_default="1")
    ] = None,
    decode_tp: Annotated[int | None, Option(metavar="T", help="Decode's TP size.", show_default="1")] = None,
    prefill_pp: Annotated[
        int | None, Option(metavar="P", help="Prefill's pipeline stages.", show_default="1")
    ] = None,
    decode_pp: Annotated[
        int | None, Option(metavar="P", help="Decode's pipeline stages.", show_default="1")
    ] = None,
    codec: Annotated[CodecSetting | None, Option(help=CODEC_HELP, show_default="c8")] = None,
    connector: Annotated[Connector | None, Option(help=CONNECTOR_HELP, show_default="kvbaton")] = None,
    decode_kv_cache: Annotated[KvCache | None, Option(help=KV_CACHE_HELP, show_default="auto")] = None,
    decode_kv_scales: Annotated[
        str | None,
        Option(metavar="FILE", help=KV_SCALES_HELP, show_default="the checkpoint's, or calibrated once"),
    ] = None,
    split: Annotated[Split | None, Option(help=SPLIT_HELP, show_default="always")] = None,
    max_queue: Annotated[
        int | None, Option(metavar="N", help=QUEUE_HELP, show_default=str(MAX_QUEUE))
    ] = None,
    hidden_states_layers: Annotated[str | None, Option(metavar="IDS", help=STATES_LAYERS_HELP)] = None,
    hidden_states_folder: Annotated[str | None, Option(metavar="FOLDER", help=STATES_FOLDER_HELP)] = None,
    deterministic: Deterministic = False,
    api_key: ApiKey = None,
    api_key_file: ApiKeyFile = None,
    host: Host = LOOPBACK,
    port: Port = 8000,
    log_format: LogFormatFlag = None,
) -> None:
    """Run the whole system on this machine: prefill engines, decode engines and the router.

    Set OTEL_EXPORTER_OTLP_ENDPOINT to send traces there.

    Example: kvbaton serve HuggingFaceTB/SmolLM2-135M-Instruct --prefill-tp 3 -- --max-model-len 4096
    """
    fields = {
        "prefill.replicas": prefill,
        "decode.replicas": decode,
        "prefill.tensorParallel": prefill_tp,
        "decode.tensorParallel": decode_tp,
        "prefill.pipelineParallel": prefill_pp,
        "decode.pipelineParallel": decode_pp,
        "kvTransfer.codec": codec,
        "kvTransfer.connector": connector,
        "router.split": split,
        "router.maxQueue": max_queue,
        "deterministic": deterministic or None,
        **cache_fields(decode_kv_cache, decode_kv_scales),
        **states_fields(hidden_states_layers, hidden_states_folder),
    }
    spec = described(file, words or [], fields)
    logs.use_format(log_format or spec.log_format)
    check_keys(api_key, api_key_file)
    from kvbaton.cli.serve import serve

    serve(spec, host=host, port=port, api_key=api_key, api_key_file=api_key_file)
