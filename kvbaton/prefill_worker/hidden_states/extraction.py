"""What an engine is asked to extract, and the refusal of whatever would give wrong states."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvbaton.errors import KvbatonError

_METHOD, _FOLDER = "extract_hidden_states", "hidden_states_folder"
_LAYER = "cache_only_layers"


@dataclass(frozen=True)
class Extraction:
    layers: tuple[int, ...]  # in rising order, which is vLLM's whatever order it was given
    folder: Path

    def check_outputs(self, outputs: Any) -> None:
        """Of one run of the model. With one layer left, vLLM would copy it into the place of each."""
        states = outputs[1] if isinstance(outputs, tuple | list) else ()
        found = len({layer.data_ptr() for layer in states})
        if found != len(self.layers):
            raise KvbatonError(
                f"the model gives {found} of the {len(self.layers)} hidden states {list(self.layers)}. "
                "Compiling can drop some: give prefill --enforce-eager. If it has that, the model does not "
                "report all of these layers: try without its first or its last"
            )


def extraction_of(config: Any) -> Extraction | None:
    """From vLLM's config. None if the engine extracts nothing."""
    speculation = config.speculative_config
    extracts = speculation is not None and speculation.method == _METHOD
    folder = config.kv_transfer_config.get_from_extra_config(_FOLDER, None)
    if not (extracts or folder):
        return None
    if not (extracts and folder):
        raise KvbatonError(
            f"hidden states need both vLLM's method {_METHOD} and a folder, but prefill has only one: "
            "ask for them with hiddenStates, and give prefill no --speculative-config"
        )
    layers = list(speculation.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids)
    last = config.model_config.get_total_num_hidden_layers()
    if bad := [layer for layer in layers if type(layer) is not int or not 0 <= layer <= last]:
        raise KvbatonError(
            f"the hidden states' layer ids {bad} are out of range: this model's run from 0 (its embeddings) "
            f"to {last} (its last layer's output)"
        )
    if len(set(layers)) < len(layers):
        raise KvbatonError(f"the hidden states' layer ids {layers} repeat: name each layer once")
    if (stages := config.parallel_config.pipeline_parallel_size) > 1:
        raise KvbatonError(
            f"hidden states cannot be exported under pipeline parallelism, and prefill has {stages} stages: "
            "use tensor parallelism there"
        )
    if config.cache_config.kv_sharing_fast_prefill:
        raise KvbatonError(
            "under --kv-sharing-fast-prefill, the last layers skip the prompt and have no hidden states for "
            "it: remove that flag from prefill"
        )
    return Extraction(tuple(sorted(layers)), Path(folder))


def find_layer(cache_config: Any) -> tuple[int, str]:
    """The group and the name of the layer that holds the states. In a scheduler, only its name tells it."""
    for index, group in enumerate(cache_config.kv_cache_groups):
        for name in group.layer_names:
            if _LAYER in name:
                return index, name
    raise KvbatonError(f"vLLM made no cache for the hidden states: this model does not support {_METHOD}")
