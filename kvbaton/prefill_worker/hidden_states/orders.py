"""The scheduler's half: which finished requests have their states exported."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
from vllm.v1.request import RequestStatus

from kvbaton.engine.exports import PENDING, Pending
from kvbaton.engine.versions import prompt_tokens
from kvbaton.kernels.wire import Blocks
from kvbaton.prefill_worker.hidden_states.extraction import Extraction
from kvbaton.prefill_worker.hidden_states.folder import path_of
from kvbaton.protocol.transfer import ExportParams

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Order:
    """From the scheduler to the exporter, in a step after the one that computed the prompt's end."""

    export_id: str
    request_id: str
    blocks: Blocks
    tokens: int
    token_ids: npt.NDArray[np.int64]  # empty for a prompt of embeddings


class Orders:
    def __init__(self, extraction: Extraction, group: int, exporter: str) -> None:
        self._folder, self._group, self._exporter = extraction.folder, group, exporter
        self._asked: dict[str, tuple[str, int]] = {}  # by request id: the export id, and the prompt's length
        self._orders: list[Order] = []

    def admit(self, request: Any) -> None:
        """Before anything shortens the prompt."""
        params = request.kv_transfer_params or {}
        if "export_id" not in params:
            return
        try:
            export_id = msgspec.convert(params, ExportParams).export_id
        except msgspec.ValidationError as error:
            logger.warning("No hidden states are exported under bad kv_transfer_params: %r", str(error))
            return
        self._asked[request.request_id] = (export_id, request.num_prompt_tokens)

    def finish(self, request: Any, tables: Sequence[list[int]]) -> dict[str, Any] | None:
        """The request's `kv_transfer_params` if it is exported, and then its blocks must be kept.

        A prompt that was cut for its hand-over is not, since the file would be short.
        """
        export_id, tokens = self._asked.pop(request.request_id, ("", 0))
        computed = request.status != RequestStatus.FINISHED_ABORTED and request.num_output_tokens
        if not (export_id and computed and tokens == request.num_prompt_tokens):
            return None
        token_ids = np.array(prompt_tokens(request) or (), dtype=np.int64)
        blocks = np.array(tables[self._group], dtype=np.int64)
        self._orders.append(Order(export_id, request.request_id, blocks, tokens, token_ids))
        pending = Pending(export_id, self._exporter, str(path_of(self._folder, export_id)))
        return {PENDING: msgspec.to_builtins(pending)}

    def take(self) -> list[Order]:
        orders, self._orders = self._orders, []
        return orders
