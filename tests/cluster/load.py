"""Steady streaming requests through a Service, by clients that never retry."""

import itertools
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

TOKENS = 48
_MOST_REQUESTS = 100_000  # of one client


def stream(client, model, prompt, tokens=TOKENS):
    """Returns the token ids. Raises unless all of them came, and the stream then ended in order."""
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    ids, last = [], ""
    with client.stream(
        "POST", "/v1/completions", json=body | {"stream": True, "return_token_ids": True}
    ) as answer:
        assert answer.status_code == 200, answer.read()
        for line in filter(None, answer.iter_lines()):
            if (last := line.removeprefix("data: ")) != "[DONE]":
                assert "choices" in json.loads(last), last
                ids += json.loads(last)["choices"][0]["token_ids"]
    assert (len(ids), last) == (tokens, "[DONE]")
    return ids


@contextmanager
def no_request_fails(url, model, what, *, clients=3, prompt=200, tokens=TOKENS, least=10):
    """The first client makes a new connection each time, and the others keep theirs, as SDKs do."""
    stop, served, failures = threading.Event(), itertools.count(), []

    def send(seed):
        generator = random.Random(f"{what} {seed}")
        limits = httpx.Limits(max_keepalive_connections=seed)
        with httpx.Client(base_url=url, timeout=120, limits=limits, trust_env=False) as client:
            for _ in range(_MOST_REQUESTS):
                try:
                    stream(client, model, generator.choices(range(10, 40_000), k=prompt), tokens)
                    next(served)
                except (AssertionError, httpx.HTTPError) as error:
                    failures.append(repr(error))
                if stop.wait(0.3):  # leaves some of the cores to the engines that are starting
                    return

    with ThreadPoolExecutor(clients) as pool:
        sending = [pool.submit(send, seed) for seed in range(clients)]
        try:
            yield
        finally:
            stop.set()
    for client in sending:
        client.result()
    count = next(served)
    print(f"{what}: {count} streams served, {len(failures)} failed")
    assert not failures
    assert count >= least
