"""What reproducible serving asks of an engine's launch."""

from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Spec

# vLLM's own variable is not enough to go by, since a user may set that one alone and expect fallbacks.
VARIABLE = "KVBATON_DETERMINISTIC"


def determinism_env(spec: Spec) -> dict[str, str]:
    return {VARIABLE: "1", "VLLM_BATCH_INVARIANT": "1"} if spec.deterministic else {}


def determinism_flags(spec: Spec, role: Role) -> tuple[str, ...]:
    """They must follow the user's own, which both roles may share.

    Decode's prefix cache holds rows that it computed for earlier answers, and rows that c8 scaled for other
    prompts. Even under `none`, the former differ from prefill's when the TP sizes do. And the router picks
    the codec, so decode cannot go by that.
    """
    return ("--no-enable-prefix-caching",) if spec.deterministic and role == "decode" else ()
