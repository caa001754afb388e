"""Finding a model's config, in a folder or on the hub, without fetching its weights."""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

from kvbaton.errors import KvbatonError
from kvbaton.spec.cache import DESCRIPTION, UNREAD, Checkpoint
from kvbaton.spec.flags import flag_value

_CONFIGS = ("config.json", "params.json")  # the second is Mistral's own format


def read_checkpoint(model: str, args: Sequence[str], *, ask_hub: bool = False) -> Checkpoint:
    """As vLLM will read it given the flags `args`. Unread for a source that only vLLM can reach.

    Few models have a ModelSlim description, so the hub is asked for one only with `ask_hub`.
    """
    source = flag_value(args, "--hf-config-path") or model
    if source.startswith(("s3://", "gs://", "az://")) or _uses_modelscope():
        return UNREAD
    path = _in_folder(source, _CONFIGS) if os.path.exists(source) else _on_hub(source, args, _CONFIGS)
    if path is None:
        raise KvbatonError(
            f"{source} has no config.json: name a model, or its folder, in Hugging Face format"
        )
    described = _in_folder(model if os.path.exists(model) else str(path.parent), [DESCRIPTION])
    if ask_hub and not described and not os.path.exists(model):
        with contextlib.suppress(KvbatonError):  # vllm-ascend, too, goes on without it
            described = _on_hub(model, args, [DESCRIPTION])
    return Checkpoint.of(_read(path), _read(described) if described else {})


def hub_token(args: Sequence[str]) -> str | None:
    token = flag_value(args, "--hf-token")
    # The bare flag asks for the saved token, and what follows it is the next flag.
    return None if token and token.startswith("-") else token


def _read(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise KvbatonError(f"cannot read {path} ({error}): mend it, or download the model again") from None
    if not isinstance(config, dict):
        raise KvbatonError(f"{path} is not a JSON object: mend it, or download the model again")
    return config


def _uses_modelscope() -> bool:
    return os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")


def _in_folder(folder: str, names: Sequence[str]) -> Path | None:
    return next((Path(folder, name) for name in names if os.path.exists(Path(folder, name))), None)


def _on_hub(model: str, args: Sequence[str], names: Sequence[str]) -> Path | None:
    revision, token = flag_value(args, "--revision"), hub_token(args)
    for name in names:
        try:
            cached = try_to_load_from_cache(model, name, revision=revision)
            if isinstance(cached, str):
                return Path(cached)
            return Path(hf_hub_download(model, name, revision=revision, token=token))
        except errors.RemoteEntryNotFoundError:
            continue
        except (errors.HFValidationError, OSError) as error:
            raise KvbatonError(_hub_fault(model, revision, error)) from None
    return None


def _hub_fault(model: str, revision: str | None, error: Exception) -> str:
    match error:
        case errors.HFValidationError():
            return f"{model} is neither a folder nor a Hugging Face model id (owner/name): check its spelling"
        case errors.GatedRepoError():
            return f"{model} is gated: accept its terms at {constants.ENDPOINT}/{model}, then set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"{model} has no revision {revision}: check --revision"
        case errors.RepositoryNotFoundError():
            return (
                f"{model} is neither a folder nor a model on the hub: check its spelling, "
                "or set HF_TOKEN if it is private"
            )
        case errors.LocalEntryNotFoundError() if constants.HF_HUB_OFFLINE:
            return f"{model} is not downloaded and HF_HUB_OFFLINE is set: unset it, or name a model's folder"
        case errors.LocalEntryNotFoundError() if isinstance(error.__cause__, errors.HfHubHTTPError):
            status = error.__cause__.response.status_code
            return f"the hub answered {status} for {model}: check its spelling and HF_TOKEN, or name a folder"
        case errors.LocalEntryNotFoundError():
            return (
                f"{model} is not downloaded and {constants.ENDPOINT} cannot be reached: "
                "check the network, or name a model's folder"
            )
    return f"cannot fetch the config of {model} ({error}): check HF_HOME, or name a model's folder"
