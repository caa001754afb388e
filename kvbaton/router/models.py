"""`/v1/models`: one worker's list, or while a rollout changes the model, a merge of one for each model."""

import asyncio
from dataclasses import replace

import msgspec

from kvbaton.router.body import Fields, field, raw, split_object
from kvbaton.router.errors import ApiError, WorkerError
from kvbaton.router.placement import Worker
from kvbaton.router.upstream import Answer, Upstream


class _Listed(msgspec.Struct):
    data: list[Fields]


async def list_models(workers: list[Worker], upstream: Upstream) -> Answer:
    by_model: dict[str, list[Worker]] = {}
    for worker in sorted(workers, key=lambda worker: (worker.descriptor.role != "decode", worker.inflight)):
        by_model.setdefault(worker.model, []).append(worker)
    asked = await asyncio.gather(*(_ask(by_model[name], upstream) for name in sorted(by_model)))
    answers = [answer for answer in asked if answer]
    if not answers:
        raise ApiError(503, "No worker is ready; /fleet has the state of each.")
    lists = [answer for answer in answers if answer.status == 200]
    if len(lists) < 2:
        return (lists or answers)[0]
    return replace(lists[0], body=_merged([answer.body for answer in lists]))


async def _ask(workers: list[Worker], upstream: Upstream) -> Answer | None:
    for worker in workers:
        try:
            answer = await upstream.call("GET", worker.url + "/v1/models")
        except WorkerError:
            continue
        if answer.status < 500:
            return answer
    return None


def _merged(documents: list[bytes]) -> bytes:
    """Two models may share an alias or an adapter, which is then listed once."""
    cards: dict[str, Fields] = {}
    for document in documents:
        for card in msgspec.json.decode(document, type=_Listed).data:
            cards.setdefault(field(card, "id"), card)
    return msgspec.json.encode({**split_object(documents[0]), "data": raw([*cards.values()])})
