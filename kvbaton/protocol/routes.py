"""The routes that a worker adds to vLLM's own server, and the secret that guards them."""

import hmac
import os

# GET: the worker's `Descriptor`; 503 while its engine does not answer.
DESCRIPTOR_PATH = "/kvbaton/descriptor"

# Followed by a transfer id. GET on decode: its `Receipt`, or 404. DELETE on prefill: free its blocks; 204.
TRANSFERS_PATH = "/kvbaton/transfers/"

# Followed by an export id. DELETE on prefill: remove that file of hidden states, or never write it; 204.
EXPORTS_PATH = "/kvbaton/exports/"

# POST: from now on the descriptor says that the worker is draining; 204.
DRAIN_PATH = "/kvbaton/drain"

# GET: a line of JSON for each `Update` of each data-parallel rank, from a snapshot on. It stays open.
FEED_PATH = "/kvbaton/feed"

# POST a client's body, with its path as the query: its `Prompt`; 422 for one with media, or that is refused.
PROMPT_PATH = "/kvbaton/prompt"

# GET: the worker's `EngineStats`; 503 while its engine does not answer, and 404 if it keeps none.
STATS_PATH = "/kvbaton/stats"

# All of them answer 403 unless this header holds `secret_proof()`.
SECRET_HEADER = "x-kvbaton-secret"
SECRET_VARIABLE = "KVBATON_SECRET"


def deployment_secret() -> bytes:
    """Shared by the router and all workers. It comes from the environment, since flags get logged."""
    return os.fsencode(os.environ.get(SECRET_VARIABLE, ""))


def secret_proof(secret: bytes) -> str:
    """Stands for the secret in a header, so that the key that signs control messages never travels."""
    return hmac.new(secret, b"http", "sha256").hexdigest()
