"""A program: for each JSON object of `EngineArgs`, what vLLM's config check makes of it, to a file."""

import json
import sys
from pathlib import Path

from vllm import EngineArgs

from kvbaton.errors import KvbatonError

results = []
for arguments in json.loads(sys.argv[1]):
    try:
        config = EngineArgs(**arguments).create_engine_config()
    except KvbatonError as error:
        results.append(str(error))
        continue
    results.append(
        {
            "chunks": config.scheduler_config.enable_chunked_prefill,
            "budget": config.scheduler_config.max_num_batched_tokens,
            "prefixes": config.cache_config.enable_prefix_caching,
            "block": config.cache_config.block_size,
            "mla": config.model_config.use_mla,
            "loaded": "kvbaton.plugins.kimi_k3.model" in sys.modules,
        }
    )
Path(sys.argv[2]).write_text(json.dumps(results))
