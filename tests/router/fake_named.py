"""The Responses and Messages APIs of a fake worker. `test_whole_api.py` checks them against a real one's."""

from kvbaton.protocol.resume import ENDING, FIELD
from tests.router.clients import MESSAGES
from tests.router.fake_worker import DONE, PROMPT_TOKENS, WORDS, event, marked

# What a response repeats of its request, and the router must not take for a worker's own words.
ECHO = {"finish_reason": "abort", "stop_reason": "recomputed", "ending": True}


def usage(path, cached):
    if path == MESSAGES:
        return {"input_tokens": PROMPT_TOKENS - cached, "cache_read_input_tokens": cached}
    return {"input_tokens": PROMPT_TOKENS, "input_tokens_details": {"cached_tokens": cached}}


def by_token(path, engine, cached):
    """The events that each token makes. `engine` is in all that vLLM would choose at random."""
    if path == MESSAGES:
        opening = [("message_start", {"message": {"id": f"m{engine}"}}), ("content_block_start", {})]
        deltas = [("content_block_delta", {"delta": {"text": word}}) for word in WORDS]
        ending = [("message_delta", {"usage": usage(path, cached)}), ("message_stop", {})]
    else:
        response = {"id": f"r{engine}", "created_at": 100 + engine, "metadata": ECHO}
        item = {"id": f"i{engine}"}
        opening = [
            ("response.created", {"response": response}),
            ("response.output_item.added", {"item": item}),
        ]
        deltas = [("response.output_text.delta", {"item_id": item["id"], "delta": word}) for word in WORDS]
        whole = response | {"output": [item], "usage": usage(path, cached)}
        ending = [("response.completed", {"response": whole})]
    groups = [[*opening, deltas[0]], *([delta] for delta in deltas[1:-1]), [deltas[-1], *ending]]
    return [
        [b"event: %s\n" % name.encode() + event({"type": name} | rest) for name, rest in each]
        for each in groups
    ]


def plain(path, cached):
    """What a client should get from any number of engines."""
    return b"".join(piece for group in by_token(path, 0, cached) for piece in group)


def framed(path, steps, cached, obstacle=None):
    """A worker's events after so many steps. A word's token is its index."""
    *groups, last = by_token(path, steps, cached)
    pieces = []
    for token, (first, *rest) in enumerate(groups):
        mark = f"[{token}]," if token >= steps else ""
        if token == 0:
            # With the events of the steps comes the mark of the first new token.
            mark = f"!{obstacle}" if obstacle else f"[{steps}]," if steps < len(groups) else ""
        elif token <= steps or obstacle:
            mark = None
        pieces += [first if mark is None else marked(first, mark), *rest]
    return [*pieces, ENDING, *last, DONE]


def streaming(count=None, last=b"", obstacle=None):
    """All of it; or `count` events, and when the test lets it proceed, `last` and a broken connection."""

    async def behaviour(call):
        pieces = framed(call.request.path, len(call.body[FIELD]["steps"]), call.worker.cached, obstacle)
        response = await call.open_stream(*pieces[:count])
        if count is not None:
            await call.worker.held()
            await response.write(last)
            call.request.transport.close()
        return response

    return behaviour
