"""`kvbaton prefill` and `kvbaton decode`."""

import ipaddress
import json
import os
import re
from typing import Annotated

import typer
from typer import Option

from kvbaton.cli import local, logs
from kvbaton.cli.addresses import LOOPBACK
from kvbaton.cli.commands.options import (
    CONNECTOR_HELP,
    KV_CACHE_HELP,
    KV_SCALES_HELP,
    SPLIT_HELP,
    STATES_FOLDER_HELP,
    STATES_LAYERS_HELP,
    Deterministic,
    File,
    Port,
    Words,
    cache_fields,
    states_fields,
)
from kvbaton.cli.commands.telemetry import LogFormatFlag
from kvbaton.cli.description import described
from kvbaton.errors import KvbatonError
from kvbaton.protocol.cluster import ENGINE_PORTS
from kvbaton.protocol.descriptor import Role, peer_of
from kvbaton.protocol.transfer import Split
from kvbaton.spec.deployment import Accelerator, Connector, Executor, KvCache, Transport

_GROUP = "An engine on several nodes"
_SUPERVISED = "Under Kubernetes or another supervisor"


def add_worker_command(app: typer.Typer, role: Role, default_port: int) -> None:
    @app.command(
        role,
        help=f"Run one {role} engine, for a router to use.\n\n"
        f"Example: kvbaton {role} HuggingFaceTB/SmolLM2-135M-Instruct --host 192.0.2.1 --tp 3",
    )
    def work(
        words: Words = None,
        file: File = None,
        tp: Annotated[int | None, Option(metavar="T", help="The TP size.", show_default="1")] = None,
        pp: Annotated[
            int | None, Option(metavar="P", help="The pipeline's stages.", show_default="1")
        ] = None,
        dp: Annotated[int | None, Option(metavar="D", help="The DP size.", show_default="1")] = None,
        expert_parallel: Annotated[
            bool, Option("--expert-parallel", help="Spread an MoE model's experts over all ranks.")
        ] = False,
        executor: Annotated[
            Executor | None, Option(help="What starts the ranks.", show_default="native")
        ] = None,
        accelerator: Annotated[
            Accelerator | None, Option(help="What they run on.", show_default="that of the installed vLLM")
        ] = None,
        transport: Annotated[
            Transport | None, Option(help="What Mooncake uses.", show_default="auto")
        ] = None,
        connector: Annotated[Connector | None, Option(help=CONNECTOR_HELP, show_default="kvbaton")] = None,
        split: Annotated[
            Split | None, Option(help=SPLIT_HELP, show_default="always", hidden=role != "decode")
        ] = None,
        peer_tp: Annotated[
            int | None,
            Option(metavar="T", help="The other role's TP size, for upstream on Ascend.", show_default="1"),
        ] = None,
        peer_pp: Annotated[
            int | None,
            Option(metavar="P", help="The other role's stages, for upstream on Ascend.", show_default="1"),
        ] = None,
        extra_connector: Annotated[
            list[str] | None,
            Option(metavar="JSON", help="One of the role's extraConnectors, such as a KV pool. May repeat."),
        ] = None,
        decode_kv_cache: Annotated[
            KvCache | None, Option(help=KV_CACHE_HELP, show_default="auto", hidden=role != "decode")
        ] = None,
        decode_kv_scales: Annotated[
            str | None,
            Option(
                metavar="FILE", help=KV_SCALES_HELP, show_default="the checkpoint's", hidden=role != "decode"
            ),
        ] = None,
        hidden_states_layers: Annotated[
            str | None, Option(metavar="IDS", help=STATES_LAYERS_HELP, hidden=role != "prefill")
        ] = None,
        hidden_states_folder: Annotated[
            str | None, Option(metavar="FOLDER", help=STATES_FOLDER_HELP, hidden=role != "prefill")
        ] = None,
        deterministic: Deterministic = False,
        host: Annotated[
            str, Option(help="The address to listen on. With 0.0.0.0, give --interface or set VLLM_HOST_IP.")
        ] = LOOPBACK,
        port: Port = default_port,
        log_format: LogFormatFlag = None,
        interface: Annotated[
            str | None,
            Option(metavar="NAME", help="For the hand-over and collectives.", show_default="that of --host"),
        ] = None,
        nodes: Annotated[
            int | None, Option(metavar="N", help="How many nodes.", show_default="1", rich_help_panel=_GROUP)
        ] = None,
        node_rank: Annotated[
            int, Option(min=0, metavar="R", help="Which one this is; 0 leads.", rich_help_panel=_GROUP)
        ] = 0,
        leader: Annotated[
            str | None,
            Option(metavar="NAME", help="Node 0's name or address, on every node.", rich_help_panel=_GROUP),
        ] = None,
        control_port: Annotated[
            int | None,
            Option(
                min=0,
                max=65535,
                metavar="PORT",
                help="Serves /health and /ready.",
                show_default="none; --port + 1 with several nodes",
                rich_help_panel=_SUPERVISED,
            ),
        ] = None,
        drain_seconds: Annotated[
            int | None,
            Option(
                min=0,
                max=86400,
                metavar="S",
                help="On SIGTERM, finish requests and hand-overs for up to this long.",
                show_default="stop at once",
                rich_help_panel=_SUPERVISED,
            ),
        ] = None,
    ) -> None:
        fields = {
            f"{role}.tensorParallel": tp,
            f"{role}.pipelineParallel": pp,
            f"{role}.dataParallel": dp,
            f"{role}.expertParallel": expert_parallel or None,
            f"{role}.nodes": nodes,
            f"{role}.executor": executor,
            "accelerator": accelerator,
            "kvTransfer.transport": transport,
            "kvTransfer.connector": connector,
            "router.split": split,
            "deterministic": deterministic or None,
            f"{peer_of(role)}.tensorParallel": peer_tp,
            f"{peer_of(role)}.pipelineParallel": peer_pp,
            f"{role}.extraConnectors": [*map(_parsed, extra_connector)] if extra_connector else None,
            **cache_fields(decode_kv_cache, decode_kv_scales),
            **states_fields(hidden_states_layers, hidden_states_folder),
        }
        if role != "prefill" and hidden_states_layers is not None:
            raise KvbatonError(
                "only prefill computes a prompt's states: give those flags to `kvbaton prefill`"
            )
        if role != "decode" and (decode_kv_cache or decode_kv_scales):
            raise KvbatonError(
                "prefill learns of decode's cache from decode: give that flag to `kvbaton decode`"
            )
        spec = described(file, words or [], fields)
        logs.use_format(log_format or spec.log_format)
        os.environ.update(local.environment(spec, role))
        spec = local.without_cluster(spec)
        if file and leader is None and not node_rank:
            spec = local.on_one_node(spec, role)
        if (nodes := spec.workers(role).nodes) > 1 and control_port is None:
            control_port = port + 1
        _check_place(nodes, node_rank, leader)
        _check_ports(port, control_port, spans_nodes=nodes > 1)
        from kvbaton.cli.alone import Seat, run_worker

        run_worker(
            spec, role, Seat(host, port, control_port, interface, node_rank, leader or "", drain_seconds)
        )


def _parsed(connector: str) -> object:
    try:
        return json.loads(connector)
    except (ValueError, RecursionError):
        example = '{"name": "AscendStoreConnector", "config": {}}'
        raise KvbatonError(f"--extra-connector is {connector!r:.80}: give JSON such as {example}") from None


def _check_place(nodes: int, rank: int, leader: str | None) -> None:
    if rank >= nodes:
        raise KvbatonError(f"--node-rank is {rank} and --nodes is {nodes}: ranks count from 0 to below that")
    if nodes == 1:
        if leader is not None:
            raise KvbatonError("--leader is for an engine on several nodes: give --nodes too, or drop it")
    elif leader is None:
        raise KvbatonError(f"--nodes is {nodes}: give every node --leader, the name or address of node 0")
    elif not re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", leader, re.ASCII):
        try:
            ipaddress.ip_address(leader)
        except ValueError:
            raise KvbatonError(
                f"--leader is {leader!r}: give a host's name or address, with no port"
            ) from None


def _check_ports(port: int, control_port: int | None, *, spans_nodes: bool) -> None:
    if spans_nodes and not (port and control_port):
        raise KvbatonError("nodes cannot find each other on port 0: give all the same --port")
    if port and control_port == port:
        raise KvbatonError(f"--control-port is {port}, as is --port: give it another, such as {port + 1}")
    if spans_nodes and port + ENGINE_PORTS > 65536:
        raise KvbatonError(f"an engine takes {ENGINE_PORTS} ports from --port {port} up: give a lower one")
