"""How prefill is made to extract hidden states."""

import json

from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Spec
from kvbaton.spec.speculation import FLAG, speculation

_METHOD = "extract_hidden_states"


def extraction_flags(spec: Spec, role: Role) -> tuple[str, ...]:
    """They must follow the user's own, which may switch a shared speculation off."""
    theirs = speculation(spec.args_of(role))
    if theirs.get("method") == _METHOD:
        raise KvbatonError(
            f"{role}'s flags ask for {_METHOD}, which kvbaton sets up itself, on prefill alone: remove them, "
            "and set hiddenStates (--hidden-states-layers and --hidden-states-folder)"
        )
    if role != "prefill" or spec.hidden_states is None:
        return ()
    if theirs:
        raise KvbatonError(
            f"vLLM extracts hidden states in place of speculation, so prefill cannot also have {FLAG}: "
            "give that flag to decode alone, in decode.engineArgs, or remove hiddenStates"
        )
    # A model hands its states over in the order of its layers.
    draft = {"hf_config": {"eagle_aux_hidden_state_layer_ids": sorted(spec.hidden_states.layers)}}
    return FLAG, json.dumps({"method": _METHOD, "num_speculative_tokens": 1, "draft_model_config": draft})
